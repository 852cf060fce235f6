"""Batched reads of Airflow's tables, on a connection apart from the scheduler's own session."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone
from functools import cache
from typing import Any

from airflow import settings
from airflow.jobs.job import Job
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import bindparam, select

from airflow_fastpod import compat
from airflow_fastpod.lifecycle.records import ACTIVE_ROW_STATES, Row
from airflow_fastpod.messages import TaskName

_IDS_PER_QUERY = 30_000  # SQLite takes 32,766 parameters
# Tables, not ORM classes: the ORM would double the cost of each row.
_tasks: Any = TaskInstance.__table__
_jobs: Any = Job.__table__


def _fetch(query: Any, **parameters: Any) -> Sequence[Any]:
    engine: Any = settings.engine
    with engine.connect() as connection:
        rows: Sequence[Any] = connection.execute(query, parameters).fetchall()
    return rows


@cache
def _rows_query() -> Any:
    columns = _tasks.c
    return select(columns.id, columns.state, columns.try_number, columns.queued_by_job_id, columns.queued_dttm).where(
        columns.id.in_(bindparam("ids", expanding=True)), *compat.current_rows_only(_tasks)
    )


def read_rows(row_ids: Sequence[str]) -> dict[str, Row]:
    as_column_type = uuid.UUID if compat.ids_are_uuids(_tasks) else str
    return {
        str(row_id): Row(*rest)
        for start in range(0, len(row_ids), _IDS_PER_QUERY)
        for row_id, *rest in _fetch(
            _rows_query(), ids=[as_column_type(row_id) for row_id in row_ids[start : start + _IDS_PER_QUERY]]
        )
    }


def dead_schedulers(job_ids: Collection[int], silence: float) -> set[int]:
    """Those of `job_ids` that this database knows as schedulers that have ended or fallen silent."""
    cutoff = datetime.now(timezone.utc) - timedelta(seconds=silence)
    query = select(_jobs.c.id).where(
        _jobs.c.id.in_(job_ids),
        _jobs.c.job_type == "SchedulerJob",
        (_jobs.c.state != "running") | (_jobs.c.latest_heartbeat < cutoff),
    )
    return {job_id for (job_id,) in _fetch(query)}


def still_adoptable(tasks: Collection[TaskName]) -> set[TaskName]:
    columns = _tasks.c
    query = select(*(columns[name] for name in TaskName._fields)).where(
        columns.state.in_(ACTIVE_ROW_STATES),
        columns.dag_id.in_({task.dag_id for task in tasks}),
        columns.run_id.in_({task.run_id for task in tasks}),
        *compat.current_rows_only(_tasks),
    )
    return {TaskName(*row) for row in _fetch(query)}


def default_pool_slots() -> int | None:
    pools: Any = Pool.__table__
    rows = _fetch(select(pools.c.slots).where(pools.c.pool == Pool.DEFAULT_POOL_NAME))
    return int(rows[0][0]) if rows else None
