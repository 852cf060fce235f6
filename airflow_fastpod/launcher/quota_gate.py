"""Holds back the shapes that one namespace's quota has refused, and finds out cheaply when there is room.

Held pods go out in rounds, one round at a time. There are two reasons for a round. One of our pods has ended:
that is a credit, good for one pod. Or a timer has run out, since others may have made room: that is one probe,
and if it gets in, each further round is twice the last, until a refusal.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

from airflow_fastpod.launcher.backoff import backoff
from airflow_fastpod.launcher.parking import Parking, W

_FIRST_PROBE, _SLOWEST_PROBE = 0.5, 4.0
# The quota controller frees a pod's share a moment after its end, so a refused credit is soon tried again.
_FIRST_CREDIT_RETRY, _SLOWEST_CREDIT_RETRY = 0.08, 0.5
_CREDIT_LIFE = 2.0
_PAUSE_AFTER_REFUSAL = 0.04  # bounds refused calls, however many shapes are held
_LARGEST_ROUND = 64


@dataclass(eq=False)
class _Hold(Generic[W]):
    reason: str
    admitted_at: float
    reserve_for: float
    parked: Parking[W] = field(default_factory=Parking)
    refusals: int = 0
    probe_at: float = 0
    credit_at: float = 0
    probe_size: int = 1
    credit_size: int = 1
    overtaken: bool = False


class QuotaGate(Generic[W]):
    def __init__(self, patience: float, clock: Callable[[], float]) -> None:
        self._patience = patience
        self._clock = clock
        self._holds: dict[str, _Hold[W]] = {}
        self._credits: deque[float] = deque()
        self._round: set[W] = set()
        self._round_on_credit = self._round_refused = False
        self._paused_until = -math.inf
        self._reserved: _Hold[W] | None = None
        self._reserved_until = -math.inf
        self._bystanders: Parking[W] = Parking()

    @property
    def idle(self) -> bool:
        return not self._holds and self._bystanders.first() is None

    def hold_back(self, waiter: W) -> str | None:
        """Keep `waiter` and say why, or let it be sent."""
        if waiter in self._round and not self._round_refused:
            return None
        self._round.discard(waiter)
        if hold := self._holds.get(waiter.shape):
            hold.parked.add(waiter)
            return hold.reason
        if self._reserved:
            self._bystanders.add(waiter)
            return f"room is being kept for a larger pod that has waited long ({self._reserved.reason})"
        return None

    def refused(self, waiter: W, reason: str) -> None:
        now = self._clock()
        hold = self._holds.setdefault(waiter.shape, _Hold(reason, now, 2 * self._patience))
        hold.reason = reason
        hold.parked.add(waiter)
        # Calls that were in flight together count as one refusal.
        if not hold.refusals or (waiter in self._round and not self._round_refused):
            hold.refusals += 1
            hold.probe_size = hold.credit_size = 1
            hold.probe_at = now + backoff(hold.refusals, _FIRST_PROBE, _SLOWEST_PROBE)
            hold.credit_at = now + backoff(hold.refusals, _FIRST_CREDIT_RETRY, _SLOWEST_CREDIT_RETRY)
            self._paused_until = now + _PAUSE_AFTER_REFUSAL
            self._round_refused |= waiter in self._round
        self._round.discard(waiter)

    def admitted(self, waiter: W) -> None:
        for shape, other in self._holds.items():
            other.overtaken = shape != waiter.shape
        hold = self._holds.get(waiter.shape)
        if hold and waiter in self._round:
            if self._credits:
                self._credits.popleft()
            hold.admitted_at, hold.reserve_for = self._clock(), 2 * self._patience
            if self._reserved is hold:
                self._reserved = None
            if not self._round_refused:
                self._grow(hold)
        self._round.discard(waiter)

    def no_verdict(self, waiter: W) -> None:
        self._round.discard(waiter)

    def pod_ended(self) -> None:
        if self._holds:
            self._credits.append(self._clock() + _CREDIT_LIFE)

    def release(self, *, pods_alive: bool) -> list[W]:
        """The waiters that should be tried now."""
        if self._round:
            return []
        now = self._clock()
        while self._credits and self._credits[0] <= now:
            self._credits.popleft()
        self._holds = {shape: hold for shape, hold in self._holds.items() if hold.parked.first()}
        self._review_reservation(now, can_drain=pods_alive or bool(self._credits))
        passing = [] if self._reserved else self._bystanders.take()
        candidates = [self._reserved] if self._reserved else self._holds.values()
        due = [h for h in candidates if now >= h.probe_at or (self._credits and now >= h.credit_at)]
        if not due or now < self._paused_until:
            return passing
        hold = min(due, key=lambda h: first.rank if (first := h.parked.first()) else (0, 0))
        self._round_on_credit, self._round_refused = bool(self._credits) and hold.probe_size == 1, False
        size = min(hold.credit_size, len(self._credits)) if self._round_on_credit else hold.probe_size
        released = hold.parked.take(size)
        self._round = set(released)
        return passing + released

    def purge(self) -> None:
        for parking in (self._bystanders, *(hold.parked for hold in self._holds.values())):
            parking.purge()

    def _grow(self, hold: _Hold[W]) -> None:
        """One more for each that got in, which doubles the round."""
        now = self._clock()
        hold.refusals, hold.credit_at = 0, now
        if self._round_on_credit:
            hold.credit_size = min(hold.credit_size + 1, _LARGEST_ROUND)
            # Now and then, see if the ended pods left more room than one pod each.
            hold.probe_at = now + _FIRST_PROBE
        else:
            hold.probe_size = min(hold.probe_size + 1, _LARGEST_ROUND)
            hold.probe_at = now

    def _review_reservation(self, now: float, *, can_drain: bool) -> None:
        """Stop other shapes for a while when they keep taking the room that a held one needs."""
        if hold := self._reserved:
            if now >= self._reserved_until or not can_drain or hold.parked.first() is None:
                # The room may be another tenant's. Let the others through, and wait longer next time.
                hold.admitted_at, hold.overtaken, self._reserved = now, False, None
                hold.reserve_for *= 2
        elif can_drain:
            starved = [h for h in self._holds.values() if h.overtaken and now - h.admitted_at >= self._patience]
            if starved:
                self._reserved = min(starved, key=lambda h: h.admitted_at)
                self._reserved_until = now + self._reserved.reserve_for
