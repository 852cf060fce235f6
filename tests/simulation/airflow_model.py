"""A model of Airflow's task instances, its workers, and the queries that the executor makes."""

import asyncio
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone

from airflow_fastpod.audit.events import TRY_GIVEN_BACK, USAGE
from airflow_fastpod.lifecycle.actions import Request
from airflow_fastpod.lifecycle.disruption import DisruptedTry, Retries, verdict
from airflow_fastpod.lifecycle.records import ACTIVE_STATES, AuditHistory, TaskInstance
from airflow_fastpod.scheduler.connections import QueryTimeoutError
from airflow_fastpod.scheduler.forecast import ComingTask
from airflow_fastpod.scheduler.forecast_queries import Dag, Definition
from airflow_fastpod.warm.contract import EXIT_NOT_REUSABLE
from tests.support.pods import override


@dataclass(eq=False)
class Row:
    dag_id: str
    task_id: str
    team: str | None
    due: float
    seconds: float
    callback_seconds: float
    turns: list  # the state that its worker reports at the end of each
    config: object = None
    queue: str = "default"
    retries: int = 0
    given_back: list = field(default_factory=list)  # try numbers
    evicted: list = field(default_factory=list)  # likewise
    id: str = ""
    state: str | None = "scheduled"
    try_number: int = 1
    job: int | None = None
    queued_at: datetime | None = None
    hostname: str = ""
    heartbeat_at: datetime | None = None
    was_revoked: bool = False
    had_slow_pod: bool = False
    was_disrupted: bool = False  # by the seed's doing, so that it may fail
    outcomes: list = field(default_factory=list)

    @property
    def may_retry(self):
        return self.retries and self.try_number <= self.retries + len(self.given_back)

    def columns(self):
        return self.state, self.try_number, self.job, self.queued_at, self.hostname, self.heartbeat_at


class AirflowModel:
    def __init__(self, world):
        self.world, self.rows, self.by_id, self.live_jobs = world, [], {}, {}
        self.has_ip_hostnames, self.stalled_until = False, 0
        self.disruption_retries = 0
        self.starts = []  # each a container and a DAG
        self.readings, self.recorded = [], []  # the task-instance id of each, and the numbers of those in the audit log

    def now(self):
        return datetime.fromtimestamp(self.world.time(), timezone.utc)

    def give_new_id(self, row):
        row.id = str(uuid.UUID(int=self.world.random.getrandbits(128)))
        self.by_id[row.id] = row

    def next_try(self, row):
        self.give_new_id(row)
        row.state, row.try_number, row.job = "scheduled", row.try_number + 1, None

    def clear(self, row):
        self.world.note(f"{row.task_id} is cleared while {row.state}")
        if row.state == "running":
            self.give_new_id(row)
            row.state = "restarting"
        elif row.state == "queued":
            self.next_try(row)

    async def work(self, row_id, container):
        """Do what the worker command does, and return its exit code."""
        world, row = self.world, self.by_id[row_id]
        await asyncio.sleep(max(0.1, self.stalled_until - world.monotonic()))
        if row.id != row_id or row.state != "queued":
            world.note(f"{container.name} is refused {row.task_id}")
            return 1
        world.note(f"{container.name} begins {row.task_id}")
        hostname = f"10.0.0.{len(self.starts)}" if self.has_ip_hostnames else container.name
        row.state, row.hostname, row.heartbeat_at, container.worker = "running", hostname, self.now(), row
        self.starts.append((container, row.dag_id))
        container.tries.append((row, row.try_number))
        container.may_retry = row.may_retry
        if container.is_disrupted:
            row.evicted.append(row.try_number)
        end = world.monotonic() + row.seconds
        while (left := end - world.monotonic()) > 1e-6:
            await asyncio.sleep(min(left, 5))
            if row.id != row_id or row.state != "running":
                return EXIT_NOT_REUSABLE * container.is_warm
            row.heartbeat_at = self.now()
        row.state = row.turns.pop(0)
        world.note(f"{row.task_id} is {row.state}")
        if row.state == "deferred":
            row.due = world.monotonic() + world.random.uniform(0, 5)
        await asyncio.sleep(row.callback_seconds)
        return 0

    def record_kill(self, row, container):
        # Stock too kills a task whose revoked pod begins it just before the delete lands.
        if container.is_disrupted or (row.was_revoked and not container.is_warm):
            row.was_disrupted = True
            # As a BashOperator does, whose worker knows only what held at its start.
            is_running = (row.state, row.try_number) == ("running", container.tries[-1][1])
            if container.is_disrupted and is_running and self.world.random.random() < 0.5:
                self.fail(row, may_retry=container.may_retry)
        else:
            self.world.violate(f"{container.name} was stopped before the worker of {row.task_id} had ended")

    def take_event(self, row, job, try_number, state, cause):
        self.world.note(f"job {job} reports {row.task_id} as {state}, which is {row.state}: {cause}")
        if try_number != row.try_number or row.job != job:
            return
        if (try_number, row.queued_at) in row.outcomes:
            self.world.violate(f"{row.task_id} has two outcomes")
        row.outcomes.append((try_number, row.queued_at))
        if row.state == "restarting":
            self.next_try(row)
        elif row.state in ACTIVE_STATES and state in ("failed", "success"):
            if not row.was_disrupted:
                self.world.violate(f"{row.task_id} was healthy, and is failed: {cause}")
            is_due = row.retries and len(row.given_back) < self.disruption_retries and "Eviction" in cause
            # An address does not say which of two live pods has begun the task.
            is_due = is_due and not (self.has_ip_hostnames and row.had_slow_pod)
            if is_due and try_number in row.evicted and try_number not in row.given_back:
                self.world.violate(f"{row.task_id} has spent a try on an eviction")
            self.fail(row)

    def fail(self, row, *, may_retry=None):
        if row.may_retry if may_retry is None else may_retry:
            self.give_new_id(row)
            row.state, row.due = "up_for_retry", self.world.monotonic() + self.world.random.choice((0, 3))
        else:
            row.state = "failed"

    def give_back(self, disrupted):
        row, number = self.by_id[disrupted.task_instance_id], disrupted.name.try_number
        task = Retries(row.state, row.try_number > number, row.retries, len(row.given_back))
        entry = number not in row.given_back and verdict(task, self.disruption_retries)
        self.world.note(f"{row.task_id}, try {number}: {entry}")
        if entry and entry[0] == TRY_GIVEN_BACK:
            row.given_back.append(number)
            if number not in row.evicted or not row.retries:
                self.world.violate(f"{row.task_id} is given back a try that it has no right to")


class DatabaseModel:
    def __init__(self, airflow):
        self._airflow = airflow

    def installation(self):
        return "simulated"

    def task_instances(self, tasks):
        rows = ((task.id, self._airflow.by_id[task.id]) for task in tasks)
        return {row_id: TaskInstance(*row.columns(), has_new_id=row.id != row_id) for row_id, row in rows}

    def requeue(self, tasks, job):
        for task in tasks:
            row = self._airflow.by_id[task.id]
            if (row.id, row.state, row.job) == (task.id, "queued", job):
                row.state, row.job, row.queued_at = "scheduled", None, None

    def schedulers(self, owners, silence):
        return {str(job): is_live for job, is_live in self._airflow.live_jobs.items()}

    def known_workloads(self, ids):
        rows = self._airflow.by_id
        return {each: rows[each].id != each or rows[each].state not in ACTIVE_STATES for each in ids}

    def has_callbacks(self):
        return False

    def close(self):
        pass


class ForecastModel:
    """Knows when each task is due. A wrong forecast has another time, pod and number, or a task that never comes."""

    has_pool_slots = True

    def __init__(self, airflow, team):
        self._airflow, self.world, self._team = airflow, airflow.world, team

    def step(self, horizon):
        if self.world.happens("failing forecast"):
            raise QueryTimeoutError("the forecast's query hangs")
        rows = [row for row in self._airflow.rows if row.team == self._team and row.state == "scheduled"]
        return sorted(map(self._coming, rows), key=lambda task: task.due)

    def _coming(self, row):
        now, chance = self.world.time(), self.world.random
        dag, due = Dag(row.dag_id, 16, "bundle", None, row.team), now + max(row.due - self.world.monotonic(), 0)
        task = ComingTask(dag, "run", row.task_id, row.queue, Definition("1", lambda: row.config), 1, due, now)
        if not self.world.happens("wrong forecast"):
            return task
        return task._replace(
            task_id=chance.choice((row.task_id, "never")),
            definition=Definition("2", lambda: override(image="wrong")),
            instances=chance.choice((1, 5)),
            due=now + chance.uniform(0, 30),
        )

    def close(self):
        pass


class AuditLogModel:
    def __init__(self, store, airflow):
        self._store, self._airflow, self.world = store, airflow, airflow.world

    def add(self, entries):
        for task, event, text, fields in entries:
            self.world.note(f"{task.name.task_id}: {event}: {text}")
            if "has not started the task within" in text:
                self._airflow.by_id[task.id].had_slow_pod = True
            if event == USAGE:
                self._airflow.recorded.append(number := fields["peak_memory_bytes"])
                if self._airflow.readings[number] != task.id:
                    self.world.violate(f"{task.name.task_id} is given the usage of another try")

    def step(self):
        for launch in self._store.requesting(Request.READ_AUDIT_LOG):
            row = self._airflow.by_id[launch.task.id]
            self._store.record_history(launch, AuditHistory(was_disrupted=bool(row.evicted)))
        for launch in self._store.requesting(Request.GIVE_TRY_BACK):
            self._airflow.give_back(DisruptedTry(launch.task.name, launch.task.id, launch.pod.state))
            self._store.record_giving_back(launch)
        while self._store.swept_tries:
            self._airflow.give_back(self._store.swept_tries.pop())

    def close(self):
        pass
