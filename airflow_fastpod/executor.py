"""The executor: the methods that Airflow calls, and the events and audit entries that it gets back.

No exception leaves these methods, apart from `start`, because it would end the scheduler.
"""

from __future__ import annotations

import gc
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.cncf.kubernetes.executors.kubernetes_executor import KubernetesExecutor

from airflow_fastpod import __version__, compat
from airflow_fastpod.cli import commands
from airflow_fastpod.lifecycle.records import Intent, Task
from airflow_fastpod.protocol import NO_TASK, TaskName, Timeouts
from airflow_fastpod.redaction import explain, redact
from airflow_fastpod.scheduler.failure_cause import attach_cause
from airflow_fastpod.scheduler.log import Log

if TYPE_CHECKING:
    from airflow.models.taskinstance import TaskInstance

    from airflow_fastpod.scheduler.dependencies import Dependencies
    from airflow_fastpod.scheduler.heartbeat import Heartbeat

# In one heartbeat, which keeps it short. The rest stay queued, in priority order, and come with the next ones.
_MOST_WORKLOADS = 512


class FastPodKubernetesExecutor(KubernetesExecutor):
    """A KubernetesExecutor whose heartbeat never waits on Kubernetes.

    Reading live task logs is inherited. Everything that launches, follows or cleans up pods is replaced.
    """

    timeouts = Timeouts()
    dependencies: Dependencies | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        compat.stop_stock_manager(self)
        compat.accept_tasks_and_callbacks(self)
        self._safe_log = Log(lambda: self.log)
        self._heartbeat: Heartbeat | None = None
        self._started_in: int | None = None

    def start(self) -> None:
        # These are imported here because the API server and the CLI construct executors that they never start.
        from airflow_fastpod.scheduler.dependencies import Dependencies
        from airflow_fastpod.scheduler.heartbeat import Heartbeat
        from airflow_fastpod.scheduler.settings import Settings

        self.end()
        settings = Settings.read(self, self.timeouts)
        for warning in (*settings.warnings, *compat.version_warnings()):
            self._safe_log.warn(warning)
        self.scheduler_job_id = str(self.job_id)
        heartbeat = self._heartbeat = Heartbeat(self, settings, self._safe_log, self.dependencies or Dependencies())
        self._started_in, self.kube_client = os.getpid(), heartbeat.launcher.credentials.client
        # A full garbage collection would go over all that Airflow has imported, and stop a heartbeat for 0.3 s.
        gc.freeze()
        self._safe_log.info(
            f"FastPodKubernetesExecutor {__version__} started: launcher pid {heartbeat.launcher.process.pid}, "
            f"{heartbeat.workloads.builder.options}"
        )

    @property
    def _started(self) -> Heartbeat:
        if self._heartbeat is None:
            raise RuntimeError("FastPodKubernetesExecutor.start() has not been called")
        return self._heartbeat

    def queue_workload(self, workload: Any, session: Any = None) -> None:
        try:
            if not compat.is_callback(workload):
                super().queue_workload(workload, session)
            elif compat.WORKER_RUNS_CALLBACKS:
                compat.queued_callbacks(self)[compat.callback_key(workload.callback.id)] = workload
            else:
                cause = "Callbacks can run in pods from Airflow 3.3 on. Give this one another executor."
                self._reject(compat.callback_key(workload.callback.id), cause)
        except Exception as error:
            with self._safe_log.catching("Queueing a workload"):
                self._reject(workload.key, f"The executor cannot run a {type(workload).__name__}. {explain(error)}")

    @property
    def slots_occupied(self) -> int:
        occupied: int = super().slots_occupied
        return occupied - (self._heartbeat.uncounted_tasks if self._heartbeat else 0)

    @property
    def slots_available(self) -> int:
        return self.parallelism - self.slots_occupied

    def heartbeat(self) -> None:
        parallelism = self.parallelism
        try:
            # A deferred or rescheduled task can be back before the end of its last pod is seen. That launch must
            # give up the key first, or it would keep the task from the very slot that it holds.
            for key in [key for key in compat.queued_tasks(self) if key in self.running]:
                self._withdraw(key, Intent.WITHDRAW)
            # The inherited method finds its open slots from this and `running`, which includes the held tasks.
            self.parallelism += self._started.uncounted_tasks
            super().heartbeat()
        except Exception as error:
            self._safe_log.error("Taking the queued workloads", error)
            self.sync()
        finally:
            self.parallelism = parallelism

    def _emit_metrics(self, *args: Any, **kwargs: Any) -> None:
        with self._safe_log.catching("Sending Airflow's executor metrics"):
            super()._emit_metrics(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _process_workloads(self, workloads: Sequence[Any]) -> None:
        for workload in workloads[:_MOST_WORKLOADS]:
            is_callback = compat.is_callback(workload)
            key = compat.callback_key(workload.callback.id) if is_callback else compat.task_key(self, workload.ti)
            (compat.queued_callbacks if is_callback else compat.queued_tasks)(self).pop(key, None)
            try:
                if is_callback:
                    self._add(self._started.workloads.callback(key, workload))
                else:
                    self.execute_async(key, [workload], workload.ti.queue, workload.ti.executor_config or {})
            except Exception as error:
                self._reject(key, f"The executor cannot read this workload. {explain(error)}")

    def execute_async(self, key: Any, command: Any, queue: str | None = None, executor_config: Any = None) -> None:
        """Take a task. Stock's QUEUED event is not sent: it costs a heavy query, for a column that nothing reads."""
        try:
            self._add(self._started.workloads.task(key, command[0], queue, executor_config))
        except Exception as error:
            self._reject(key, f"The executor cannot read this workload. {explain(error)}")

    def _add(self, task: Task) -> None:
        key: Any = task.key
        self._started.add(task)
        self.running.add(key)

    def _reject(self, key: Any, cause: str) -> None:
        self._safe_log.warn_rarely(cause, f"{key} has failed. {cause}")
        self.event_buffer[key] = (compat.event_state(key, "failed"), redact(cause))

    def sync(self) -> None:
        with self._safe_log.catching("The heartbeat"):
            self._started.run()
        with self._safe_log.catching("Passing results to Airflow"):
            self._pass_results_on(self._started)

    def _pass_results_on(self, heartbeat: Heartbeat) -> None:
        results = heartbeat.take_results()
        key: Any
        for key in (task.key for task in results.running_callbacks):
            self.event_buffer[key] = (compat.event_state(key, "running"), None)
        for task, outcome in results.outcomes:
            key = task.key
            if key in heartbeat.store.slots:
                continue  # a later launch has the key, and this one must say nothing about it
            self.running.discard(key)
            if state := outcome.state and compat.event_state(key, outcome.state):
                self.event_buffer[key] = (state, outcome.cause and redact(outcome.cause))
            else:
                self.event_buffer.pop(key, None)
        if heartbeat.has_resynced:
            heartbeat.has_resynced = False
            slots: set[Any] = set(heartbeat.store.slots)
            for key in self.running ^ slots:
                results.repairs.append(f"{key} {'had no slot' if key in slots else 'held a slot, but had no launch'}")
            self.running ^= self.running ^ slots
        for repair in results.repairs:
            self._safe_log.warn(f"Repaired: {repair}")
            heartbeat.metrics.count("repairs")

    def send_callback(self, request: Any) -> None:
        """Pass a callback request on, with the cause of the pod's failure for `failure_cause`."""
        with self._safe_log.catching("Adding the cause to a callback"):
            attach_cause(request)
        sink: Any = self.callback_sink
        if session := compat.session_for_callback(self, request):
            sink.send(request, session=session)
        else:
            super().send_callback(request)

    def change_state(self, key: Any, state: Any, info: Any = None, remove_running: bool = True) -> None:
        """Record that the scheduler has ended a task itself, as it does after a heartbeat timeout."""
        if remove_running and self._heartbeat:
            self._heartbeat.store.withdraw(key)
        super().change_state(key, state, info, remove_running)

    def revoke_task(self, *, ti: TaskInstance) -> None:
        with self._safe_log.catching("Revoking a task"):
            key = compat.task_key(self, ti)
            compat.queued_tasks(self).pop(key, None)
            self._withdraw(key, Intent.REVOKE)

    def _withdraw(self, key: Any, intent: Intent) -> None:
        self.running.discard(key)
        if self._heartbeat:
            self._heartbeat.store.withdraw(key, intent)
            self._heartbeat.send_commands()

    def try_adopt_task_instances(self, tis: Sequence[TaskInstance]) -> Sequence[TaskInstance]:
        """Return the tasks that have started and have no pod. After an error all are kept, so none runs twice."""
        began, handed_back, orphans = time.monotonic(), [], {}
        for ti in tis:
            with self._safe_log.catching("Adopting a task"):
                key = compat.task_key(self, ti)
                held = self._started.store.slots.get(key)
                if not ti.queued_by_job_id:
                    handed_back.append(ti)
                # Airflow repeats the call after a database error. But our slot may also be from before a deferral.
                elif not held or held.task.queued_at not in (None, ti.queued_dttm):
                    orphans[Task(key, str(ti.id), TaskName(*ti.key), queue=ti.queue or "")] = ti
        with self._safe_log.catching("Adopting tasks"):
            keys: list[Any] = [task.key for task in orphans]
            self.running.update(keys)
            for task in self._started.adopt({task: ti.state or "" for task, ti in orphans.items()}):
                self._withdraw(task.key, Intent.WITHDRAW)
                handed_back.append(orphans[task])
            self._started.metrics.record_adoption(time.monotonic() - began)
        return handed_back

    def end(self) -> None:
        heartbeat, self._heartbeat = self._heartbeat, None
        if heartbeat and self._started_in == os.getpid():  # a fork must leave its parent's launcher alone
            gc.unfreeze()
            with self._safe_log.catching("Stopping the executor"):
                tasks = (Task(None, str(each.ti.id), NO_TASK) for each in compat.queued_tasks(self).values())
                heartbeat.stop(untaken=list(tasks))
                self._pass_results_on(heartbeat)
                heartbeat.close()

    def terminate(self) -> None:
        self.end()

    def debug_dump(self) -> None:
        """Log counts only. Airflow 3.0's own version prints whole workloads, with their tokens."""
        launches = list(self._heartbeat.store.launches.values()) if self._heartbeat else []
        self._safe_log.info(
            f"{len(compat.queued_tasks(self))} tasks queued, {len(self.running)} holding slots, "
            f"{len(self.event_buffer)} events. Launches: {dict(Counter(launch.stage.name for launch in launches))}"
        )

    @staticmethod
    def get_cli_commands() -> list[Any]:
        """Return the commands, for Airflow 3.0 and 3.1. Later versions read the provider's declaration."""
        return [*KubernetesExecutor.get_cli_commands(), *commands.airflow_commands()]
