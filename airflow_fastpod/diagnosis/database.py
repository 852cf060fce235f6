"""Reads task instances and Airflow's limits from the metadata database. The SQL suits every supported database."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone
from typing import Any

from airflow.configuration import conf
from airflow.jobs.job import Job
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.pool import Pool as PoolModel
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.ti_deps import dependencies_states
from cachetools.func import ttl_cache
from sqlalchemy import case, func, select

from airflow_fastpod import compat
from airflow_fastpod.audit.events import POD_WAITING, read_wait
from airflow_fastpod.audit.reader import read_entries_of_selected
from airflow_fastpod.diagnosis.snapshot import Dag, Pool, RecordedWait, Snapshot, TaskDefinition, TaskRow
from airflow_fastpod.errors import FastPodError, suggest

# Tables, not ORM classes, which would unpickle each task's executor_config.
_tasks: Any = TaskInstance.__table__
_runs: Any = DagRun.__table__
_dags: Any = DagModel.__table__
_pools: Any = PoolModel.__table__
_jobs: Any = Job.__table__

_INDEX = _tasks.c.region_index if "region_index" in _tasks.c else _tasks.c.map_index
_CURRENT = compat.current_rows_only(_tasks)
_NOT_STARTED = ("scheduled", "queued")
_FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_TASKS = (
    select(
        *(_tasks.c[name] for name in ("id", "dag_id", "task_id", "run_id")),
        _INDEX,
        *(_tasks.c[name] for name in ("try_number", "state", "pool", "pool_slots", "executor", "queued_by_job_id")),
        *(_tasks.c[name] for name in ("scheduled_dttm", "queued_dttm", "start_date", "end_date")),
        _runs.c.state,
        func.coalesce(_tasks.c.queue, ""),
    )
    .select_from(_tasks.join(_runs, (_runs.c.dag_id == _tasks.c.dag_id) & (_runs.c.run_id == _tasks.c.run_id)))
    .where(*_CURRENT)
)


def read_snapshot(connection: Any) -> Snapshot:
    """Return all that the database knows about unfinished tasks. The pods are left empty."""
    now = datetime.now(timezone.utc)
    tasks = _read_tasks(connection, _TASKS.where(_tasks.c.state.in_((*_NOT_STARTED, "running", "deferred"))))
    dag_columns = ("dag_id", "is_paused", "max_active_tasks", "max_active_runs", "has_task_concurrency_limits")
    dags = connection.execute(select(*(_dags.c[name] for name in dag_columns))).all()
    runs_by_dag = select(_runs.c.dag_id, func.count()).where(_runs.c.state == "running").group_by(_runs.c.dag_id)
    running_runs = dict(connection.execute(runs_by_dag).all())
    silence = timedelta(seconds=conf.getfloat("scheduler", "scheduler_health_check_threshold"))
    schedulers = select(_jobs.c.id, _jobs.c.hostname).where(
        _jobs.c.job_type == "SchedulerJob", _jobs.c.state == "running", _jobs.c.latest_heartbeat >= now - silence
    )
    return Snapshot(
        now=now,
        tasks=tasks,
        pools=read_pools(connection),
        dags={dag_id: Dag._make((*rest, running_runs.get(dag_id, 0))) for dag_id, *rest in dags},
        schedulers={job_id: host or "" for job_id, host in connection.execute(schedulers)},
        parallelism=conf.getint("core", "parallelism"),
        definition_of=_definition_of,
        task_limits_count_deferred=hasattr(dependencies_states, "ACTIVE_STATES"),
        teams=read_teams(connection),
        recorded_waits=_read_recorded_waits(connection, tasks),
    )


def read_pools(connection: Any) -> dict[str, Pool]:
    rows = connection.execute(select(_pools.c.pool, _pools.c.slots, _pools.c.include_deferred))
    return {name: Pool(*rest) for name, *rest in rows}


def read_teams(connection: Any) -> dict[str, str]:
    """Return the team of each DAG that has one."""
    if not conf.getboolean("core", "multi_team", fallback=False):
        return {}
    teams = compat.bundle_teams_table()
    query = select(_dags.c.dag_id, teams.c.team_name).where(_dags.c.bundle_name == teams.c.dag_bundle_name)
    return dict(connection.execute(query).all())


class NoSuchTaskError(FastPodError):
    """Its message may suggest other DAGs."""


def find_task(connection: Any, dag_id: str, task_id: str, run_id: str | None, map_index: int | None) -> TaskRow:
    """Return the task instance that the arguments name. Raises NoSuchTaskError.

    Of several, it prefers one that is queued, then one that is scheduled, then the newest run, and in that run a
    failed or unfinished one.
    """
    given: list[tuple[str, Any, object]] = [("DAG", _tasks.c.dag_id, dag_id), ("task", _tasks.c.task_id, task_id)]
    given += [("run", _tasks.c.run_id, run_id), ("map index", _INDEX, map_index)]
    given = [item for item in given if item[2] is not None]
    conditions = [column == value for _, column, value in given]
    state = _tasks.c.state
    query = _TASKS.where(*conditions).order_by(
        case((state == "queued", 0), (state == "scheduled", 1), else_=2),
        _runs.c.id.desc(),
        case((state == "failed", 0), (state.in_(_FINISHED), 2), else_=1),
        _INDEX,
    )
    if found := _read_tasks(connection, query.limit(1)):
        return found[0]
    # Name the first argument that matches nothing.
    for count, (kind, column, value) in enumerate(given):
        known = connection.execute(select(column).where(*_CURRENT, *conditions[:count]).distinct()).scalars().all()
        if value not in known:
            hint = suggest(value, known) if isinstance(value, str) else ""
            scope = "".join(f", of {outer} {name!r}" for outer, _, name in reversed(given[:count]))
            raise NoSuchTaskError(f"There is no task instance of {kind} {value!r}{scope}.{hint}")
    raise FastPodError("The task instance changed while it was being read. Try again.")


def unfinished_upstream(connection: Any, task: TaskRow) -> dict[str, int]:
    """Return how many instances of each task directly upstream of this one have not finished."""
    query = (
        select(_tasks.c.task_id, func.count())
        .where(
            *_CURRENT,
            _tasks.c.dag_id == task.dag_id,
            _tasks.c.run_id == task.run_id,
            _tasks.c.task_id.in_(sorted(_definition_of(task).upstream_task_ids)),
            _tasks.c.state.is_(None) | _tasks.c.state.not_in(_FINISHED),
        )
        .group_by(_tasks.c.task_id)
        .order_by(_tasks.c.task_id)
    )
    return dict(connection.execute(query).all())


def _read_tasks(connection: Any, query: Any) -> list[TaskRow]:
    return [TaskRow(str(task_id), *rest) for task_id, *rest in connection.execute(query)]


def _read_recorded_waits(connection: Any, tasks: list[TaskRow]) -> dict[str, RecordedWait]:
    waiting = [task for task in tasks if task.state in _NOT_STARTED]
    by_id = {task.id: task for task in waiting}
    by_key: dict[tuple[object, ...], TaskRow] = {
        (task.dag_id, task.task_id, task.run_id, task.map_index, task.try_number): task for task in waiting
    }
    waits: dict[str, RecordedWait] = {}
    keys = select(_tasks.c.dag_id, _tasks.c.task_id, _tasks.c.run_id, _INDEX).where(_tasks.c.state.in_(_NOT_STARTED))
    for entry in read_entries_of_selected(connection, keys, POD_WAITING):
        task = by_id.get(str(entry.task_instance_id)) if entry.task_instance_id else by_key.get(entry[:5])
        time = entry.time
        # A deferred task resumes under the same try. What it waited for before it first started is over.
        if task and not (task.started_at and time < task.started_at) and (wait := read_wait(entry.text)):
            waits[task.id] = RecordedWait(wait, waits[task.id].since if task.id in waits else time)
    return waits


@ttl_cache(maxsize=1000, ttl=60)  # the page's reader outlives a DAG's version
def _serialized_tasks(dag_id: str) -> Any:
    try:
        model = SerializedDagModel.get(dag_id)
        return model.dag.task_dict if model else {}
    except Exception:  # as when its timetable comes from a plugin that is not installed here
        return {}


def _definition_of(task: TaskRow) -> TaskDefinition:
    if (operator := _serialized_tasks(task.dag_id).get(task.task_id)) is None:
        return TaskDefinition()
    limits = operator.max_active_tis_per_dag, operator.max_active_tis_per_dagrun
    return TaskDefinition(frozenset(operator.upstream_task_ids), *limits)
