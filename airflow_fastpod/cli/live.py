"""Reads the database and the cluster with this Airflow's settings, for `status`, `why`, `doctor` and the page."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from airflow.providers.cncf.kubernetes.pod_generator import make_safe_label_value

from airflow_fastpod.audit.events import USAGE_MISSING
from airflow_fastpod.audit.reader import count_entries
from airflow_fastpod.cli.local_airflow import LocalAirflow
from airflow_fastpod.diagnosis import cluster, database, warm_pods
from airflow_fastpod.diagnosis.connection import connect
from airflow_fastpod.diagnosis.history import describe_task
from airflow_fastpod.diagnosis.reasons import Diagnoser
from airflow_fastpod.diagnosis.snapshot import OPERATOR, Snapshot, TaskPod, TaskRow, Viewer
from airflow_fastpod.diagnosis.summary import Summary, summarize
from airflow_fastpod.errors import FastPodError
from airflow_fastpod.kube.pod import Pod
from airflow_fastpod.scheduler.database import Database
from airflow_fastpod.scheduler.routing import Routing

_CALL_SECONDS = 10  # these commands must answer soon when the API server is down


class TaskPods(NamedTuple):
    pods: dict[str, TaskPod]  # by task-instance id
    errors: list[str]

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, pods=self.pods, cluster_errors=snapshot.cluster_errors + self.errors)


class LiveAirflow:
    """Each method may raise FastPodError."""

    def __init__(self) -> None:
        self._routing = Routing()
        self.executors = [LocalAirflow(team=team) for team in self._routing.kubernetes_teams]
        self.has_warm_pods = any(local.settings.options.warm_pods for local in self.executors)
        # Reading many tasks sets off full collections, each of which would walk all that Airflow has imported.
        gc.freeze()

    def read_snapshot(self) -> Snapshot:
        held = sum(local.settings.options.max_tasks_held_by_quota for local in self.executors)
        lacking = "[core] executor names no Kubernetes executor here. Use the scheduler's settings."
        with connect() as connection:
            snapshot = database.read_snapshot(connection)
        return replace(snapshot, max_tasks_held_by_quota=held, cluster_errors=[] if self.executors else [lacking])

    def read_pods(self, executors: list[LocalAirflow] | None = None, selectors: Sequence[str] = ("",)) -> TaskPods:
        found = TaskPods({}, [])
        for local in self.executors if executors is None else executors:
            read = partial(cluster.read_pods, namespaces=local.settings.launcher.namespaces, selectors=selectors)
            try:
                pods, errors = local.connect(_CALL_SECONDS).run("list pods", read)
            except FastPodError as error:
                pods, errors = {}, [f"Cannot list pods, so reasons come from the audit log. {error}"]
            found.pods.update(pods)
            found.errors.extend(errors)
        return found

    def read_pool(self) -> list[Pod]:
        pods: dict[str, Pod] = {}  # teams may share a namespace
        for local in self.executors:
            namespaces = local.settings.launcher.namespaces
            read = partial(warm_pods.read_pool, namespaces=namespaces, installation=self._installation)
            with contextlib.suppress(FastPodError):  # the summary has the warning that pods cannot be listed
                pods |= {pod.metadata.uid: pod for pod in local.connect(_CALL_SECONDS).run("list pods", read)}
        return list(pods.values())

    def summarize(self, snapshot: Snapshot, viewer: Viewer = OPERATOR) -> Summary:
        """Summarize the tasks that run on Kubernetes."""
        is_ours, diagnoser = cache(self._routing.kubernetes_entry), Diagnoser(snapshot, viewer)
        tasks = (t for t in diagnoser.visible.snapshot.tasks if is_ours(snapshot.teams.get(t.dag_id), t.executor))
        return summarize(diagnoser, tasks)._replace(unmeasured_tries=_count_unmeasured_tries(viewer))

    def describe_warm_pods(self, pods: list[Pod], viewer: Viewer = OPERATOR) -> dict[str, Any] | None:
        """Describe the warm pools, unless nothing shows that there is one. Our settings may not be the scheduler's."""
        with connect() as connection:
            starts = warm_pods.read_starts(connection, viewer)
        report = warm_pods.describe_pool(pods, viewer)
        is_on = pods or any(starts.values()) or self.has_warm_pods
        return {**report, "starts_in_last_hour": starts if viewer.reads_audit_log else None} if is_on else None

    def describe_task(
        self, task: TaskRow, snapshot: Snapshot, viewer: Viewer, read_pods: Callable[..., TaskPods]
    ) -> dict[str, Any]:
        """`read_pods` takes the arguments of the method of that name."""
        entry = self._routing.kubernetes_entry(snapshot.teams.get(task.dag_id), task.executor)
        if entry and task.state in ("queued", "running"):
            own = [local for local in self.executors if local.team == entry.team]
            snapshot = read_pods(own, _pod_selectors(task)).added_to(snapshot)
        elif task.state == "scheduled" and snapshot.recorded_waits:
            snapshot = read_pods().added_to(snapshot)  # to see which tasks a quota still holds, as those use no slot
        with connect() as connection:
            return describe_task(connection, Diagnoser(snapshot, viewer), task, is_ours=entry is not None)

    @cached_property
    def _installation(self) -> str:
        with contextlib.closing(Database()) as queries:
            return queries.installation()


def read_summary(live: LiveAirflow | None = None) -> Summary:
    live = live or LiveAirflow()
    snapshot = live.read_snapshot()
    summary = live.summarize(live.read_pods().added_to(snapshot))
    return summary._replace(warnings=[*summary.warnings, *filter(None, (each.queues_fault for each in live.executors))])


def read_warm_pods(live: LiveAirflow | None = None) -> dict[str, Any] | None:
    live = live or LiveAirflow()
    return live.describe_warm_pods(live.read_pool()) if live.has_warm_pods else None


def read_task_report(dag_id: str, task_id: str, run_id: str | None, map_index: int | None) -> dict[str, Any]:
    live = LiveAirflow()
    with connect() as connection:
        task = database.find_task(connection, dag_id, task_id, run_id, map_index)
    return live.describe_task(task, live.read_snapshot(), OPERATOR, live.read_pods)


def _count_unmeasured_tries(viewer: Viewer) -> int:
    if not viewer.reads_audit_log:
        return 0
    since = datetime.now(timezone.utc) - timedelta(hours=1)
    with connect() as connection:
        return sum(count_entries(connection, USAGE_MISSING, "text", since, viewer.may_read).values())


def _pod_selectors(task: TaskRow) -> list[str]:
    """Return label selectors that between them match the task's pods, and few others."""
    # As in the pod's labels, where a value may not start with "-".
    dag_id, task_id = (make_safe_label_value(name).removeprefix("-") for name in (task.dag_id, task.task_id))
    # A looped task has an index in the database, but none among its pod's labels.
    indexes = ["!map_index", f"map_index={task.map_index}"] if task.map_index >= 0 else ["!map_index"]
    return [f"dag_id={dag_id},task_id={task_id},{index}" for index in indexes]
