"""Asks each kind of hold about a create, tells the scheduler why it waits, and submits it again when it may go."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable

import msgspec

from airflow_fastpod.kube.errors import (
    ConflictError,
    MissingRightError,
    QuotaError,
    StillRefusedError,
    TransientError,
    UnavailableError,
    WebhookError,
)
from airflow_fastpod.launcher.admission.failing import FailingCreates
from airflow_fastpod.launcher.admission.held import CreateCall
from airflow_fastpod.launcher.admission.quota import QuotaHolds
from airflow_fastpod.launcher.admission.unschedulable import UnschedulableShapes
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tasks import Clock
from airflow_fastpod.launcher.work_queue import Call
from airflow_fastpod.protocol import Configure, CreateHeld
from airflow_fastpod.waits import Wait, WaitReason

_POLL_SECONDS = 0.02


class EquivalenceCache:
    def __init__(self, config: Configure, submit: Callable[[Call], None], reporter: Reporter, clock: Clock) -> None:
        self.unschedulable = UnschedulableShapes(config.max_unschedulable, config.timeouts.unschedulable_hold, clock)
        self.outage: Wait | None = None  # set while creates keep finding the server unavailable
        self._failing = FailingCreates(clock)
        self._quotas: dict[str, QuotaHolds] = {}
        self._starvation_seconds = config.timeouts.quota_starvation
        self._submit = submit
        self._reporter = reporter
        self._clock = clock
        self._held: set[CreateCall] = set()
        self._pods_alive: Counter[str] = Counter()
        self._is_polling = False

    def admits(self, call: CreateCall) -> bool:
        """Return whether the call may be sent. If not, it is held."""
        namespace, quota = call.command.namespace, self._quotas.get(call.command.namespace)
        if wait := self._failing.hold_back(call):
            self._end_quota_round(call)
        elif not call.may_be_unschedulable and (reason := self.unschedulable.hold_back(call)):
            wait = Wait(WaitReason.UNSCHEDULABLE, namespace, reason)
            self.answered(call, admitted=False)
        elif quota and (reason := quota.hold_back(call)):
            wait = Wait(WaitReason.QUOTA, namespace, reason)
            self._failing.answered_otherwise(call)
        else:
            return True
        if call not in self._held:
            self._reporter.counters["equivalence.calls_saved"] += 1
        self._report_hold(call, wait, is_lasting=True)
        return False

    def quota_refused(self, call: CreateCall, refusal: QuotaError) -> None:
        namespace = call.command.namespace
        if namespace not in self._quotas:
            self._quotas[namespace] = QuotaHolds(self._starvation_seconds, self._clock)
        call.failures, self.outage = 0, None
        self._failing.answered_otherwise(call)
        self._quotas[namespace].refused(call, refusal)
        self._report_hold(call, Wait(WaitReason.QUOTA, namespace, refusal.message), is_lasting=True)

    def holds_after(self, call: CreateCall, error: TransientError) -> bool:
        """Hold a call that has failed, if its error is likely to repeat, and return whether it is held."""
        self._end_quota_round(call)
        is_webhook = isinstance(error, WebhookError)
        if isinstance(error, ConflictError) or (call.failures == 1 and not is_webhook):
            self._failing.answered_otherwise(call)
            return False
        reason = _wait_reason(error)
        words = error.describe(msgspec.json.decode(call.command.body) if error.message else None)
        wait = Wait(reason, call.command.namespace, f"creating it fails with {words}")
        self.outage = wait if reason is WaitReason.API_UNAVAILABLE else None
        self._failing.failed(call, error, wait)
        self._report_hold(call, wait, is_lasting=is_webhook or isinstance(error, StillRefusedError))
        return True

    def answered(self, call: CreateCall, *, admitted: bool) -> None:
        """Record that a call has got its pod, or has been refused for good or cancelled."""
        self._held.discard(call)
        self.outage = None
        self._failing.answered_otherwise(call)
        if admitted and (quota := self._quotas.get(call.command.namespace)):
            quota.admitted(call)
            self._release_from_quota(call.command.namespace)
        else:
            self._end_quota_round(call)

    def pod_began(self, namespace: str) -> None:
        self._pods_alive[namespace] += 1

    def pod_ended(self, namespace: str) -> None:
        self._pods_alive[namespace] -= 1
        if not self._pods_alive[namespace]:
            del self._pods_alive[namespace]
        if quota := self._quotas.get(namespace):
            quota.pod_ended()

    def tick(self) -> None:
        for quota in self._quotas.values():
            quota.drop_finished()
        self._release()

    def _end_quota_round(self, call: CreateCall) -> None:
        if quota := self._quotas.get(call.command.namespace):
            quota.no_verdict(call)

    def _report_hold(self, call: CreateCall, wait: Wait, *, is_lasting: bool) -> None:
        self._held.add(call)
        if call.wait is None or call.wait.reason is not wait.reason:
            call.wait = wait
            self._reporter.send(CreateHeld(call.command.launch, wait, is_lasting))
        if not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        self._is_polling = bool(self._held)
        if self._is_polling:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
            self._release()

    def _release(self) -> None:
        for call in self.unschedulable.release():
            call.may_be_unschedulable = True
            self._submit(call)
        for call in self._failing.release():
            self._submit(call)
        for namespace in list(self._quotas):
            self._release_from_quota(namespace)

    def _release_from_quota(self, namespace: str) -> None:
        quota = self._quotas[namespace]
        for call in quota.release(pods_alive=namespace in self._pods_alive):
            self._submit(call)
        if quota.is_idle:
            del self._quotas[namespace]


def _wait_reason(error: TransientError) -> WaitReason:
    if isinstance(error, StillRefusedError) and isinstance(error.refusal, MissingRightError):
        return WaitReason.MISSING_RIGHT
    return WaitReason.API_UNAVAILABLE if isinstance(error, UnavailableError) else WaitReason.API_ERROR
