"""The equivalence cache: puts each launch to the gates, tells of holds, and sends the released on their way."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from airflow_fastpod.launcher.dispatch import Call
from airflow_fastpod.launcher.placement_gate import PlacementGate
from airflow_fastpod.launcher.quota_gate import QuotaGate
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.messages import Configure, Create, Held
from airflow_fastpod.redaction import redact

_POLL_SECONDS = 0.02


class GatedCall(Call):
    needs_lease = True

    def __init__(self, order: Create) -> None:
        super().__init__(f"creates in {order.namespace}", order.priority)
        self.order = order
        self.shape = order.shape
        self.over = False
        self.may_be_unschedulable = not order.placed_alone
        self.held_since: float | None = None


class Gates:
    def __init__(self, config: Configure, submit: Callable[[Call], None], reporter: Reporter) -> None:
        self._patience = config.timings.quota_patience
        self._submit = submit
        self._reporter = reporter
        self._quotas: dict[str, QuotaGate[GatedCall]] = {}
        self._placement: PlacementGate[GatedCall] = PlacementGate(
            config.max_unschedulable, config.timings.unschedulable_hold, time.monotonic
        )
        self._held: dict[GatedCall, None] = {}  # oldest first
        self._pods_alive: Counter[str] = Counter()
        self._polling = False

    def lets_through(self, call: GatedCall) -> bool:
        reason = None if call.may_be_unschedulable else self._placement.hold_back(call)
        if reason is not None:
            self.answered(call, admitted=False)  # or a quota's round would wait for it
        elif quota := self._quotas.get(call.order.namespace):
            reason = quota.hold_back(call)
        if reason is not None:
            if call.held_since is None:
                self._reporter.counters["equivalence.calls_saved"] += 1
            self._note_hold(call, reason)
        return reason is None

    def quota_refused(self, call: GatedCall, reason: str) -> None:
        namespace = call.order.namespace
        if namespace not in self._quotas:
            self._quotas[namespace] = QuotaGate(self._patience, time.monotonic)
        self._quotas[namespace].refused(call, reason)
        self._note_hold(call, reason)

    def answered(self, call: GatedCall, *, admitted: bool) -> None:
        """Follows every attempt that the quota did not refuse, and every call that is dropped."""
        if call.over:
            self._held.pop(call, None)
        if quota := self._quotas.get(call.order.namespace):
            (quota.admitted if admitted else quota.no_verdict)(call)
            if admitted:
                self._release(call.order.namespace)

    def pod_began(self, namespace: str) -> None:
        self._pods_alive[namespace] += 1

    def pod_ended(self, namespace: str) -> None:
        self._pods_alive[namespace] -= 1
        if not self._pods_alive[namespace]:
            del self._pods_alive[namespace]
        if quota := self._quotas.get(namespace):
            quota.pod_ended()

    def placement_changed(self, shape: str, uid: str, unschedulable_because: str | None) -> None:
        if unschedulable_because is None:
            self._placement.placed_or_gone(shape, uid)
        else:
            self._placement.unschedulable(shape, uid, unschedulable_because)

    def tidy(self) -> None:
        for quota in self._quotas.values():
            quota.purge()
        self._release_all()

    def gauges(self) -> dict[str, float]:
        oldest = next(iter(self._held), None)
        waited = time.monotonic() - oldest.held_since if oldest and oldest.held_since else 0
        return {"equivalence.held_tasks": len(self._held), "equivalence.oldest_wait_seconds": round(waited)}

    def _note_hold(self, call: GatedCall, reason: str) -> None:
        if call.held_since is None:
            call.held_since = time.monotonic()
            self._held[call] = None
            text = redact(f"The task's pod waits in namespace {call.order.namespace}: {reason}")
            self._reporter.send(Held(call.order.launch, call.shape, text))
        if not self._polling:
            self._poll()

    def _poll(self) -> None:
        self._polling = bool(self._held)
        if self._polling:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)
            self._release_all()

    def _release_all(self) -> None:
        for call in self._placement.release():
            call.may_be_unschedulable = True
            self._submit(call)
        for namespace in list(self._quotas):
            self._release(namespace)

    def _release(self, namespace: str) -> None:
        quota = self._quotas[namespace]
        for call in quota.release(pods_alive=namespace in self._pods_alive):
            self._submit(call)
        if quota.idle:
            del self._quotas[namespace]
