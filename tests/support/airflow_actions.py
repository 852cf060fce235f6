"""What workers, users, the triggerer and the scheduler do to a task instance, each done by Airflow's own code."""

import inspect
import json
from datetime import datetime, timezone
from functools import cache
from unittest.mock import patch

import pendulum
from airflow.jobs.job import Job
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance, clear_task_instances
from airflow.models.trigger import Trigger
from airflow.triggers.base import TriggerEvent
from airflow.utils.db_cleanup import run_cleanup
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_fastpod import compat
from airflow_fastpod.devtools.sandbox import workloads

PID = 7


def add_queued(batch, job):
    """Give made-up workloads their rows. The parity suite has a real scheduler make them."""
    from airflow.models.dagbundle import DagBundleModel

    limits = {"is_paused": False, "max_active_tasks": 9999, "has_task_concurrency_limits": False}
    with create_session() as session:
        session.merge(DagBundleModel(name="dags-folder"))
        session.flush()
        for dag_id in {task.ti.dag_id for task in batch}:
            if session.get(DagModel, dag_id) is None:
                session.add(DagModel(dag_id=dag_id, bundle_name="dags-folder", **limits))
    workloads.queue_rows(batch, job)


def row_of(task, session):
    """Return the current row of the task, whose id a retry or a clearing may have changed."""
    dag_id, task_id, run_id, _, index = task.ti.key
    rows = select(TaskInstance).filter_by(dag_id=dag_id, task_id=task_id, run_id=run_id)
    current = rows.where(*compat.current_rows_only(TaskInstance.__table__))
    return next(row for row in session.scalars(current) if row.key.map_index == index)


# A worker, through the execution API


@cache
def _api():
    from airflow.api_fastapi.common.dagbag import create_dag_bag
    from airflow.sdk.execution_time import supervisor

    server = supervisor.in_process_api_server()
    if not hasattr(server.app.state, "dag_bag"):  # Airflow 3.0
        server.app.state.dag_bag = create_dag_bag()
    with patch.object(supervisor, "in_process_api_server", lambda: server):
        client = supervisor.InProcessTestSupervisor._api_client()
    client.server = server  # on Airflow 3.2, it shuts down once nothing refers to it
    return client


def _call(task, method, path, **body):
    headers = {"Content-Type": "application/json", "X-Airflow-In-Process-Attempt-Id": str(task.ti.id)}
    url = f"task-instances/{task.ti.id}/{path}"
    _api().request(method, url, content=json.dumps(body, default=datetime.isoformat), headers=headers)


def start(task, hostname):
    _call(task, "PATCH", "run", state="running", hostname=hostname, unixname="airflow", pid=PID, start_date=_now())


def send_heartbeat(task, hostname):
    _call(task, "PUT", "heartbeat", hostname=hostname, pid=PID)


def end(task, state, **more):
    fields = {
        "deferred": {"classpath": "triggers.Any", "next_method": "resume", "trigger_kwargs": {}, "next_kwargs": {}},
        "up_for_reschedule": {"reschedule_date": _now(), "end_date": _now()},
    }
    _call(task, "PATCH", "state", state=state, **{**fields.get(state, {"end_date": _now()}), **more})


def _now():
    return datetime.now(timezone.utc)


# A user


def mark(task, state):
    with create_session() as session:
        row_of(task, session).set_state(state, session=session)


def mark_many(tasks, state):
    keys = {task.ti.key for task in tasks}
    with create_session() as session:
        rows = select(TaskInstance).where(TaskInstance.run_id.in_({key.run_id for key in keys}))
        for row in session.scalars(rows).all():
            if row.key in keys:
                row.set_state(state, session=session)


def clear(task):
    with create_session() as session:
        clear_task_instances([row_of(task, session)], session=session, dag_run_state=False)


def delete_runs(*run_ids):
    with create_session() as session:
        for run in session.scalars(select(DagRun).where(DagRun.run_id.in_(run_ids))):
            session.delete(run)


# The triggerer


def resume(task):
    with create_session() as session:
        Trigger.submit_event(row_of(task, session).trigger_id, TriggerEvent(True), session=session)


# A scheduler, which is given as its executor


def _scheduler(executor, session):
    job = session.get(Job, executor.job_id)
    if "executors" in inspect.signature(SchedulerJobRunner).parameters:
        return SchedulerJobRunner(job, executors=[executor])
    job.executors = [executor]
    return SchedulerJobRunner(job)


def time_out_in_queue(task, executor):
    with create_session() as session:
        _scheduler(executor, session)._maybe_requeue_stuck_ti(
            ti=row_of(task, session), session=session, executor=executor
        )


def queue_scheduled_tasks(executor):
    """Mark them as queued, whether or not the executor has room. The caller hands over their workloads."""
    with create_session() as session, patch.object(type(executor), "slots_available", 100):
        Pool.create_or_update_pool("default_pool", -1, "", include_deferred=False, session=session)
        scheduler = _scheduler(executor, session)
        if hasattr(scheduler, "_acquire_pool_capacity"):  # from Airflow 3.4
            pools, most, starved = scheduler._acquire_pool_capacity(100, session=session)
            scheduler._select_task_instances_to_queue(most, pools, starved, session=session)
        else:
            scheduler._executable_task_instances_to_queued(100, session=session)
        Pool.create_or_update_pool("default_pool", 128, "", include_deferred=False, session=session)


def save_events(executor, key, events):
    for event in events:
        with create_session() as session:
            executor.event_buffer[key] = event
            _scheduler(executor, session)._process_executor_events(executor, session=session)


def adopt_orphans(executor):
    """Return how many tasks the executor has handed back."""
    with create_session() as session:
        return _scheduler(executor, session).adopt_or_reset_orphaned_tasks(session=session)


def end_job(job_id):
    with create_session() as session:
        if job := session.get(Job, job_id):
            job.state = "failed"
            job.complete_execution(session=session)


def clean_jobs():
    """Do `airflow db clean --tables job`."""
    run_cleanup(clean_before_timestamp=pendulum.now(), table_names=["job"], confirm=False, skip_archive=True)
