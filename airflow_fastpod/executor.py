"""The executor: Airflow's calls in, events out."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor
from airflow.utils.state import TaskInstanceState

from airflow_fastpod import __version__, commands, compat
from airflow_fastpod.messages import Timings

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance

    from airflow_fastpod.bridge.engine import Engine


class FastPodKubernetesExecutor(KubernetesExecutor):
    """A KubernetesExecutor whose heartbeat never waits on Kubernetes.

    Reading live task logs is inherited. Everything that launches, follows or cleans up pods is replaced.
    """

    timings = Timings()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        compat.stop_stock_manager(self)
        self._engine: Engine | None = None
        self._started_in: int | None = None
        self._unsaved_audit_entries: list[Any] = []

    def start(self) -> None:
        # Imported here: the API server and the CLI construct executors that they never start.
        from airflow_fastpod.bridge.engine import Engine
        from airflow_fastpod.bridge.settings import Settings

        self.end()
        settings = Settings.read(self, self.timings)
        for warning in settings.warnings:
            self.log.warning("%s", warning)
        self.scheduler_job_id = str(self.job_id)
        self._engine, self._started_in = Engine(self, settings), os.getpid()
        self.kube_client = self._engine.link.credentials.client
        self.log.info(
            "FastPodKubernetesExecutor %s started: launcher pid %s, %s",
            __version__,
            self._engine.link.process.pid,
            self._engine.intake.builder.options,
        )

    @property
    def _started(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("FastPodKubernetesExecutor.start() has not been called")
        return self._engine

    def heartbeat(self) -> None:
        # A deferred or rescheduled task can be back before the end of its last pod is seen. That launch must
        # give up the key first, or it would keep the task from the very slot that it holds.
        for key in [key for key in compat.queued_tasks(self) if key in self.running]:
            self._withdraw(key)
        super().heartbeat()

    def execute_async(self, key: Any, command: Any, queue: str | None = None, executor_config: Any = None) -> None:
        engine = self._started
        engine.ledger.submit(engine.intake.task(key, command[0], queue, executor_config))
        self.running.add(key)
        self.event_buffer[key] = (TaskInstanceState.QUEUED, self.scheduler_job_id)

    def sync(self) -> None:
        engine = self._started
        engine.step()
        self._deliver(engine)

    def _deliver(self, engine: Engine) -> None:
        outbox = engine.ledger.take_outbox()
        for task, state, cause in outbox.outcomes:
            if task.key in engine.ledger.slots:
                continue  # a later launch has the key, and this one must say nothing about it
            key: Any = task.key
            self.running.discard(key)
            if state is None:
                self.event_buffer.pop(key, None)
            else:
                self.event_buffer[key] = (TaskInstanceState(state), cause)
        for task, event, text in outbox.notes:
            self.log_task_event(event=event, extra=text, ti_key=TaskInstanceKey(*task.name))
            if event != "pod waiting":  # holds are logged once a shape
                self.log.warning("%s: %s. %s", task.name, event, text)
        # Airflow lets go of these before it saves them, and SQLAlchemy then saves empty rows, which fails.
        self._unsaved_audit_entries = list(self._task_event_logs)
        if engine.resync_done:
            engine.resync_done = False
            outbox.repairs += self._repair_slots(engine)
        for repair in outbox.repairs:
            self.log.warning("Repaired: %s", repair)
        if outbox.repairs:
            engine.metrics.count("repairs", len(outbox.repairs))

    def _repair_slots(self, engine: Engine) -> list[str]:
        held: set[Any] = set(engine.ledger.slots)
        wrong = self.running ^ held
        self.running ^= wrong
        return [f"{key} {'had no slot' if key in held else 'held a slot, but had no launch'}" for key in wrong]

    def change_state(self, key: Any, state: Any, info: Any = None, remove_running: bool = True) -> None:
        """The scheduler calls this when it has ended a task itself, as after a heartbeat timeout."""
        if remove_running and self._engine:
            self._engine.ledger.withdraw(key)
        super().change_state(key, state, info, remove_running)

    def revoke_task(self, *, ti: TaskInstance) -> None:
        key = compat.task_key(self, ti)
        compat.queued_tasks(self).pop(key, None)
        self._withdraw(key, revoke=True)

    def _withdraw(self, key: Any, *, revoke: bool = False) -> None:
        self.running.discard(key)
        if self._engine:
            self._engine.ledger.withdraw(key, revoke=revoke)
            self._engine.flush()

    def try_adopt_task_instances(self, tis: Sequence[TaskInstance]) -> Sequence[TaskInstance]:
        engine = self._started
        with engine.metrics.adoption_timer():
            # Airflow repeats the call after a database error, with tasks that are ours by then.
            orphans = {
                engine.intake.orphan(key, ti): ti
                for ti in tis
                if ti.queued_by_job_id and (key := compat.task_key(self, ti)) not in engine.ledger.slots
            }
            started = {task: ti.state != TaskInstanceState.QUEUED for task, ti in orphans.items()}
            handed_back = engine.adopt(started) if started else []
            adopted: list[Any] = [task.key for task in orphans if task.key in engine.ledger.slots]
            self.running.update(adopted)
            return [ti for ti in tis if not ti.queued_by_job_id] + [orphans[task] for task in handed_back]

    def end(self) -> None:
        engine, self._engine = self._engine, None
        if engine and self._started_in == os.getpid():  # a fork must leave its parent's launcher alone
            engine.wind_down()
            self._deliver(engine)

    def terminate(self) -> None:
        self.end()

    def debug_dump(self) -> None:
        """Counts only: Airflow 3.0 prints whole workloads, with their tokens."""
        launches = list(self._engine.ledger.launches.values()) if self._engine else []
        self.log.info(
            "%d tasks queued, %d holding slots, %d events. Launches: %s",
            len(compat.queued_tasks(self)),
            len(self.running),
            len(self.event_buffer),
            dict(Counter(launch.state.name for launch in launches)),
        )

    @staticmethod
    def get_cli_commands() -> list[Any]:
        """How Airflow 3.0 and 3.1 find commands. Later ones ask the provider's declaration."""
        return [*KubernetesExecutor.get_cli_commands(), *commands.airflow_commands()]
