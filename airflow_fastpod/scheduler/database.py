"""The executor's queries. They are batched, and run on a connection apart from the scheduler's own session."""

from __future__ import annotations

import contextlib
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from airflow import settings
from airflow.jobs.job import Job
from airflow.models import taskinstance
from airflow.models.dag_version import DagVersion
from airflow.models.log import Log
from airflow.models.pool import Pool
from sqlalchemy import Text, any_, bindparam, cast, func, select, update
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError

from airflow_fastpod import compat
from airflow_fastpod.lifecycle.records import ACTIVE_STATES, AuditHistory, Task, TaskInstance
from airflow_fastpod.waits import Wait

_IDS_PER_QUERY = 30_000  # SQLite takes 32,766 parameters
_TASKS_PER_AUDIT_QUERY = 2_000
_OOM_KILL = re.compile(r"container '([^']+)' ended with OOMKilled")
_REQUEUE_EVENT = "stuck in queued reschedule"
# Tables, not ORM classes: the ORM would double the cost of each row.
_tasks: Any = taskinstance.TaskInstance.__table__
_jobs: Any = Job.__table__
_pools: Any = Pool.__table__
_versions: Any = DagVersion.__table__
_log: Any = Log.__table__
_past_tries: Any = compat.past_tries_table()
_callbacks: Any = compat.callback_table()

_IS_CURRENT = compat.current_rows_only(_tasks)
_COLUMNS = (_tasks.c.state, _tasks.c.try_number, _tasks.c.queued_by_job_id, _tasks.c.queued_dttm, _tasks.c.hostname)
# This takes one parameter however many ids there are, and makes no UUID objects either way.
_ID_ARRAY = cast(bindparam("ids", type_=Text), postgresql.ARRAY(postgresql.UUID))
_READ_ON_POSTGRESQL = select(cast(_tasks.c.id, Text), *_COLUMNS).where(_tasks.c.id == any_(_ID_ARRAY), *_IS_CURRENT)
_NOT_QUEUED_ON_POSTGRESQL = select(cast(func.unnest(_ID_ARRAY), Text)).except_(
    select(cast(_tasks.c.id, Text)).where(
        _tasks.c.state == "queued", _tasks.c.queued_by_job_id == bindparam("job"), *_IS_CURRENT
    )
)


class Database:
    """Keeps one connection of Airflow's pool, with no transaction open.

    Borrowing one for each read costs a ping, a BEGIN and a ROLLBACK, which takes longer than the rest of a heartbeat.
    """

    def __init__(self) -> None:
        self._connection: Any = None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(DBAPIError):
                connection.close()

    def task_instances(self, tasks: Sequence[Task]) -> dict[str, TaskInstance]:
        """Return, by id, the task instances and callbacks that still exist."""
        ids = [task.id for task in tasks if task.id and not task.is_callback]
        engine: Any = settings.engine
        if engine.dialect.name == "postgresql":
            rows = self._execute(_READ_ON_POSTGRESQL, ids=f"{{{','.join(ids)}}}")
        else:
            rows = self._select_by_id(_tasks.c.id, ids, select(_tasks.c.id, *_COLUMNS).where(*_IS_CURRENT))
        found = {str(row_id): TaskInstance(*rest) for row_id, *rest in rows}
        if len(ids) < len(tasks) and _callbacks is not None:
            callbacks = [task.id for task in tasks if task.id and task.is_callback]
            for row_id, state in self._select_by_id(
                _callbacks.c.id, callbacks, select(_callbacks.c.id, _callbacks.c.state)
            ):
                # Airflow hands a callback over before it marks it as queued.
                found[str(row_id)] = TaskInstance("queued" if state == "pending" else state, 1, None, None, None)
        return found

    def no_longer_queued(self, ids: list[str], job: int | None) -> set[str]:
        """Return the ids that are not those of task instances which this job has queued, and perhaps others."""
        engine: Any = settings.engine
        if engine.dialect.name != "postgresql":
            return set(ids)
        return {row_id for (row_id,) in self._execute(_NOT_QUEUED_ON_POSTGRESQL, ids=f"{{{','.join(ids)}}}", job=job)}

    def audit_histories(self, tasks: Sequence[Task]) -> list[AuditHistory]:
        """Return what the audit log says about each task."""
        place = (_log.c.dag_id, _log.c.task_id, _log.c.run_id, _log.c.map_index)
        entries: dict[tuple[Any, ...], dict[int, Any]] = defaultdict(dict)
        query = select(*place, _log.c.id, _log.c.try_number, _log.c.event, _log.c.extra, compat.audit_id_column(_log))
        for start in range(0, len(tasks), _TASKS_PER_AUDIT_QUERY):
            names = [task.name for task in tasks[start : start + _TASKS_PER_AUDIT_QUERY]]
            matches = (column.in_({getattr(name, column.name) for name in names}) for column in place)
            for row in self._execute(
                query.where(_log.c.event.in_((_REQUEUE_EVENT, "running", "pod waiting", "pod failed")), *matches)
            ):
                entries[tuple(row[:4])][row[4]] = row[5:]
        return [_history(task, entries[(*task.name[:3], task.name.map_index)]) for task in tasks]

    def requeue(self, task: Task, job: int | None) -> None:
        """Have Airflow queue a task that has not started once more, under the same try, as its queued timeout does."""
        if task.is_callback:
            self.recover_callback(task.id)
            return
        values = {"state": "scheduled", "queued_dttm": None, "queued_by_job_id": None, "scheduled_dttm": _now()}
        is_unchanged = _tasks.c.state == "queued", _tasks.c.queued_by_job_id == job
        self._execute(update(_tasks).where(_has_id(_tasks.c.id, [task.id]), *is_unchanged).values(values))

    def dead_schedulers(self, owners: Collection[str], silence: float) -> set[str]:
        """Return those of the labels that are job ids of schedulers which have ended or fallen silent."""
        job_ids = [int(owner) for owner in owners if owner.isdecimal() and int(owner) < 2**31]
        query = select(_jobs.c.id).where(
            _jobs.c.id.in_(job_ids), _jobs.c.job_type == "SchedulerJob", ~_is_live(silence)
        )
        return {str(job_id) for (job_id,) in self._execute(query)}

    def other_schedulers_live(self, job: int | None, silence: float) -> bool:
        query = select(_jobs.c.id).where(_jobs.c.id != job, _jobs.c.job_type == "SchedulerJob", _is_live(silence))
        return bool(self._execute(query.limit(1)))

    def finished_workloads(self, ids: Sequence[str]) -> set[str]:
        """Return those of the ids that are this Airflow's tries or callbacks, and that no scheduler will adopt."""
        rows = self._select_by_id(_tasks.c.id, ids, select(_tasks.c.id, _tasks.c.state, *_IS_CURRENT))
        known = {str(row_id): state not in ACTIVE_STATES or not all(is_current) for row_id, state, *is_current in rows}
        if _past_tries is not None and (unknown := [each for each in ids if each not in known]):
            column = _past_tries.c.task_instance_id
            known |= {str(row_id): True for (row_id,) in self._select_by_id(column, unknown, select(column))}
        if _callbacks is not None and (unknown := [each for each in ids if each not in known]):
            rows = self._select_by_id(_callbacks.c.id, unknown, select(_callbacks.c.id, _callbacks.c.state))
            known |= {str(row_id): state in ("success", "failed") for row_id, state in rows}
        return {each for each, is_finished in known.items() if is_finished}

    def has_callbacks(self) -> bool:
        return bool(self._execute(select(_callbacks.c.id).where(_callbacks.c.type == "executor").limit(1)))

    def unfinished_callbacks(self) -> dict[str, str | None]:
        """Return the callbacks that some executor has been given, each with the executor that it names."""
        columns = _callbacks.c
        query = select(columns.id, columns.data).where(columns.type == "executor", columns.state.in_(ACTIVE_STATES))
        return {str(row_id): data.get("executor") for row_id, data in self._execute(query)}

    def recover_callback(self, callback: str) -> None:
        """Have a callback that has no pod queued again. If it has begun, fail it instead."""
        change = update(_callbacks).where(_has_id(_callbacks.c.id, [callback]))
        self._execute(change.where(_callbacks.c.state == "queued").values(state="pending"))
        cause = "The callback's scheduler died, and left no pod for it"
        self._execute(change.where(_callbacks.c.state == "running").values(state="failed", output=cause))

    def dag_changed_at(self, dag_id: str) -> float:
        """Return when the DAG's latest version was written, in seconds since the epoch."""
        ((changed_at,),) = self._execute(select(func.max(_versions.c.last_updated)).where(_versions.c.dag_id == dag_id))
        return float(changed_at.timestamp()) if changed_at else 0

    def default_pool_slots(self) -> int | None:
        rows = self._execute(select(_pools.c.slots).where(_pools.c.pool == Pool.DEFAULT_POOL_NAME))
        return int(rows[0][0]) if rows else None

    def _select_by_id(self, column: Any, ids: Sequence[str], query: Any) -> list[Any]:
        batches = (ids[start : start + _IDS_PER_QUERY] for start in range(0, len(ids), _IDS_PER_QUERY))
        return [row for batch in batches for row in self._execute(query.where(_has_id(column, batch)))]

    def _execute(self, statement: Any, **parameters: Any) -> list[Any]:
        if self._connection is not None:
            with contextlib.suppress(DBAPIError):  # the server, or a pooler, may have closed it while it was idle
                return self._execute_once(statement, parameters)
        engine: Any = settings.engine
        self._connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        return self._execute_once(statement, parameters)

    def _execute_once(self, statement: Any, parameters: dict[str, Any]) -> list[Any]:
        try:
            result = self._connection.execute(statement, parameters)
            return list(result.fetchall()) if result.returns_rows else []
        except Exception:
            self.close()
            raise


def _history(task: Task, entries: dict[int, Any]) -> AuditHistory:
    requeues, last_wait, oom_kills = 0, None, {}
    for _, (try_number, event, text, task_instance_id) in sorted(entries.items()):
        if event == "pod failed" and (killed := _OOM_KILL.search(text or "")):
            oom_kills[try_number] = killed[1]
        if try_number != task.name.try_number or str(task_instance_id or task.id) != task.id:
            continue
        if event == "running":  # Airflow counts anew for a deferred task that comes back
            requeues, last_wait = 0, None
        elif event == _REQUEUE_EVENT:
            requeues += 1
        elif event == "pod waiting" and (wait := Wait.from_audit_text(text or "")):
            last_wait = wait.reason
    return AuditHistory(requeues, last_wait, tuple(oom_kills.values()))


def _has_id(column: Any, ids: Sequence[str]) -> Any:
    return column.in_(list(map(uuid.UUID, ids)) if compat.holds_uuids(column) else ids)


def _is_live(silence: float) -> Any:
    return (_jobs.c.state == "running") & (_jobs.c.latest_heartbeat >= _now() - timedelta(seconds=silence))


def _now() -> datetime:
    return datetime.now(timezone.utc)
