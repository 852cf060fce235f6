"""Queued tasks, made as the scheduler makes them, for driving an executor without one. Imports Airflow."""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import jwt
from airflow import settings
from airflow.executors import workloads
from airflow.jobs.job import Job
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance

from airflow_fastpod import compat

_SIGNING_KEY = secrets.token_hex(32)
_tables: Any = {"job": Job, "run": DagRun, "task": TaskInstance}


def _insert(table: str, rows: Any) -> Any:
    engine: Any = settings.engine
    with engine.begin() as connection:
        return connection.execute(_tables[table].__table__.insert(), rows)


def new_job(state: str = "running") -> int:
    row = {"job_type": "SchedulerJob", "state": state, "latest_heartbeat": datetime.now(timezone.utc)}
    return int(_insert("job", row).inserted_primary_key[0])


def make_workload(
    dag_id: str,
    task_id: str,
    run_id: str,
    *,
    executor_config: Any = None,
    token_seconds: float = 3600,
    **fields: Any,
) -> Any:
    row_id, now = uuid.uuid4(), datetime.now(timezone.utc).timestamp()
    claims = {"sub": str(row_id), "aud": "urn:airflow.apache.org:task", "iat": now, "exp": now + token_seconds}
    ti = {
        "id": row_id,
        "dag_version_id": row_id,
        "dag_id": dag_id,
        "task_id": task_id,
        "run_id": run_id,
        "try_number": 1,
        "map_index": -1,
        "pool_slots": 1,
        "queue": "default",
        "priority_weight": 1,
        "executor_config": executor_config,
        **fields,
    }
    return workloads.ExecuteTask.model_validate(
        {
            "ti": ti,
            "token": jwt.encode(claims, _SIGNING_KEY),
            "dag_rel_path": Path(f"{dag_id}.py"),
            "bundle_info": {"name": "dags-folder"},
            "log_path": f"dag_id={dag_id}/run_id={run_id}/task_id={task_id}/attempt=1.log",
        }
    )


def queue_rows(batch: Sequence[Any], job: int) -> None:
    """Write the rows of these workloads, which must belong to new runs, as queued by `job`."""
    now = datetime.now(timezone.utc)
    runs = {(workload.ti.dag_id, workload.ti.run_id) for workload in batch}
    common = {"state": "running", "run_type": "manual", "run_after": now, "log_template_id": 1}
    _insert("run", [{"dag_id": dag_id, "run_id": run_id, **common} for dag_id, run_id in runs])
    as_column_type = uuid.UUID if compat.ids_are_uuids(TaskInstance.__table__) else str
    copied = ("dag_id", "task_id", "run_id", "map_index", "try_number", "pool_slots", "queue", "priority_weight")
    rows = [
        {
            **{name: getattr(workload.ti, name) for name in copied},
            "id": as_column_type(str(workload.ti.id)),
            "state": "queued",
            "queued_by_job_id": job,
            "queued_dttm": now,
            "pool": "default_pool",
            "hostname": "",
            "unixname": "",
            "executor_config": {},
        }
        for workload in batch
    ]
    _insert("task", rows)
