"""Batched reads of Airflow's tables, on a connection apart from the scheduler's own session."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from airflow import settings
from airflow.jobs.job import Job
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import Text, any_, bindparam, cast, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError

from airflow_fastpod import compat
from airflow_fastpod.lifecycle.records import ACTIVE_ROW_STATES, Row
from airflow_fastpod.messages import TaskName

_IDS_PER_QUERY = 30_000  # SQLite takes 32,766 parameters
# Tables, not ORM classes: the ORM would double the cost of each row.
_tasks: Any = TaskInstance.__table__
_jobs: Any = Job.__table__
_pools: Any = Pool.__table__

_ROW_COLUMNS = (_tasks.c.state, _tasks.c.try_number, _tasks.c.queued_by_job_id, _tasks.c.queued_dttm)
_ROWS = select(_tasks.c.id, *_ROW_COLUMNS).where(
    _tasks.c.id.in_(bindparam("ids", expanding=True)), *compat.current_rows_only(_tasks)
)
# One parameter however many ids, and no UUID objects either way.
_ROWS_ON_POSTGRESQL = select(cast(_tasks.c.id, Text), *_ROW_COLUMNS).where(
    _tasks.c.id == any_(cast(bindparam("ids", type_=Text), postgresql.ARRAY(postgresql.UUID))),
    *compat.current_rows_only(_tasks),
)


class Database:
    """Keeps one connection of Airflow's pool, with no transaction open.

    Borrowing one for each read costs a ping, a BEGIN and a ROLLBACK, which took longer than all the rest of
    a heartbeat.
    """

    def __init__(self) -> None:
        self._connection: Any = None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(DBAPIError):
                connection.close()

    def read_rows(self, row_ids: Sequence[str]) -> dict[str, Row]:
        engine: Any = settings.engine
        if engine.dialect.name == "postgresql":
            found = self._fetch(_ROWS_ON_POSTGRESQL, ids=f"{{{','.join(row_ids)}}}")
        else:
            ids = list(map(uuid.UUID if compat.ids_are_uuids(_tasks) else str, row_ids))
            starts = range(0, len(ids), _IDS_PER_QUERY)
            found = [row for start in starts for row in self._fetch(_ROWS, ids=ids[start : start + _IDS_PER_QUERY])]
        return {str(row_id): Row(*rest) for row_id, *rest in found}

    def dead_schedulers(self, job_ids: Collection[int], silence: float) -> set[int]:
        """Those of `job_ids` that this database knows as schedulers that have ended or fallen silent."""
        cutoff = datetime.now(timezone.utc) - timedelta(seconds=silence)
        query = select(_jobs.c.id).where(
            _jobs.c.id.in_(job_ids),
            _jobs.c.job_type == "SchedulerJob",
            (_jobs.c.state != "running") | (_jobs.c.latest_heartbeat < cutoff),
        )
        return {job_id for (job_id,) in self._fetch(query)}

    def still_adoptable(self, tasks: Collection[TaskName]) -> set[TaskName]:
        columns = _tasks.c
        query = select(*(columns[name] for name in TaskName._fields)).where(
            columns.state.in_(ACTIVE_ROW_STATES),
            columns.dag_id.in_({task.dag_id for task in tasks}),
            columns.run_id.in_({task.run_id for task in tasks}),
            *compat.current_rows_only(_tasks),
        )
        return {TaskName(*row) for row in self._fetch(query)}

    def default_pool_slots(self) -> int | None:
        rows = self._fetch(select(_pools.c.slots).where(_pools.c.pool == Pool.DEFAULT_POOL_NAME))
        return int(rows[0][0]) if rows else None

    def _fetch(self, query: Any, **parameters: Any) -> Sequence[Any]:
        if self._connection is not None:
            with contextlib.suppress(DBAPIError):  # the server, or a pooler, may have closed it while it was idle
                return self._execute(query, parameters)
        engine: Any = settings.engine
        self._connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        return self._execute(query, parameters)

    def _execute(self, query: Any, parameters: dict[str, Any]) -> Sequence[Any]:
        try:
            return list(self._connection.execute(query, parameters).fetchall())
        except Exception:
            self.close()
            raise
