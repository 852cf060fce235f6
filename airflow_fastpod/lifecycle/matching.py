"""Which pod, if any, an orphaned task is adopted with."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_fastpod.messages import Phase, Worker


def pod_to_adopt(candidates: Iterable[Worker], *, task_started: bool) -> Worker | None:
    """The newest live pod. Deferral and relaunches leave older, finished ones under the same name.

    A finished pod counts only for a task that started: that task must not be run again, and the pod says why
    it ended. A task that is still queued is safe to hand back.
    """
    usable = [worker for worker in candidates if task_started or not worker.state.ended]
    return max(usable, key=_preference, default=None)


def _preference(worker: Worker) -> tuple[bool, bool, str, bool]:
    state = worker.state
    return not state.ended, state.deletion_grace is None, worker.created, state.phase is Phase.RUNNING
