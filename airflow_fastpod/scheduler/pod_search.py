"""Has the launcher list the pods of all schedulers, and matches them to tasks by task-instance id."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from airflow_fastpod import labels
from airflow_fastpod.lifecycle.actions import Request
from airflow_fastpod.lifecycle.records import Launch
from airflow_fastpod.lifecycle.store import Store
from airflow_fastpod.pods.identity import identity_of
from airflow_fastpod.protocol import ListedPod, ListPods, PodsListed

WORKERS = f"{labels.EXECUTOR_LABEL}=True,{labels.WORKER_LABEL},{labels.NOT_DONE_SELECTOR}"
_MOST_TASKS_IN_SELECTOR = 20


class PodSearch:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ids = itertools.count(1)
        self._unanswered: dict[int, tuple[ListPods, Callable[[list[ListedPod]], None]]] = {}
        self._searching: set[Launch] = set()

    def list_pods(self, selector: str, then: Callable[[list[ListedPod]], None], **options: Any) -> None:
        command = ListPods(next(self._ids), selector, **options)
        self._unanswered[command.id] = command, then
        self._store.commands.append(command)

    def list_requested_pods(self) -> None:
        """Ask for one list that serves every launch which needs to know its task's pods."""
        launches = [launch for launch in self._store.requesting(Request.LIST_PODS) if launch not in self._searching]
        if not launches:
            return
        self._searching.update(launches)
        selector = f"{WORKERS},!{labels.REVOKED_LABEL}"
        names = {launch.task.name.task_id: launch.task.name for launch in launches}
        # Adoption lists every pod, because a hook may have changed the label, and a pod that is missed runs twice.
        if len(names) <= _MOST_TASKS_IN_SELECTOR and all(launch.pod or launch.task.workload for launch in launches):
            task_labels = (identity_of(name, [], "0").labels["task_id"] for name in names.values())
            selector += f",task_id in ({','.join(task_labels)})"
        pods = [launch.pod for launch in launches if launch.pod]
        namespaces = tuple({pod.ref.namespace for pod in pods}) if len(pods) == len(launches) else ()
        self.list_pods(selector, lambda found: self._match(launches, found), namespaces=namespaces)

    def record(self, report: PodsListed) -> None:
        if entry := self._unanswered.pop(report.id, None):
            entry[1](report.pods)

    def send_again(self) -> None:
        self._store.commands += (command for command, _ in self._unanswered.values())

    def _match(self, launches: list[Launch], pods: list[ListedPod]) -> None:
        # A pod shows no id only if an override has replaced the worker's arguments.
        by_task: dict[object, list[ListedPod]] = defaultdict(list)
        for pod in pods:
            by_task[pod.workload_id or pod.task].append(pod)
        for launch in launches:
            self._searching.discard(launch)
            self._store.record_listed_pods(launch, by_task[launch.task.id] + by_task[launch.task.name])
