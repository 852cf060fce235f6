"""Knows our live pods, and tells the scheduler only what has changed about them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from airflow_fastpod.launcher.api import Api, Reply, pods_path
from airflow_fastpod.launcher.dispatch import Call, Dispatcher
from airflow_fastpod.launcher.gates import Gates
from airflow_fastpod.launcher.pod_view import Pod
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.skip_cache import SkipCache
from airflow_fastpod.messages import Gone, PodRef, PodState, Seen, Taken

decode_pod = msgspec.json.Decoder(Pod).decode
_UNPLACED, _UNSCHEDULABLE, _PLACED = range(3)


@dataclass(slots=True)
class _Known:
    pod: PodRef
    shape: str = ""
    reported: PodState | None = None
    placement: int = _UNPLACED
    being_looked_up: bool = False
    comparable: bool = True


class Tracker:
    def __init__(
        self, owner: str, api: Api, dispatcher: Dispatcher, gates: Gates, skip: SkipCache, reporter: Reporter
    ) -> None:
        self.owner = owner
        self.on_sighting: Callable[[str], None] = lambda launch: None
        self._api = api
        self._dispatcher = dispatcher
        self._gates = gates
        self._skip = skip
        self._reporter = reporter
        self._known: dict[str, _Known] = {}

    def observe(self, pod: Pod, *, by_comparison: bool = False) -> None:
        """`pod` exists, as given."""
        uid = pod.metadata.uid
        if self._skip.skips(uid):
            return
        if pod.owner != self.owner:
            self._reporter.send(Taken(uid, by_comparison))
            self._drop(uid)
            return
        known = self._known.get(uid)
        if known is None:
            if not pod.launch and pod.task is None:
                return
            known = self._add(pod.ref)
            self.on_sighting(pod.launch)
        self._note_placement(known, pod)
        state = pod.state()
        if state != known.reported:
            known.reported, known.comparable = state, True
            self._reporter.send(Seen(known.pod, pod.launch, state, by_comparison))
        if state.stopped:
            self.forget(uid)

    def observe_altered(self, pod: Pod, launch: str) -> None:
        """`pod` is that launch's, but a webhook or another scheduler has changed the keys that say so."""
        self._reporter.send(Seen(pod.ref, launch, pod.state()))
        self.expect(pod.ref)
        self.observe(pod)

    def left_watch(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if pod.metadata.deletion_timestamp:
            self.observe(pod)  # its last state may hold the task's end
            if uid in self._known:
                self.vanished(uid)
        elif not self._skip.skips(uid) and (known := self._known.get(uid)):
            self._look_up(known, by_comparison=False)  # relabelled or marked, which is no outcome

    def vanished(self, uid: str, *, by_comparison: bool = False) -> None:
        self._reporter.send(Gone(uid, by_comparison))
        self.forget(uid)

    def forget(self, uid: str) -> None:
        """The ledger needs no more news of this pod."""
        self._skip.add(uid)
        self._drop(uid)

    def expect(self, pod: PodRef, *, comparable: bool = True) -> None:
        """The ledger takes this pod for live, so whatever is seen of it next is news.

        A pod that we have yet to claim is not comparable: no list of ours has it.
        """
        self._skip.discard(pod.uid)
        known = self._known.get(pod.uid) or self._add(pod)
        known.reported, known.comparable = None, comparable

    def awaits_news_of(self, uid: str) -> bool:
        return uid in self._known and self._known[uid].reported is None

    def uids_in(self, namespace: str) -> set[str]:
        return {uid for uid, known in self._known.items() if namespace in ("", known.pod.namespace)}

    def missing_from_list(self, uids: set[str]) -> None:
        for uid in uids:
            if (known := self._known.get(uid)) and known.comparable:
                self._look_up(known, by_comparison=True)

    async def fetch(self, ref: PodRef) -> Pod | Reply | None:
        """The pod as it is now, None if it is gone, or the reply that leaves it open."""
        reply = await self._api.call("GET", pods_path(ref.namespace, ref.name))
        if reply.ok:
            pod = decode_pod(reply.body)
            return pod if ref.uid in ("", pod.metadata.uid) else None
        return None if reply.status == 404 and not reply.passing else reply

    def _look_up(self, known: _Known, *, by_comparison: bool) -> None:
        if not known.being_looked_up:
            known.being_looked_up = True
            self._dispatcher.submit(_LookUp(self, known, by_comparison))

    def is_following(self, known: _Known) -> bool:
        return self._known.get(known.pod.uid) is known

    def _add(self, pod: PodRef) -> _Known:
        known = self._known[pod.uid] = _Known(pod)
        self._gates.pod_began(pod.namespace)
        return known

    def _drop(self, uid: str) -> None:
        if known := self._known.pop(uid, None):
            self._gates.pod_ended(known.pod.namespace)
            if known.placement == _UNSCHEDULABLE:
                self._gates.placement_changed(known.shape, uid, None)

    def _note_placement(self, known: _Known, pod: Pod) -> None:
        if known.placement == _PLACED:
            return
        if pod.spec.node_name:
            known.placement = _PLACED
            self._gates.placement_changed(pod.shape, known.pod.uid, None)
        elif (because := pod.unschedulable_because()) is not None:
            known.placement, known.shape = _UNSCHEDULABLE, pod.shape
            self._gates.placement_changed(pod.shape, known.pod.uid, because)


class _LookUp(Call):
    def __init__(self, tracker: Tracker, known: _Known, by_comparison: bool) -> None:
        super().__init__("look-ups")
        self._tracker = tracker
        self._known = known
        self._by_comparison = by_comparison

    def may_go(self) -> bool:
        return self._tracker.is_following(self._known)

    async def attempt(self) -> Reply | None:
        found = await self._tracker.fetch(self._known.pod)
        if isinstance(found, Reply):
            return found
        self._known.being_looked_up = False
        if not self.may_go():
            return None  # the watch has told of its end meanwhile
        if found is None:
            self._tracker.vanished(self._known.pod.uid, by_comparison=self._by_comparison)
        else:
            self._tracker.observe(found, by_comparison=self._by_comparison)
        return None
