"""Cleans up the finished pods that dead schedulers left behind."""

from __future__ import annotations

import math

from airflow_fastpod.bridge.database import Database
from airflow_fastpod.lifecycle.records import Policy
from airflow_fastpod.messages import Action, Order, Phase, Survey, Sweep, Worker

SURVEY_ID = 0  # adoption counts from 1
_PODS_PER_HEARTBEAT = 1000


class Sweeper:
    def __init__(self, database: Database, policy: Policy, period: float, job_silence: float) -> None:
        self._database = database
        self._policy = policy
        self._period = period
        self._job_silence = job_silence
        self._due = -math.inf
        self._leftovers: list[Worker] = []

    def launcher_restarted(self) -> None:
        self._due = -math.inf

    def found(self, workers: list[Worker], now: float) -> None:
        self._leftovers = [w for w in workers if _is_job_id(w.owner) and w.state.deletion_grace is None]
        self._due = now + self._period

    def step(self, now: float) -> list[Order]:
        """If the database raises, the rest of this round is skipped."""
        if not self._leftovers:
            if now < self._due:
                return []
            self._due = math.inf
            return [Survey(SURVEY_ID, leftovers=True)]
        leftovers, self._leftovers = self._leftovers, []
        batch = leftovers[:_PODS_PER_HEARTBEAT]
        dead = self._database.dead_schedulers({int(worker.owner) for worker in batch}, self._job_silence)
        orphans = [worker for worker in batch if int(worker.owner) in dead]
        adoptable = self._database.still_adoptable([worker.task for worker in orphans]) if orphans else set()
        self._leftovers = leftovers[_PODS_PER_HEARTBEAT:]
        return [Sweep(worker, self._action(worker)) for worker in orphans if worker.task not in adoptable]

    def _action(self, worker: Worker) -> Action:
        if not self._policy.keeps_pod(failed=worker.state.phase is Phase.FAILED):
            return Action.DELETE
        return Action.MARK if worker.state.stopped else Action.STOP


def _is_job_id(label: str) -> bool:
    return label.isdecimal() and int(label) < 2**31
