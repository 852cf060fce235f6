"""Deletes, marks, stops and claims pods, and never one that has become another scheduler's."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from airflow_fastpod.labels import DONE_LABEL, OWNER_LABEL
from airflow_fastpod.launcher.api import JSON, METADATA_ONLY, Api, Reply, pods_path
from airflow_fastpod.launcher.dispatch import BACKGROUND, Call, Lease
from airflow_fastpod.launcher.pod_view import Pod
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tracker import Tracker, decode_pod
from airflow_fastpod.messages import Action, Claim, Dispose, Disposed, Phase, PodRef, Sweep

CLEAN_UP = "clean-up"
_CHANGES = {
    Action.MARK: (f"/metadata/labels/{DONE_LABEL}", "True"),
    Action.STOP: ("/spec/activeDeadlineSeconds", 1),
}


@dataclass
class Hands:
    """The calls that change a pod, each with its guard."""

    api: Api
    tracker: Tracker
    lease: Lease
    reporter: Reporter
    delete_options: dict[str, Any]

    async def act(self, action: Action, pod: PodRef, owner: str, version: str | None) -> Reply:
        if action in _CHANGES:
            return await self.patch(pod, owner, *_CHANGES[action])
        preconditions = {"uid": pod.uid, **({"resourceVersion": version} if version else {})}
        body = msgspec.json.encode({**self.delete_options, "preconditions": preconditions})
        return await self.api.call("DELETE", pods_path(pod.namespace, pod.name), body, accept=METADATA_ONLY)

    async def patch(self, pod: PodRef, owner: str, path: str, value: Any, accept: str = METADATA_ONLY) -> Reply:
        steps = [
            {"op": "test", "path": "/metadata/uid", "value": pod.uid},
            {"op": "test", "path": f"/metadata/labels/{OWNER_LABEL}", "value": owner},
            {"op": "add", "path": path, "value": value},
        ]
        return await self.api.call(
            "PATCH",
            pods_path(pod.namespace, pod.name),
            msgspec.json.encode(steps),
            accept=accept,
            content_type="application/json-patch+json",
        )


def _worth_retrying(reply: Reply) -> bool:
    # A role is often missing for a moment while a chart is upgraded.
    return reply.passing or reply.status == 403


class Disposal(Call):
    def __init__(self, order: Dispose, hands: Hands) -> None:
        super().__init__(CLEAN_UP)
        self._order = order
        self._hands = hands
        self._ordered_at = time.monotonic()
        self._look_first = order.check_owner
        self._is_last_word = order.action not in (Action.STOP, Action.DELETE_UNSTARTED)

    async def attempt(self) -> Reply | None:
        setback = None if self._order.action is Action.FORGET else await self._carry_out()
        if setback is None and self._is_last_word:
            self._hands.tracker.forget(self._order.pod.uid)
            self._hands.reporter.send(Disposed(self._order.pod.uid))
        return setback

    async def _carry_out(self) -> Reply | None:
        order, hands, version = self._order, self._hands, None
        # A delete cannot test a label, so when in doubt it is tied to a version whose label we have seen.
        if order.action not in _CHANGES and (self._look_first or not hands.lease.unbroken_since(self._ordered_at)):
            found = await hands.tracker.fetch(order.pod)
            if not isinstance(found, Pod):
                return found
            started = order.action is Action.DELETE_UNSTARTED and found.state().phase is not Phase.WAITING
            if started or found.owner != hands.tracker.owner:
                return None
            version = found.metadata.resource_version
        reply = await hands.act(order.action, order.pod, hands.tracker.owner, version)
        if reply.status == 409:
            self._look_first = True
        elif not _worth_retrying(reply):
            if not reply.ok and reply.status not in (404, 422):  # gone already, or the guard held
                text = f"Cannot {order.action.value} pod {order.pod.name}: {reply.summary()}. It is left as it is."
                hands.reporter.warn("disposal", text)
            return None
        return reply


class Sweeping(Call):
    """A refusal ends it: the next survey finds whatever is left."""

    def __init__(self, order: Sweep, hands: Hands, pending: set[str]) -> None:
        super().__init__(BACKGROUND)
        self._order = order
        self._hands = hands
        self._pending = pending
        pending.add(order.worker.pod.uid)

    async def attempt(self) -> Reply | None:
        worker = self._order.worker
        reply = await self._hands.act(self._order.action, worker.pod, worker.owner, worker.version)
        if reply.passing:
            return reply
        self._pending.discard(worker.pod.uid)
        if reply.ok:
            self._hands.reporter.counters["swept_pods"] += 1
        return None


class Claiming(Call):
    needs_lease = True

    def __init__(self, order: Claim, hands: Hands) -> None:
        super().__init__("adoption")
        hands.tracker.expect(order.pod, comparable=False)
        self._order = order
        self._hands = hands

    async def attempt(self) -> Reply | None:
        ref, tracker = self._order.pod, self._hands.tracker
        path = f"/metadata/labels/{OWNER_LABEL}"
        reply = await self._hands.patch(ref, self._order.previous_owner, path, tracker.owner, accept=JSON)
        if _worth_retrying(reply):
            return reply
        found = decode_pod(reply.body) if reply.ok else await tracker.fetch(ref)
        if isinstance(found, Reply):
            return found
        if found is None:
            tracker.vanished(ref.uid)
        elif found.owner == self._order.previous_owner != tracker.owner:
            return reply
        elif tracker.awaits_news_of(ref.uid):  # or the watch has got ahead of this answer
            tracker.observe(found)
        return None
