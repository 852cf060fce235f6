"""Decides what becomes of a pod once its launch has given up its slot. The sweep goes by the same rules.

A live pod that may have run the task is never deleted: its worker goes on to run callbacks and upload the log. And
no container that we sent is stopped without a record.
"""

from __future__ import annotations

from airflow_fastpod.audit import events
from airflow_fastpod.lifecycle.actions import (
    Action,
    AuditSidecars,
    CancelCreate,
    Close,
    FreeSlot,
    OfferToPool,
    Replace,
    Request,
    WaitUntil,
)
from airflow_fastpod.lifecycle.records import ACTIVE_STATES, Intent, Launch, PodRecord, Policy, Status
from airflow_fastpod.lifecycle.steps import WAIT, act, is_taken, read_after
from airflow_fastpod.protocol import Phase, PodAction, PodRef, PodState
from airflow_fastpod.warm.keys import NAME_PREFIX

_MOST_IDLE_CHECKS = 3


def clean_up(launch: Launch, policy: Policy, now: float) -> Action:
    pod, outcome = launch.pod, launch.outcome
    if launch.create:
        return WAIT if launch.cancelled else CancelCreate()
    if isinstance(outcome, FreeSlot) and outcome.requeue and not launch.is_requeued:
        return Request.REQUEUE
    if pod is None or pod.gone or is_taken(pod, policy):
        return Close()
    if launch.task.is_callback and (waiting := _await_callback_result(launch, policy, now)):
        return waiting
    state = pod.state
    # A warm pod that has not begun this task has only another task's output.
    has_begun = not _was_replaced(launch) and (launch.started_on is not None or not state.is_warm)
    has_output = policy.saves_output and outcome and outcome.cause and state.ended and state.node and has_begun
    if has_output and PodAction.SAVE_OUTPUT not in pod.done:
        return act(launch, pod, PodAction.SAVE_OUTPUT, policy, now)
    if PodAction.DELETE in pod.done or PodAction.DELETE_IDLE in pod.done or state.deletion_grace is not None:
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
            mark = act(launch, pod, PodAction.MARK_REPLACED, policy, now)
            return action if mark is WAIT and isinstance(action, WaitUntil) else mark
    return action


def sidecar_deadline(state: PodState, task_ended_at: float, sidecars_ended_at: float, policy: Policy) -> float:
    """Return when to stop what is left of a pod whose task's container has ended. The sidecars are those we sent."""
    if state.restarts and not state.sidecars:
        return task_ended_at
    if policy.sidecar_grace is not None:
        return task_ended_at + policy.sidecar_grace
    if state.sidecars:
        return task_ended_at + policy.timeouts.own_sidecar_grace
    return max(task_ended_at, sidecars_ended_at) + policy.timeouts.injected_sidecar_grace


def sidecar_entry(pod: PodRef, state: PodState) -> AuditSidecars | None:
    """Return the audit entry that must go before the last action on a pod whose task's container has ended."""
    if state.sidecars:
        names = ", ".join(map(repr, state.sidecars))
        text = f"Pod {pod} is stopped while {names} still runs. [fastpod] sidecar_grace_period sets how long it may."
        return AuditSidecars(events.POD_SIDECAR_STOPPED, text)
    if state.sidecar_failure:
        return AuditSidecars(events.POD_SIDECAR_FAILED, f"In pod {pod}, {state.sidecar_failure}")
    return None


def _await_callback_result(launch: Launch, policy: Policy, now: float) -> Action | None:
    """Keep a callback's pod until Airflow has saved its result. Until then the pod is the only record of it."""
    reported = isinstance(launch.outcome, FreeSlot) and launch.outcome.state
    if reported and launch.task_instance and launch.task_instance.state in ACTIVE_STATES:
        return read_after(launch, launch.read_at + policy.timeouts.task_recheck / 5, now)
    return None


def _clean_up_ended(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    state, outcome = pod.state, launch.outcome
    # A cold pod fails if the slow warm pod beside it has begun the task first. That is nothing to keep.
    was_refused = bool(launch.task.slow_pods) and not state.is_warm and launch.hostname.startswith(NAME_PREFIX)
    # So does a pod whose task Airflow no longer lets it begin.
    was_refused |= launch.is_taken_back and state.has_failure
    is_unwanted = launch.intent is Intent.REVOKE or was_refused or bool(outcome and outcome.delete_pod)
    if is_unwanted and not launch.may_have_run_in(pod.ref):
        return act(launch, pod, PodAction.DELETE, policy, now)
    if not state.stopped:
        # The watch shows a pod only once it has our label.
        if pod.is_being_adopted:
            return act(launch, pod, PodAction.ADOPT, policy, now)
        if now < (deadline := sidecar_deadline(state, pod.changed_at, pod.sidecars_ended_at, policy)):
            return WaitUntil(deadline)
    if not pod.sidecars_audited and (entry := sidecar_entry(pod.ref, state)):
        return entry
    has_failed_the_task = isinstance(outcome, FreeSlot) and outcome.cause is not None
    keep = policy.keeps_pod(failed=state.has_failure or has_failed_the_task)
    if keep and state.stopped:
        mark = PodAction.MARK_DONE_AND_REPLACED if _may_get_successor(launch) else PodAction.MARK_DONE
        is_marked = PodAction.MARK_DONE in pod.done or PodAction.MARK_DONE_AND_REPLACED in pod.done
        return Close() if is_marked else act(launch, pod, mark, policy, now)
    if keep and PodAction.STOP not in pod.refusals:
        return WAIT if PodAction.STOP in pod.done else act(launch, pod, PodAction.STOP, policy, now)
    return act(launch, pod, PodAction.DELETE, policy, now)


def _clean_up_live(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    if launch.status(policy.job) is Status.OTHER_SCHEDULER and launch.intent is Intent.RUN:
        return WAIT if pod.owner == policy.owner else Close()  # it is left for that scheduler to adopt
    is_unstarted = pod.state.phase is Phase.WAITING and PodAction.DELETE_UNSTARTED not in pod.done
    if pod.state.is_warm:
        if is_unstarted and not pod.state.node and PodAction.DELETE_UNPLACED not in pod.done:
            return act(launch, pod, PodAction.DELETE_UNPLACED, policy, now)
        if is_unstarted and launch.read_at <= launch.read_before_withdrawal:
            return Request.READ_TASK_INSTANCE  # before the task's next turn overwrites the host name
        return (
            act(launch, pod, PodAction.ADOPT, policy, now)
            if pod.is_being_adopted
            else _clean_up_warm(launch, pod, policy, now)
        )
    is_unwanted = launch.intent in (Intent.REVOKE, Intent.NONE) or bool(launch.outcome and launch.outcome.delete_pod)
    if is_unstarted or is_unwanted or pod.restarting_since is not None:
        # A pod's status can lag behind its worker, so the task instance decides.
        if launch.read_at < pod.changed_at or launch.read_at <= launch.read_before_withdrawal:
            return Request.READ_TASK_INSTANCE
        instance = launch.task_instance
        may_start_it = launch.intent is Intent.NONE and instance is not None and instance.state in ACTIVE_STATES
        if not launch.may_have_run_in(pod.ref):
            if is_unstarted:
                return _delete_unstarted(launch, pod, policy, now)
            if not may_start_it:
                return act(launch, pod, PodAction.DELETE, policy, now)
    return act(launch, pod, PodAction.ADOPT, policy, now) if pod.is_being_adopted else WAIT


def _clean_up_warm(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    """Offer a live warm pod to the pool, or have its agent end. It is deleted only if its log shows that it is idle."""
    if launch.outcome and launch.started_on is not None and not _was_replaced(launch) and not launch.outcome.delete_pod:
        if not policy.reuses_pods or launch.offered_pod:
            return WAIT
        # With a remote store, the next turn of the same try would upload this turn's lines again.
        if not (policy.logs_remotely and _may_get_successor(launch)):
            return OfferToPool()
    is_unstarted = pod.state.phase is Phase.WAITING and PodAction.DELETE_UNSTARTED not in pod.done
    if launch.intent is Intent.WITHDRAW and not (policy.reuses_pods or is_unstarted):
        return WAIT  # as a cold pod would, it ends when its worker does
    if PodAction.WITHDRAW_CLAIM not in pod.done:
        return act(launch, pod, PodAction.WITHDRAW_CLAIM, policy, now)
    if now < (settled := pod.done_at + policy.timeouts.exit_grace):  # the claim may be on its way to the container
        return WaitUntil(settled)
    if is_unstarted and not launch.may_have_run_in(pod.ref):  # it may never start, and so never see the withdrawal
        return read_after(launch, settled, now) or _delete_unstarted(launch, pod, policy, now)
    if pod.refusals.get(PodAction.DELETE_IDLE, 0) < _MOST_IDLE_CHECKS:
        return act(launch, pod, PodAction.DELETE_IDLE, policy, now)
    # It is busy. If that is with this task after all, live logs need the labels to stay.
    if launch.task_instance and launch.task_instance.state == "queued":
        return read_after(launch, launch.read_at + policy.timeouts.task_recheck, now) or WAIT
    return WAIT


def _delete_unstarted(launch: Launch, pod: PodRecord, policy: Policy, now: float) -> Action:
    """A later turn or try overwrites the host name. Then only the pod's status can show that it has run the task."""
    is_same_turn = launch.task_instance and launch.task_instance.queued_at == launch.task.queued_at
    may_be_overwritten = launch.started_on is not None and not is_same_turn
    if may_be_overwritten and now < (settled := (launch.inactive_since or 0) + policy.timeouts.stale_running):
        return WaitUntil(settled)
    return act(launch, pod, PodAction.DELETE_UNSTARTED, policy, now)


def end_idle_pod(state: PodState) -> PodAction | None:
    """Return how to end a warm pod that has no task. One that has had a task may still be uploading its log."""
    if not state.is_used or state.stopped:
        return PodAction.DELETE_UNUSED
    if state.ended:
        return None if state.sidecars else PodAction.DELETE_UNUSED
    return PodAction.RETIRE


def _was_replaced(launch: Launch) -> bool:
    return isinstance(launch.outcome, Replace) and launch.outcome.was_warm


def _was_overtaken(launch: Launch, pod: PodRecord) -> bool:
    """Return whether another pod has begun the task of a slow warm one."""
    is_running = launch.task_instance is not None and launch.task_instance.state == "running"
    return _was_replaced(launch) and is_running and not launch.was_started_by(pod.ref)


def _may_get_successor(launch: Launch) -> bool:
    """Return whether the same try may have another pod, now or later."""
    if launch.intent is not Intent.RUN or isinstance(launch.outcome, Replace):
        return True
    instance = launch.task_instance
    if instance is None or launch.task.is_callback or (launch.outcome and launch.outcome.state == "failed"):
        return False
    return instance.state in ("queued", "running", "scheduled", "deferred", "up_for_reschedule", "awaiting_input")
