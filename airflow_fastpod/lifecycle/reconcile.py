"""Decides what to do next about a launch, from its recorded facts and the time alone.

The answer is the same whichever event led to the question, so a repeated event, a resync and a new launcher need no
logic of their own. The store carries an action out, records that it has, and asks again until the answer is to wait.

Two rules hold throughout. A task gets exactly one outcome, unless Airflow takes it back first. And a launch that has
given up its slot is still followed, in silence, until its pod is cleaned up.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from airflow_fastpod.backoff import backoff
from airflow_fastpod.lifecycle.actions import (
    Action,
    ActOnPod,
    AuditWait,
    CancelCreate,
    Close,
    Release,
    Replace,
    ReportRunning,
    Request,
    WaitUntil,
)
from airflow_fastpod.lifecycle.records import ACTIVE_STATES, Intent, Launch, PodRecord, Policy, Status
from airflow_fastpod.protocol import ListedPod, Phase, PodAction
from airflow_fastpod.warm.keys import NAME_PREFIX

_WAIT = WaitUntil(math.inf)
# The task's own code has reached these states, so nothing that happens to its pod afterwards is a failure.
_CLEAN_STATES = ("success", "skipped", "deferred", "up_for_reschedule")
_WARM_POLL_SECONDS = 0.01  # in effect, at every heartbeat
_CANNOT_HEAL = ("InvalidImageName",)
# A role is often missing for a moment while a chart is upgraded. These come to about five minutes of tries.
_FIRST_RETRY, _LONGEST_RETRY, _MOST_REFUSALS = 1.0, 10.0, 30


class _End(NamedTuple):
    """Since when no pod of the launch can run its task, and why."""

    since: float
    cause: str | None = None  # None if the container ended well
    reason: str = ""
    may_relaunch: bool = False
    given_up: bool = False  # the pod is still there, and must not start later


def reconcile(launch: Launch, policy: Policy, now: float) -> Action:
    """Return the next action for a launch."""
    pod = launch.pod
    if not launch.holds_slot:
        return _clean_up(launch, policy, now)
    if pod and _is_taken(pod, policy):
        return Release()
    if pod is None and launch.task.workload is None:
        return _adopt(launch, policy, now)
    if (end := _end(launch, policy)) and end.since <= now:
        return _decide_outcome(launch, end, policy, now)
    if now < launch.begins_at:
        return WaitUntil(launch.begins_at)
    action = _follow(launch, policy, now)
    return WaitUntil(min(action.time, end.since)) if end and isinstance(action, WaitUntil) else action


def pod_to_adopt(launch: Launch) -> ListedPod | None:
    """Return the newest live pod of those listed. Deferrals and relaunches leave older, finished ones.

    A finished pod counts only for a task that has started: that task must not run again, and the pod says why it
    ended. A task that is still queued is safe to hand back.
    """
    may_have_run = launch.task.is_callback or (launch.task_instance and launch.task_instance.state != "queued")
    return max(
        (each for each in launch.listed_pods or () if may_have_run or not each.state.ended),
        key=lambda each: (not each.state.ended, each.state.deletion_grace is None, each.created, each.state.phase),
        default=None,
    )


# While the task may still run


def _follow(launch: Launch, policy: Policy, now: float) -> Action:
    pod, task, status = launch.pod, launch.task, launch.status(policy.job)
    if status is Status.UNREAD:
        return Request.READ_TASK_INSTANCE
    if pod and pod.is_being_adopted and status is not Status.OTHER_SCHEDULER:
        adoption = _act(launch, pod, PodAction.ADOPT, policy, now)
        if adoption is not _WAIT:
            return adoption
    if status not in (Status.QUEUED, Status.STARTED):
        return _release_inactive(launch, status, policy, now)
    if action := _time_out(launch, policy, now):
        return action
    if task.is_callback and pod and pod.has_run and policy.reports_running_callbacks and not task.reported_running:
        return ReportRunning()
    if pod is None and not launch.cancelled:
        # A task that has started has had its pod, though we have not heard so, and must not get another.
        if status is Status.STARTED or now >= task.token_deadline:
            return CancelCreate(token_expired=status is Status.QUEUED)
        if launch.create is None:
            may_need_memory = policy.raises_memory and task.name.try_number > 1 and task.history is None
            return Request.READ_AUDIT_LOG if may_need_memory else Request.CREATE_POD
    report_at = _wait_report_time(launch, policy) if status is Status.QUEUED else math.inf
    if launch.wait and report_at <= now:
        return AuditWait(launch.wait) if task.history else Request.READ_AUDIT_LOG
    if pod and pod.state.is_warm and (action := _follow_warm_pod(launch, pod, policy, now)):
        return action
    times = (report_at, task.queued_deadline, math.inf if pod else task.token_deadline, math.inf)
    return WaitUntil(min(time for time in times if time > now))


def _follow_warm_pod(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action | None:
    """A warm pod runs before its task does, and may run on after it, so only the task instance shows either."""
    due = pod.changed_at + policy.timeouts.warm_start
    may_start_cold = launch.status(policy.job) is Status.QUEUED and launch.task.workload is not None
    if may_start_cold and launch.read_at >= due:
        cause = f"Warm pod {pod.ref} has not started the task within {policy.timeouts.warm_start:g} s"
        return Replace(cause, delete_pod=True, starts_cold=True)
    if policy.reuses_pods:
        return _read_after(launch, launch.read_at + _WARM_POLL_SECONDS, now)
    return _read_after(launch, due, now) if may_start_cold else None


def _adopt(launch: Launch, policy: Policy, now: float) -> Action:
    """Find the pod of a task whose scheduler has died."""
    if launch.listed_pods is None:
        return _time_out(launch, policy, now) or Request.LIST_PODS
    if found := pod_to_adopt(launch):
        return Replace(None, found)
    end = _End(launch.begins_at, "The task's scheduler died, and left no pod for it", "PodLost", may_relaunch=True)
    return _decide_outcome(launch, end, policy, now)


def _release_inactive(launch: Launch, status: Status, policy: Policy, now: float) -> Action:
    """Free the slot of a task that is no longer ours to run, though no pod has been seen to end."""
    pod, state = launch.pod, launch.task_instance.state if launch.task_instance else None
    if pod and pod.state.is_warm and policy.reuses_pods:
        # After a failure the agent may be about to end, and the pod would then say why.
        delay = 0 if state in _CLEAN_STATES else policy.timeouts.exit_grace
        release = Release(state if status is Status.FINISHED else None)
    elif pod and pod.state.phase is Phase.RUNNING:
        delay = policy.timeouts.stale_running
        release = Release(repair=f"Pod {pod.ref} held a slot for a task that is not ours to run")
    elif status is Status.FINISHED and state != "failed" and (pod or launch.create or launch.cancelled):
        # A short task can finish before its pod is seen to start, so the watch gets a moment to catch up.
        delay, release = policy.timeouts.task_recheck, Release(state)
    else:
        return Release()
    due = (launch.inactive_since or 0) + delay
    return _read_after(launch, due, now) or release


def _time_out(launch: Launch, policy: Policy, now: float) -> Action | None:
    """Fail a try just before the queued timeout at which Airflow would fail it and skip its retries."""
    task, pod = launch.task, launch.pod
    if now < task.queued_deadline or launch.status(policy.job) is not Status.QUEUED:
        return None
    if task.is_callback and pod and pod.has_run:
        return None
    if launch.read_at < task.queued_deadline:
        return Request.READ_TASK_INSTANCE
    if not task.is_callback:  # which Airflow never queues again
        if task.history is None:
            return Request.READ_AUDIT_LOG
        if task.history.requeues < policy.requeues:
            return None
    last_words = launch.wait.audit_text() if launch.wait else f"Its pod {'runs' if pod else 'was not created'}."
    earlier = f" Before that: {task.relaunch_cause}" if task.relaunch_cause else ""
    return Release("failed", f"The task did not start in time. {last_words}{earlier}", "QueuedTimeout", delete_pod=True)


def _wait_report_time(launch: Launch, policy: Policy) -> float:
    history, delay = launch.task.history, policy.timeouts.wait_report
    if launch.wait is None or (history and history.last_wait is launch.wait.reason):
        return math.inf
    # A pod that starts at last passes through several reasons in a moment, and those are no news.
    return (
        launch.wait_since if launch.wait_is_lasting else max(launch.begins_at + delay, launch.wait_since + delay / 10)
    )


# When no pod of the launch can run the task


def _end(launch: Launch, policy: Policy) -> _End | None:
    """Return how the launch has ended, or how it will end if its pod stays as it was last seen."""
    pod = launch.pod
    if launch.refusal:
        return _End(launch.refused_at, launch.refusal, "Refused")
    if pod is None:
        if launch.cancelled and launch.create is None and launch.status(policy.job) is Status.STARTED:
            return _End(launch.begins_at, "The task's pod was deleted before it could be seen", "Deleted")
        return None
    state = pod.state
    if not pod.is_live:
        return _end_of_pod(pod, policy)
    detail = f": {state.detail}" if state.detail else ""
    if pod.deleting_since is not None:
        deadline = pod.deleting_since + (state.deletion_grace or 0) + policy.timeouts.termination_slack
        cause = f"Pod {pod.ref} was deleted, and stayed Terminating past its grace period; its node may be lost{detail}"
        return _End(deadline, cause, "StuckTerminating", may_relaunch=True, given_up=True)
    if state.wait and launch.status(policy.job) is Status.STARTED:
        # Either our view of the pod is old, or an earlier pod of the task has got there first.
        starter = launch.hostname
        stem = starter.rpartition("-")[0]
        if not launch.was_started_by(pod.ref) and stem and stem in (pod.ref.name.rpartition("-")[0], NAME_PREFIX[:-1]):
            return _End(
                pod.changed_at, f"The task was started by pod {starter}, which has ended", "Deleted", given_up=True
            )
    elif state.wait and state.reason in policy.fatal_waiting_reasons:
        deadline = pod.changed_at + (0 if state.reason in _CANNOT_HEAL else policy.timeouts.waiting_grace)
        cause = f"Pod {pod.ref} cannot start: {state.wait.detail}"
        return _End(deadline, cause, state.reason, may_relaunch=True, given_up=True)
    return None


def _end_of_pod(pod: PodRecord, policy: Policy) -> _End:
    state = pod.state
    if pod.deleting_since is not None:
        cause = f"Pod {pod.ref} was deleted before its task ended{f': {state.detail}' if state.detail else ''}"
        return _End(pod.changed_at, cause, state.reason if state.disrupted else "Deleted", may_relaunch=True)
    if state.phase is Phase.FAILED:
        may_relaunch = state.reason not in policy.no_relaunch_reasons
        return _End(pod.changed_at, f"Pod {pod.ref} failed: {state.detail}", state.reason, may_relaunch)
    return _End(pod.changed_at)


def _decide_outcome(launch: Launch, end: _End, policy: Policy, now: float) -> Action:
    if launch.read_at < end.since:
        return Request.READ_TASK_INSTANCE
    status, state = launch.status(policy.job), launch.task_instance.state if launch.task_instance else None
    if status in (Status.OTHER_SCHEDULER, Status.REQUEUED):
        return Release()
    if state in _CLEAN_STATES:
        return Release(state)
    if status in (Status.FINISHED, Status.GONE):
        return Release(state if status is Status.FINISHED else None, end.cause, end.reason, end.given_up)
    if launch.task.is_callback:
        return _callback_outcome(launch, end, policy)
    if status is Status.QUEUED and launch.pod and launch.pod.state.is_warm:
        cause = end.cause or f"Warm pod {launch.pod.ref} has ended"
        if launch.task.workload is None:
            return Release(None, cause, end.reason, delete_pod=True, requeue=True)
        return Replace(cause, delete_pod=True, starts_cold=True)
    if end.cause is None and launch.pod:
        if state == "restarting":
            return Release(state)  # as stock does
        if waiting := _read_after(launch, end.since + policy.timeouts.exit_grace, now):
            return waiting
        cause = (
            f"Pod {launch.pod.ref} ended with exit code 0, but its task instance is still {state}. "
            "The task's process may have been killed"
        )
        end = _End(end.since, launch.task.earlier_failure or cause, "TaskProcessLost")
    failure = Release("failed", end.cause, end.reason, end.given_up)
    if status is Status.STARTED:
        return _find_other_pod(launch, end, policy, now) or failure
    return _relaunch(launch, end, policy) or failure


def _callback_outcome(launch: Launch, end: _End, policy: Policy) -> Action:
    """A callback's worker records no result, so its exit code is all that there is to go by."""
    pod = launch.pod
    if pod and pod.state.phase is Phase.SUCCEEDED:
        return Release("success")
    # Nothing stops a callback from running twice, so it gets another pod only if we saw this one end unstarted.
    is_final = pod and (pod.state.ended or (pod.state.deletion_grace is not None and not pod.state.node))
    relaunch = _relaunch(launch, end, policy) if pod and is_final and not pod.has_run else None
    return relaunch or Release("failed", end.cause, end.reason, end.given_up)


def _find_other_pod(launch: Launch, end: _End, policy: Policy, now: float) -> Action | None:
    """Hand the task over to another pod if that one has started it, as a revoked pod can before its delete lands."""
    pod = launch.pod
    if (pod and launch.was_started_by(pod.ref)) or launch.task.earlier_failure:
        return None
    if launch.listed_pods is None:
        has_waited_enough = pod and not pod.is_live and now > end.since + policy.timeouts.adoption_deadline
        return None if has_waited_enough else Request.LIST_PODS
    others = (each for each in launch.listed_pods if not (pod and each.pod == pod.ref))
    candidates = [each for each in others if launch.was_started_by(each.pod) or not each.state.ended]
    found = max(candidates, key=lambda each: (launch.was_started_by(each.pod), each.state.phase), default=None)
    return Replace(end.cause, found, end.given_up) if found else None


def _relaunch(launch: Launch, end: _End, policy: Policy) -> Action | None:
    """Give a task that has not started another pod, if it may have one."""
    task = launch.task
    if not end.may_relaunch:
        return None
    if task.workload is None:  # it was adopted, and only Airflow can make its workload again
        return Release(None, end.cause, end.reason, end.given_up, requeue=True)
    # A drain or a preemption says nothing against the pod, so the limit does not apply to it, unless it is 0.
    if task.relaunches < policy.relaunches or (policy.relaunches and launch.pod and launch.pod.state.disrupted):
        return Replace(end.cause, delete_pod=end.given_up)
    return None


# After the slot has been freed


def _clean_up(launch: Launch, policy: Policy, now: float) -> Action:
    pod = launch.pod
    if launch.create:
        return _WAIT if launch.cancelled else CancelCreate()
    if pod is None or pod.gone or _is_taken(pod, policy) or PodAction.REUSE in pod.done:
        return Close()
    if launch.task.is_callback and (waiting := _await_callback_result(launch, policy, now)):
        return waiting
    state = pod.state
    if launch.outcome and launch.outcome.cause and state.ended and state.node and PodAction.SAVE_OUTPUT not in pod.done:
        return _act(launch, pod, PodAction.SAVE_OUTPUT, policy, now)
    if PodAction.DELETE in pod.done or state.deletion_grace is not None:
        action: Action = Close()
    elif state.ended:
        action = _clean_up_ended(launch, pod, policy, now)
    else:
        action = _clean_up_live(launch, pod, policy, now)
    # While a pod lingers beside its successor, the UI would show both in full, env values and all.
    lingers = bool(state.node) and not state.stopped if isinstance(action, Close) else isinstance(action, WaitUntil)
    is_unmarked = PodAction.MARK_REPLACED not in (*pod.done, *pod.refusals)
    if lingers and is_unmarked and pod.in_flight in (None, PodAction.MARK_REPLACED) and _may_get_successor(launch):
        runs_the_task = pod.is_live and launch.intent is not Intent.WITHDRAW and not isinstance(action, Close)
        if not runs_the_task or _was_overtaken(launch, pod):
            mark = _act(launch, pod, PodAction.MARK_REPLACED, policy, now)
            return action if mark is _WAIT and isinstance(action, WaitUntil) else mark
    return action


def _await_callback_result(launch: Launch, policy: Policy, now: float) -> Action | None:
    """Keep a callback's pod until Airflow has saved its result. Until then the pod is the only record of it."""
    reported = isinstance(launch.outcome, Release) and launch.outcome.state
    if reported and launch.task_instance and launch.task_instance.state in ACTIVE_STATES:
        return _read_after(launch, launch.read_at + policy.timeouts.task_recheck / 5, now)
    return None


def _clean_up_ended(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    state, outcome = pod.state, launch.outcome
    # A cold pod fails if the slow warm pod beside it has begun the task first. That is nothing to keep.
    was_refused = launch.task.starts_cold and not state.is_warm and launch.hostname.startswith(NAME_PREFIX)
    must_go = launch.intent is Intent.REVOKE or was_refused or bool(outcome and outcome.delete_pod)
    keep = not must_go and policy.keeps_pod(failed=state.phase is Phase.FAILED or bool(outcome and outcome.cause))
    if state.stopped:
        mark = PodAction.MARK_DONE_AND_REPLACED if _may_get_successor(launch) else PodAction.MARK_DONE
        if not keep:
            return _act(launch, pod, PodAction.DELETE, policy, now)
        is_marked = PodAction.MARK_DONE in pod.done or PodAction.MARK_DONE_AND_REPLACED in pod.done
        return Close() if is_marked else _act(launch, pod, mark, policy, now)
    # The watch does not show a pod that we could not adopt, so we would never see it stop.
    if pod.owner == policy.owner and not must_go:
        if not state.restarts and now < pod.changed_at + policy.sidecar_grace:
            return WaitUntil(pod.changed_at + policy.sidecar_grace)
        if keep and PodAction.STOP not in pod.refusals:
            return _WAIT if PodAction.STOP in pod.done else _act(launch, pod, PodAction.STOP, policy, now)
    return _act(launch, pod, PodAction.DELETE, policy, now)


def _clean_up_live(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    status = launch.status(policy.job)
    if status is Status.OTHER_SCHEDULER and launch.intent is Intent.RUN:
        return _WAIT if pod.owner == policy.owner else Close()  # it is left for that scheduler to adopt
    if pod.state.phase is Phase.WAITING and PodAction.DELETE_UNSTARTED not in pod.done:
        return _act(launch, pod, PodAction.DELETE_UNSTARTED, policy, now)
    if pod.state.is_warm and launch.intent is not Intent.REVOKE and not pod.is_being_adopted:
        return _clean_up_warm(launch, pod, policy, now)
    if launch.intent in (Intent.REVOKE, Intent.NONE) or (launch.outcome and launch.outcome.delete_pod):
        if launch.read_at < pod.changed_at:
            return Request.READ_TASK_INSTANCE
        # The same try may have been queued again, and this pod may be the one that has started it.
        state = launch.task_instance.state if launch.task_instance else None
        if launch.intent is Intent.NONE:
            may_run_it = state in ACTIVE_STATES
        else:
            may_run_it = state == "running" and (status is not Status.STARTED or launch.intent is Intent.RUN)
        if not may_run_it:
            return _act(launch, pod, PodAction.DELETE, policy, now)
    return _act(launch, pod, PodAction.ADOPT, policy, now) if pod.is_being_adopted else _WAIT


def _clean_up_warm(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    """Return a running warm pod to the pool. One that the pool does not take ends by itself, as a cold one does."""
    if launch.outcome and launch.outcome.delete_pod:
        # It was too slow, but may start the task yet. Airflow lets only the first pod do so.
        if launch.task_instance and launch.task_instance.state in ACTIVE_STATES:
            return _read_after(launch, launch.read_at + policy.timeouts.task_recheck, now) or _WAIT
        # If it has run the task after all, it may still be uploading the log.
        return _WAIT if launch.was_started_by(pod.ref) else _act(launch, pod, PodAction.DELETE, policy, now)
    if policy.reuses_pods and launch.outcome and PodAction.REUSE not in pod.refusals:
        return _act(launch, pod, PodAction.REUSE, policy, now)
    return _WAIT


def _was_overtaken(launch: Launch, pod: PodRecord) -> bool:
    """Return whether the cold pod that was started beside a slow warm one has begun the task."""
    is_running = launch.task_instance is not None and launch.task_instance.state == "running"
    is_slow = isinstance(launch.outcome, Replace) and launch.outcome.starts_cold
    return is_slow and is_running and not launch.was_started_by(pod.ref)


def _may_get_successor(launch: Launch) -> bool:
    """Return whether the same try may have another pod, now or later."""
    if launch.intent is not Intent.RUN or isinstance(launch.outcome, Replace):
        return True
    instance = launch.task_instance
    if instance is None or launch.task.is_callback or (launch.outcome and launch.outcome.state == "failed"):
        return False
    return instance.state in (*ACTIVE_STATES, "scheduled", "deferred", "up_for_reschedule", "awaiting_input")


# Shared by all of the above


def _act(launch: Launch, pod: PodRecord, action: PodAction, policy: Policy, now: float) -> Action:
    """Ask for an action on the pod, unless it is on its way or has just been refused."""
    if pod.in_flight is action:
        return _WAIT
    if refusals := pod.refusals.get(action):
        if refusals >= _MOST_REFUSALS and not launch.holds_slot:
            return Close()  # a later resync or sweep finds the pod again
        due = pod.refused_at + backoff(refusals, _FIRST_RETRY, _LONGEST_RETRY, jitter=False)
        if now < due:
            return WaitUntil(due)
    # Another scheduler may be adopting a pod that still runs, or one whose task instance we do not know as ours.
    is_surely_ours = pod.state.stopped and launch.status(policy.job) not in (Status.UNREAD, Status.OTHER_SCHEDULER)
    return ActOnPod(action, check_owner=not is_surely_ours or pod.owner != policy.owner)


def _is_taken(pod: PodRecord, policy: Policy) -> bool:
    return pod.owner != policy.owner and not (pod.is_being_adopted and pod.owner == pod.adopted_from)


def _read_after(launch: Launch, time: float, now: float) -> Action | None:
    """Return what it takes to have a reading of the task instance from `time` or later. None if we have one."""
    if launch.read_at >= time:
        return None
    return Request.READ_TASK_INSTANCE if now >= time else WaitUntil(time)
