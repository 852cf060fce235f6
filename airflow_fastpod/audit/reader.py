"""Reads entries back from Airflow's audit log."""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.log import Log
from sqlalchemy import func, select, tuple_

from airflow_fastpod import compat
from airflow_fastpod.audit.events import decode
from airflow_fastpod.audit.task_queries import key_columns, read_by_key

_log: Any = Log.__table__
_ENTRIES = select(
    *key_columns(_log),
    _log.c.try_number,
    compat.audit_id_column(_log),
    _log.c.id,
    _log.c.dttm,
    _log.c.event,
    _log.c.extra,
).order_by(_log.c.id)
# The planner would otherwise go over all of an event's entries, and not look them up by task.
_UNINDEXED_EVENT = _log.c.event.concat("")


class SavedEntry(NamedTuple):
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    try_number: int
    task_instance_id: object
    id: int
    time: datetime
    event: str
    text: str
    fields: dict[str, Any]


def read_entries_of(
    execute: Callable[[Any], Iterable[Any]], tasks: Iterable[tuple[object, ...]], events: Collection[str]
) -> Iterator[SavedEntry]:
    """Return each task's entries of these events, oldest first. A task is its DAG, task id, run and map index."""
    return map(_entry, read_by_key(execute, _ENTRIES.where(_UNINDEXED_EVENT.in_(events)), _log, tasks))


def read_entries_of_selected(connection: Any, tasks: Any, event: str) -> Iterator[SavedEntry]:
    """The same for the tasks that a query selects. For thousands, that is far quicker than to list them."""
    query = _ENTRIES.where(_UNINDEXED_EVENT.in_([event]), tuple_(*key_columns(_log)).in_(tasks))
    return map(_entry, connection.execute(query))


def read_entries(connection: Any, ti: Any, events: Collection[str], try_number: int | None = None) -> list[SavedEntry]:
    """Return a task instance's entries of these events, oldest first. Without `try_number`, those of every try."""
    # Airflow 3.4 calls the index `region_index`. It is a mapped task's index, or a looped task's pass.
    index = ti.region_index if hasattr(ti, "region_index") else ti.map_index
    is_of_task = _log.c.map_index == index
    if "task_instance_id" in _log.c:  # from Airflow 3.4, where only the id tells the passes of a loop apart
        if try_number is not None:
            is_of_task &= _log.c.task_instance_id.is_(None)
        is_of_task |= _log.c.task_instance_id == uuid.UUID(str(ti.id))
    query = _ENTRIES.where(
        _log.c.dag_id == ti.dag_id,
        _log.c.task_id == ti.task_id,
        _log.c.run_id == ti.run_id,
        is_of_task,
        _log.c.event.in_(events),
    )
    if try_number is not None:
        query = query.where(_log.c.try_number == try_number)
    return list(map(_entry, connection.execute(query)))


def count_entries(
    connection: Any, event: str, field: str, since: datetime, is_wanted: Callable[[str], bool] = bool
) -> dict[Any, int]:
    """Return how many of the event's entries have each value of a field. `is_wanted` chooses among their DAGs."""
    group = _log.c.dag_id, _log.c.extra
    query = select(*group, func.count()).where(_log.c.dttm > since, _log.c.event == event).group_by(*group)
    counts = Counter[Any]()
    for dag_id, extra, count in connection.execute(query):
        if is_wanted(dag_id):
            text, fields = decode(event, extra)
            counts[{"text": text, **fields}.get(field)] += count
    return dict(counts)


def _entry(row: Any) -> SavedEntry:
    return SavedEntry._make((*row[:-1], *decode(*row[-2:])))
