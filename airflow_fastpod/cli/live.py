"""Reads the database and the cluster with the scheduler's settings, for `status`, `why` and `doctor`."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from airflow.providers.cncf.kubernetes.pod_generator import make_safe_label_value

from airflow_fastpod.cli.local_airflow import LocalAirflow, runs_on_kubernetes
from airflow_fastpod.diagnosis import cluster, database
from airflow_fastpod.diagnosis.history import describe_task
from airflow_fastpod.diagnosis.reasons import Diagnoser
from airflow_fastpod.diagnosis.snapshot import Snapshot, Task
from airflow_fastpod.diagnosis.summary import Summary, summarize
from airflow_fastpod.errors import FastPodError

_CALL_SECONDS = 10  # these commands must answer soon when the API server is down


def read_summary(local: LocalAirflow) -> Summary:
    """Summarize the tasks that run on Kubernetes. Raises DatabaseError."""
    with database.connect() as connection:
        snapshot = _read_snapshot(connection, local)
    tasks = [task for task in snapshot.tasks if runs_on_kubernetes(task.executor)]
    return summarize(Diagnoser(_with_pods(snapshot, local)), tasks)


def read_task_report(
    local: LocalAirflow, dag_id: str, task_id: str, run_id: str | None, map_index: int | None
) -> dict[str, Any]:
    """Describe one task instance. Raises FastPodError."""
    with database.connect() as connection:
        task = database.find_task(connection, dag_id, task_id, run_id, map_index)
        snapshot = _read_snapshot(connection, local)
        is_ours = runs_on_kubernetes(task.executor)
        if is_ours and task.state in ("queued", "running"):
            snapshot = _with_pods(snapshot, local, _pod_selectors(task))
        elif task.state == "scheduled" and snapshot.recorded_waits:
            snapshot = _with_pods(snapshot, local)  # to see which tasks a quota still holds, since those use no slot
        return describe_task(connection, Diagnoser(snapshot), task, is_ours=is_ours)


def _read_snapshot(connection: Any, local: LocalAirflow) -> Snapshot:
    # Reading many tasks sets off full collections, each of which would walk all that Airflow has imported.
    gc.freeze()
    held = local.settings.options.max_tasks_held_by_quota
    return replace(database.read_snapshot(connection), max_tasks_held_by_quota=held)


def _with_pods(snapshot: Snapshot, local: LocalAirflow, selectors: Sequence[str] = ("",)) -> Snapshot:
    try:
        kube, namespaces = local.connect(_CALL_SECONDS), local.settings.launcher.namespaces
        pods, errors = kube.run("list pods", lambda client: cluster.read_pods(client, namespaces, selectors))
    except FastPodError as error:
        pods, errors = {}, [f"Cannot list pods, so reasons come from the audit log. {error}"]
    return replace(snapshot, pods=pods, cluster_errors=errors)


def _pod_selectors(task: Task) -> list[str]:
    """Return label selectors that between them match the task's pods, and few others."""
    # As in the pod's labels, where a value may not start with "-".
    dag_id, task_id = (make_safe_label_value(name).removeprefix("-") for name in (task.dag_id, task.task_id))
    # A looped task has an index in the database, but none among its pod's labels.
    indexes = ["!map_index", f"map_index={task.map_index}"] if task.map_index >= 0 else ["!map_index"]
    return [f"dag_id={dag_id},task_id={task_id},{index}" for index in indexes]
