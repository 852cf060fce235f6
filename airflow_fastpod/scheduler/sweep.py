"""Cleans up the finished pods that dead schedulers have left behind."""

from __future__ import annotations

import math
import time
from typing import Any

from airflow_fastpod.labels import WORKER_LABEL
from airflow_fastpod.lifecycle.records import Policy
from airflow_fastpod.lifecycle.store import Store
from airflow_fastpod.protocol import ListedPod, Phase, PodAction, SweepPod
from airflow_fastpod.scheduler.database import Database
from airflow_fastpod.scheduler.orphaned_callbacks import OrphanedCallbacks
from airflow_fastpod.scheduler.pod_search import WORKERS, PodSearch
from airflow_fastpod.scheduler.settings import Settings

_PODS_PER_HEARTBEAT = 1000


class Sweeper:
    def __init__(self, executor: Any, store: Store, database: Database, search: PodSearch, settings: Settings) -> None:
        self._store = store
        self._database = database
        self._search = search
        self._settings = settings
        self._callbacks = OrphanedCallbacks(executor, store, database, search, settings, self._add)
        self._due = -math.inf
        self._listed: list[ListedPod] = []

    def step(self) -> None:
        """Start a round if one is due, or judge the next pods of this one. A database error ends the round."""
        if self._listed:
            listed, self._listed = self._listed, []
            self._sweep(listed[:_PODS_PER_HEARTBEAT])
            self._listed = listed[_PODS_PER_HEARTBEAT:]
        elif time.monotonic() >= self._due:
            self._due = math.inf
            selector = f"{WORKERS},{WORKER_LABEL}!={self._store.policy.owner}"
            self._search.list_pods(selector, self._end_round, only_ended=True)
            self._callbacks.check()

    def _end_round(self, pods: list[ListedPod]) -> None:
        self._due = time.monotonic() + self._settings.sweep_period
        self._add(pods)

    def _add(self, pods: list[ListedPod]) -> None:
        self._listed += (pod for pod in pods if pod.workload_id and pod.state.deletion_grace is None)

    def _sweep(self, pods: list[ListedPod]) -> None:
        dead = self._database.dead_schedulers({pod.owner for pod in pods}, self._settings.job_silence)
        orphans = [pod for pod in pods if pod.owner in dead]
        # Another Airflow may use this namespace and the same job ids, so the id must be one that we know.
        finished = self._database.finished_workloads([pod.workload_id for pod in orphans])
        policy = self._store.policy
        self._store.commands += (SweepPod(pod, _action(pod, policy)) for pod in orphans if pod.workload_id in finished)


def _action(pod: ListedPod, policy: Policy) -> PodAction:
    if not policy.keeps_pod(failed=pod.state.phase is Phase.FAILED):
        return PodAction.DELETE
    return PodAction.MARK_DONE if pod.state.stopped else PodAction.STOP
