"""Decides when, and whether, a try is given back after the cluster has taken its pod away.

A worker can outlive the signal and finish its task, so nothing is given back until the try has failed. If it falls to
us to fail it, that waits, since Airflow then decides for good whether the task is retried.
"""

from __future__ import annotations

from typing import NamedTuple

from airflow_fastpod.audit import events
from airflow_fastpod.lifecycle import hostnames
from airflow_fastpod.lifecycle.actions import Action, AuditDisruption, FreeSlot, Replace, Request, WaitUntil
from airflow_fastpod.lifecycle.records import Launch, PodRecord, Policy, Status
from airflow_fastpod.lifecycle.steps import read_after
from airflow_fastpod.protocol import PodState, TaskName

_POLL_SECONDS = 0.01  # in effect at every heartbeat, since the next try learns only at its start whether it may retry
_FAILED_STATES = ("up_for_retry", "failed")
_WITHOUT_A_RESULT = (None, "scheduled", "queued", "running", "deferred", "up_for_reschedule", "up_for_retry")


class DisruptedTry(NamedTuple):
    name: TaskName
    task_instance_id: str
    pod: PodState


class Retries(NamedTuple):
    """What the database says now about the task instance of a disrupted try."""

    state: str | None
    has_later_try: bool
    retries: int | None  # the task's own, if its DAG can be read
    given_back: int  # since it was last cleared


def follow_disruption(launch: Launch, pod: PodRecord, planned: Action, policy: Policy, now: float) -> Action:
    """Return what has to come before the planned action, or else that action."""
    if not launch.give_back_attempts_left or launch.task.is_callback or not launch.task.name.dag_id:
        return planned
    if launch.read_at < (pod.taken_away_since or 0):
        return Request.READ_TASK_INSTANCE
    status, state = launch.status(policy.job), launch.task_instance and launch.task_instance.state
    has_failed = status is Status.GONE or (status is Status.FINISHED and state in _FAILED_STATES)
    if not (_has_run_in(launch, pod) and (has_failed or (state == "running" and status is Status.STARTED))):
        return planned
    if not launch.disruption_audited:
        return AuditDisruption(f"The cluster takes pod {pod.ref} away: {pod.state.taken_away}")
    if not policy.disruption_retries:
        return planned
    if has_failed or (isinstance(planned, FreeSlot) and planned.state == "failed"):
        return Request.GIVE_TRY_BACK
    if isinstance(planned, WaitUntil) and planned.time > (next_read := launch.read_at + _POLL_SECONDS):
        return read_after(launch, next_read, now) or planned
    return planned


def _has_run_in(launch: Launch, pod: PodRecord) -> bool:
    """Once a pod has been replaced, the worker is taken for its successor's unless the host name says otherwise."""
    if isinstance(launch.outcome, Replace):
        return hostnames.is_of_pod(launch.started_on or "", pod.ref)
    return not launch.is_taken_back and launch.may_have_run_in(pod.ref)  # or else the worker is the next try's


def verdict(task: Retries, most: int) -> tuple[str, str] | None:
    """Return the audit entry's event and text. None if the try has not failed after all, or has been cleared."""
    if task.state == "failed":
        cause = "Airflow has the task as failed already, as when its worker reports a last try as failed itself"
    elif task.state not in (_WITHOUT_A_RESULT if task.has_later_try else ("running", "up_for_retry")):
        return None
    elif task.retries is None:
        cause = "its DAG cannot be read, so it is unknown whether the task may run again"
    elif not task.retries:
        cause = "the task has retries=0, so it has not said that it is safe to run again"
    elif task.given_back >= most:
        cause = f"[fastpod] disruption_retries is {most}, and the task has had that many"
    else:
        count = f"{task.given_back + 1} of {most}"
        return events.TRY_GIVEN_BACK, f"The cluster has ended this try, so it spends no retry ({count})."
    return events.TRY_NOT_GIVEN_BACK, f"The cluster has taken the pod away, but the try counts: {cause}."
