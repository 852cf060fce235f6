"""What the ledger is told, what it keeps, and what it hands out."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from airflow_fastpod.lifecycle.states import State
from airflow_fastpod.messages import Create, Order, PodRef, PodState, TaskName, Timings

# The row states in which a task has, or waits for, a pod.
ACTIVE_ROW_STATES = ("queued", "running", "restarting")


@dataclass(frozen=True)
class Policy:
    job: int | None  # None under `dag.test()`, which has no scheduler job
    delete_pods: bool = True
    delete_failed_pods: bool = False
    sidecar_grace: float = 10
    relaunches: int = 1  # -1 for no limit
    no_relaunch_reasons: frozenset[str] = frozenset({"Error"})
    fatal_waiting_reasons: frozenset[str] = frozenset()
    timings: Timings = field(default_factory=Timings)

    def keeps_pod(self, *, failed: bool) -> bool:
        return not self.delete_pods or (failed and not self.delete_failed_pods)


class Row(NamedTuple):
    state: str | None
    try_number: int
    job: int | None
    queued_at: Any


class Verdict(Enum):
    """What a task's row says of a launch."""

    WAITING = auto()
    STARTED = auto()
    FINISHED = auto()
    ELSEWHERE = auto()  # another scheduler's now
    STALE = auto()  # cleared, retried or queued anew


@dataclass(slots=True, eq=False)
class Task:
    """One hand-over from Airflow. It holds one slot, through however many launches it takes."""

    key: Hashable
    row_id: str
    name: TaskName
    payload: Any = None  # what a pod is built from; an adopted task has none
    priority: int = 0
    expires: float = math.inf
    queued_at: Any = None
    relaunches: int = 0
    told_of_wait: bool = False

    def judge(self, row: Row | None, job: int | None) -> Verdict:
        if row is None or row.try_number != self.name.try_number:
            return Verdict.STALE
        if job is None and row.state in (None, "scheduled"):
            return Verdict.WAITING  # `dag.test()` does not always mark its tasks queued
        foreign = job is not None and row.job != job
        if row.state not in ACTIVE_ROW_STATES:
            return Verdict.STALE if foreign else Verdict.FINISHED
        if foreign:
            return Verdict.ELSEWHERE
        # A deferred task comes back with the same id, try and job. Only this tells its turns apart.
        if self.queued_at is not None and row.queued_at != self.queued_at:
            return Verdict.STALE
        return Verdict.WAITING if row.state == "queued" else Verdict.STARTED


class Ending(NamedTuple):
    failure: str | None = None
    may_relaunch: bool = False


@dataclass(slots=True, eq=False)
class Launch:
    """One pod, from the wish for it to its clean-up."""

    id: str
    state: State
    task: Task | None  # None for a pod of ours that turned up after its record was closed
    holds_slot: bool = True
    create: Create | None = None
    pod: PodRef | None = None
    seen: PodState = field(default_factory=PodState)
    ending: Ending = field(default_factory=Ending)
    errand: Order | None = None  # the unanswered order that a new launcher must be given again
    unwanted: bool = False  # its pod is to be deleted unless it has started
    doomed: bool = False  # its pod is to be deleted whatever the policy
    maybe_foreign: bool = False
    pull_failing_since: float | None = None
    deleting_since: float | None = None
    stale_since: float | None = None

    @property
    def pod_name(self) -> str:
        return f"Pod {self.pod.namespace}/{self.pod.name}" if self.pod else "The pod"


class Outcome(NamedTuple):
    """A slot is free. With no state, there is nothing to tell Airflow."""

    task: Task
    state: str | None
    cause: str | None = None


class Note(NamedTuple):
    """An entry for the task's audit log."""

    task: Task
    event: str
    text: str
