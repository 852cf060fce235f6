"""Decides which call goes next: by priority within a lane, fairly between lanes, within the limits."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from airflow_fastpod.launcher.api import Reply
from airflow_fastpod.launcher.backoff import backoff
from airflow_fastpod.launcher.reporter import Reporter
from airflow_fastpod.redaction import explain

# A lane may have this many calls in flight for each one still free. Alone it gets four fifths of them all, so
# a namespace that is slow to answer always leaves room for the others.
_SHARE_OF_FREE = 4
_BACKGROUND_CALLS = 8
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 10.0
_LONGEST_RETRY_AFTER = 60.0
# A failed call keeps its place this long at most. That slows the whole queue while the server is down.
_COOL_DOWN = 1.0
BACKGROUND = "background"

_serial = itertools.count()


class Call(ABC):
    """A piece of work that is tried until it has an answer."""

    needs_lease = False

    def __init__(self, lane: str, priority: int = 0) -> None:
        self.lane = lane
        self.rank = (-priority, next(_serial))
        self.failures = 0

    def __lt__(self, other: Call) -> bool:
        return self.rank < other.rank

    def may_go(self) -> bool:
        """Asked when its turn comes. False drops it from the queue."""
        return True

    @abstractmethod
    async def attempt(self) -> Reply | None:
        """Returns the reply that makes another attempt necessary, if there is one."""


class Lease:
    """The time until which the scheduler vouches that its tasks are still its own."""

    def __init__(self) -> None:
        self._since = self._until = -math.inf

    def renew(self, until: float) -> None:
        if not self.held:
            self._since = time.monotonic()
        self._until = until

    @property
    def held(self) -> bool:
        return time.monotonic() < self._until

    def unbroken_since(self, moment: float) -> bool:
        return self.held and self._since <= moment


@dataclass
class _Lane:
    queue: list[Call] = field(default_factory=list)
    in_flight: int = 0


class Dispatcher:
    def __init__(self, max_in_flight: int, max_per_second: float, reporter: Reporter) -> None:
        self.lease = Lease()
        self.limit = float(max_in_flight)
        self._max_in_flight = max_in_flight
        self._spacing = 1 / max_per_second if max_per_second else 0.0
        self._reporter = reporter
        self._lanes: dict[str, _Lane] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._next_start = self._shrunk_at = -math.inf
        self._wake_up: asyncio.Handle | None = None

    def submit(self, call: Call) -> None:
        heapq.heappush(self._lanes.setdefault(call.lane, _Lane()).queue, call)
        self.wake()

    def wake(self, delay: float = 0) -> None:
        # Not at once: all the orders of one batch are queued first, so that priority decides among them.
        if self._wake_up is None:
            self._wake_up = asyncio.get_running_loop().call_later(delay, self._start_calls)

    def is_busy_with(self, lane: str) -> bool:
        return lane in self._lanes

    def _start_calls(self) -> None:
        self._wake_up = None
        while name := self._next_lane():
            now = time.monotonic()
            if now < self._next_start:
                self.wake(self._next_start - now)
                return
            lane = self._lanes[name]
            call = heapq.heappop(lane.queue)
            if call.may_go():
                # Counted from when it was due, or the timer's lateness would lower the rate.
                self._next_start = max(self._next_start, now - self._spacing) + self._spacing
                lane.in_flight += 1
                self._running.add(asyncio.create_task(self._run(call, lane)))
            self._prune(name)

    def _next_lane(self) -> str | None:
        free = int(self.limit) - len(self._running)
        waiting = {
            name: lane.in_flight
            for name, lane in self._lanes.items()
            if lane.queue and (self.lease.held or not lane.queue[0].needs_lease)
        }
        if BACKGROUND in waiting and (len(waiting) > 1 or waiting[BACKGROUND] >= _BACKGROUND_CALLS):
            del waiting[BACKGROUND]
        name = min(waiting, key=waiting.__getitem__, default=None)
        return name if name and waiting[name] < _SHARE_OF_FREE * free else None

    def _prune(self, name: str) -> None:
        if not self._lanes[name].queue and not self._lanes[name].in_flight:
            del self._lanes[name]

    async def _run(self, call: Call, lane: _Lane) -> None:
        try:
            try:
                setback = await call.attempt()
            except Exception as error:  # such as a proxy's web page where a pod should be
                setback = Reply(0, explain(error).encode())
            if setback is None:
                self.limit = min(self.limit + 1 / self.limit, self._max_in_flight)
            else:
                await self._retry(call, setback)
        finally:
            lane.in_flight -= 1
            self._running.discard(asyncio.current_task())
            self._prune(call.lane)
            self.wake()

    async def _retry(self, call: Call, setback: Reply) -> None:
        call.failures += 1
        if setback.status == 429 and time.monotonic() - self._shrunk_at > 1:  # once for a volley of refusals
            self._shrunk_at = time.monotonic()
            self.limit = max(self.limit / 2, 1)
        if setback.status != 409:  # conflicts on a quota's counter are routine
            text = f"Kubernetes calls ({call.lane}) fail with {setback.summary()}. They are being retried."
            self._reporter.warn(f"{call.lane} {setback.status}", text)
        delay = min(setback.retry_after, _LONGEST_RETRY_AFTER) + backoff(call.failures, _FIRST_RETRY, _LONGEST_RETRY)
        cool_down = min(delay, _COOL_DOWN) if setback.passing else 0
        await asyncio.sleep(cool_down)
        asyncio.get_running_loop().call_later(delay - cool_down, self.submit, call)
