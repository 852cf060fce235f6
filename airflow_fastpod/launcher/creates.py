"""Creates each launch's pod exactly once, however many calls that takes."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from airflow_fastpod.labels import DONE_LABEL
from airflow_fastpod.launcher.api import METADATA_ONLY, NO_ANSWER, Api, Reply, pods_path
from airflow_fastpod.launcher.dispatch import Dispatcher
from airflow_fastpod.launcher.gates import GatedCall, Gates
from airflow_fastpod.launcher.pod_view import Pod
from airflow_fastpod.launcher.refusals import Refusal, classify
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.launcher.tracker import Tracker, decode_pod
from airflow_fastpod.messages import Configure, Create, Dropped, PodRef, Refused
from airflow_fastpod.redaction import redact


class _Creation(GatedCall):
    def __init__(self, order: Create, creator: Creator) -> None:
        super().__init__(order)
        self.maybe_exists = order.maybe_exists
        self.in_flight = self.cancelled = self.sighted = False
        self.quota_refusals = 0
        self.afterwards: list[Callable[[], None]] = []
        self._creator = creator

    def may_go(self) -> bool:
        return self._creator.may_go(self)

    async def attempt(self) -> Reply | None:
        return await self._creator.attempt(self)


class Creator:
    def __init__(
        self,
        config: Configure,
        api: Api,
        dispatcher: Dispatcher,
        gates: Gates,
        tracker: Tracker,
        reporter: Reporter,
    ) -> None:
        self._config = config
        self._api = api
        self._dispatcher = dispatcher
        self._gates = gates
        self._tracker = tracker
        self._reporter = reporter
        self._open: dict[str, _Creation] = {}
        tracker.on_sighting = self._sighted

    def add(self, order: Create) -> None:
        creation = self._open[order.launch] = _Creation(order, self)
        self._dispatcher.submit(creation)

    def cancel(self, launch: str) -> None:
        if creation := self._open.get(launch):
            creation.cancelled = True
            self._settle(creation)

    def cancel_all(self) -> None:
        for launch in list(self._open):
            self.cancel(launch)

    def drop_expired(self) -> None:
        now = time.monotonic()
        for creation in [creation for creation in self._open.values() if creation.order.expires <= now]:
            self._settle(creation)

    def when_no_create_in_flight(self, launch: str, action: Callable[[], None]) -> None:
        """Deleting a pod under a repeated create would let that create succeed."""
        self._sighted(launch)
        if creation := self._open.get(launch):
            creation.afterwards.append(action)
        else:
            action()

    def may_go(self, creation: _Creation) -> bool:
        self._settle(creation)
        creation.in_flight = not creation.over and self._gates.lets_through(creation)
        return creation.in_flight

    async def attempt(self, creation: _Creation) -> Reply | None:
        try:
            setback = await self._try(creation)
        except Exception:
            self._gates.answered(creation, admitted=False)
            raise
        finally:
            creation.in_flight = False
            self._settle(creation)
            while creation.afterwards:
                creation.afterwards.pop()()
        if setback:
            self._gates.answered(creation, admitted=False)
        return None if creation.over else setback

    def _sighted(self, launch: str) -> None:
        if creation := self._open.get(launch):
            creation.sighted = True
            self._settle(creation)

    def _settle(self, creation: _Creation) -> None:
        """Close the creation if nothing more is to be sent for it."""
        if creation.over or creation.in_flight:
            return
        if creation.sighted:
            self._close(creation, admitted=True)
        elif creation.cancelled or creation.order.expires <= time.monotonic():
            self._reporter.send(Dropped(creation.order.launch, creation.maybe_exists))
            self._close(creation, admitted=False)

    def _close(self, creation: _Creation, *, admitted: bool) -> None:
        creation.over = True
        del self._open[creation.order.launch]
        self._gates.answered(creation, admitted=admitted)

    async def _try(self, creation: _Creation) -> Reply | None:
        order = creation.order
        if creation.maybe_exists:
            # Admission comes before the name check: a quota that our own pod has filled would hide that pod.
            holder = await self._holder_of_name(creation)
            if isinstance(holder, Reply) or creation.sighted or creation.cancelled:
                return holder if isinstance(holder, Reply) else None
            if not self._dispatcher.lease.held:
                return Reply(NO_ANSWER, b"a scheduler that has stopped answering")
        was_open = creation.maybe_exists
        creation.maybe_exists = True
        reply = await self._api.call("POST", pods_path(order.namespace), order.body, accept=METADATA_ONLY)
        if reply.ok:
            self._found(creation, decode_pod(reply.body))
            return None
        creation.maybe_exists = was_open or reply.status == NO_ANSWER or reply.status >= 500
        return None if creation.sighted else await self._refused(creation, reply)

    async def _refused(self, creation: _Creation, reply: Reply) -> Reply | None:
        refusal, message = classify(reply)
        if refusal is Refusal.PASSING:
            return reply
        if refusal is Refusal.NAME_TAKEN:
            holder = await self._holder_of_name(creation)
            if creation.sighted or not isinstance(holder, Pod) or _will_give_way(holder, creation.order):
                return reply
        elif refusal is Refusal.QUOTA_FULL and self._config.wait_for_quota:
            self._gates.quota_refused(creation, message)
            return None
        elif refusal is Refusal.QUOTA_FULL or (refusal is Refusal.NEVER_FITS and not self._config.wait_for_quota):
            creation.quota_refusals += 1
            if not 0 <= self._config.quota_retries < creation.quota_refusals:
                return reply
        quoted = msgspec.json.decode(creation.order.body) if refusal is Refusal.FINAL else None
        cause = f"Kubernetes refused the pod ({reply.summary()}): {redact(message, quoted)}"
        self._reporter.send(Refused(creation.order.launch, cause))
        self._close(creation, admitted=False)
        return None

    async def _holder_of_name(self, creation: _Creation) -> Pod | Reply | None:
        holder = await self._tracker.fetch(PodRef(creation.order.namespace, creation.order.name, ""))
        if isinstance(holder, Pod) and holder.launch == creation.order.launch:
            self._found(creation, holder)
        return holder

    def _found(self, creation: _Creation, pod: Pod) -> None:
        if not creation.sighted:  # or the watch knows better already
            creation.sighted = True
            if pod.owner == self._tracker.owner and pod.launch == creation.order.launch:
                self._tracker.observe(pod)
            else:
                self._tracker.observe_altered(pod, creation.order.launch)


def _will_give_way(holder: Pod, order: Create) -> bool:
    """With a name fixed by an override, the task's own last pod may still be on its way out."""
    if holder.metadata.deletion_timestamp:
        return True
    ours = decode_pod(order.body).task
    same_task = holder.task and ours and holder.task._replace(try_number=0) == ours._replace(try_number=0)
    return bool(same_task) and DONE_LABEL not in holder.metadata.labels
