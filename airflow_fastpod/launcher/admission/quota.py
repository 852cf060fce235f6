"""Holds back the shapes that one namespace's quota has refused, and finds out with few calls when there is room.

Held pods go out in rounds, one round at a time. A round starts for one of two reasons. Either one of our pods has
ended, which makes room for one pod. Or a timer has run out, since others may have made room: then one pod is tried
as a probe, and if it gets in, each further round is twice the last, until a refusal.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

from airflow_fastpod.backoff import backoff
from airflow_fastpod.kube.errors import QuotaError
from airflow_fastpod.launcher.admission.held import CreateCall, HeldCalls
from airflow_fastpod.launcher.tasks import Clock

_FIRST_PROBE, _SLOWEST_PROBE = 0.5, 4.0
# The quota controller frees a pod's share a moment after its end, so a refused replacement is soon tried again.
_FIRST_REPLACEMENT_RETRY, _SLOWEST_REPLACEMENT_RETRY = 0.08, 0.5
_ROOM_LASTS_SECONDS = 2.0
_PAUSE_AFTER_REFUSAL = 0.04  # bounds the refused calls, however many shapes are held
_LARGEST_ROUND = 64


@dataclass(eq=False)
class _Hold:
    refusal: QuotaError
    admitted_at: float
    reserve_for: float
    calls: HeldCalls = field(default_factory=HeldCalls)
    refusals: int = 0
    probe_at: float = 0
    replace_at: float = 0
    probe_size: int = 1
    replacement_size: int = 1
    overtaken: bool = False

    @property
    def rank(self) -> tuple[int, int]:
        return first.rank if (first := self.calls.first()) else (0, 0)


class QuotaHolds:
    def __init__(self, starvation_seconds: float, clock: Clock) -> None:
        self._starvation_seconds = starvation_seconds
        self._clock = clock
        self._holds: dict[str, _Hold] = {}
        self._room_until: deque[float] = deque()  # one entry for each pod of ours that has just ended
        self._round: set[CreateCall] = set()
        self._round_replaces = self._round_refused = False
        self._paused_until = self._reserved_until = -math.inf
        self._reserved: _Hold | None = None
        self._behind_reservation = HeldCalls()

    @property
    def is_idle(self) -> bool:
        return not self._holds and self._behind_reservation.first() is None

    def hold_back(self, call: CreateCall) -> str | None:
        """Hold the call and return why, or return None if it may be sent."""
        if call in self._round and not self._round_refused:
            return None
        self._round.discard(call)
        if hold := self._holds.get(call.shape):
            hold.calls.add(call)
            return hold.refusal.message
        if self._reserved:
            self._behind_reservation.add(call)
            return f"room is being kept for a larger pod that has waited long ({self._reserved.refusal.message})"
        return None

    def refused(self, call: CreateCall, refusal: QuotaError) -> None:
        now, in_round = self._clock(), call in self._round
        hold = self._holds.setdefault(call.shape, _Hold(refusal, now, 2 * self._starvation_seconds))
        hold.refusal = refusal
        hold.calls.add(call)
        self._round.discard(call)
        if hold.refusals and (self._round_refused or not in_round):
            return  # calls that were in flight together count as one refusal
        hold.refusals += 1
        hold.probe_size = hold.replacement_size = 1
        probe_at = now + backoff(hold.refusals, _FIRST_PROBE, _SLOWEST_PROBE)
        replace_at = now + backoff(hold.refusals, _FIRST_REPLACEMENT_RETRY, _SLOWEST_REPLACEMENT_RETRY)
        hold.probe_at, hold.replace_at = probe_at, replace_at
        if in_round:
            self._round_refused, self._paused_until = True, now + _PAUSE_AFTER_REFUSAL
            # The refusal says how much is free, and so answers for every shape that needs more than that.
            for other in self._holds.values():
                if _would_be_refused(other.refusal, refusal):
                    other.probe_at, other.replace_at = probe_at, replace_at

    def admitted(self, call: CreateCall) -> None:
        for shape, other in self._holds.items():
            other.overtaken = shape != call.shape
        hold = self._holds.get(call.shape)
        if hold and call in self._round:
            if self._room_until:
                self._room_until.popleft()
            hold.admitted_at, hold.reserve_for = self._clock(), 2 * self._starvation_seconds
            if self._reserved is hold:
                self._reserved = None
            if not self._round_refused:
                self._grow_round(hold)
        self._round.discard(call)

    def no_verdict(self, call: CreateCall) -> None:
        self._round.discard(call)

    def pod_ended(self) -> None:
        if self._holds:
            self._room_until.append(self._clock() + _ROOM_LASTS_SECONDS)

    def release(self, *, pods_alive: bool) -> list[CreateCall]:
        """Return the calls that should be tried now."""
        if self._round:
            return []
        now = self._clock()
        while self._room_until and self._room_until[0] <= now:
            self._room_until.popleft()
        self._holds = {shape: hold for shape, hold in self._holds.items() if hold.calls.first()}
        self._review_reservation(now, can_drain=pods_alive or bool(self._room_until))
        released = [] if self._reserved else self._behind_reservation.take()
        candidates = [self._reserved] if self._reserved else self._holds.values()
        due = [hold for hold in candidates if now >= hold.probe_at or (self._room_until and now >= hold.replace_at)]
        if not due or now < self._paused_until:
            return released
        # Priority decides, but a shape that has been passed over for a whole second goes first.
        hold = min(due, key=lambda hold: (min(hold.probe_at, now - 1), hold.rank))
        self._round_replaces, self._round_refused = bool(self._room_until) and hold.probe_size == 1, False
        size = min(hold.replacement_size, len(self._room_until)) if self._round_replaces else hold.probe_size
        self._round = set(calls := hold.calls.take(size))
        return released + calls

    def drop_finished(self) -> None:
        for calls in (self._behind_reservation, *(hold.calls for hold in self._holds.values())):
            calls.drop_finished()

    def _grow_round(self, hold: _Hold) -> None:
        """Add one pod to the next round for each that got in, which doubles it."""
        now = self._clock()
        hold.refusals, hold.replace_at = 0, now
        if self._round_replaces:
            hold.replacement_size = min(hold.replacement_size + 1, _LARGEST_ROUND)
            hold.probe_at = now + _FIRST_PROBE  # the ended pods may have left room for more than one pod each
        else:
            hold.probe_size = min(hold.probe_size + 1, _LARGEST_ROUND)
            hold.probe_at = now

    def _review_reservation(self, now: float, *, can_drain: bool) -> None:
        """Stop other shapes for a while when they keep taking the room that a held one needs."""
        if hold := self._reserved:
            if now >= self._reserved_until or not can_drain or hold.calls.first() is None:
                # The room may be another tenant's. Let the others through, and wait longer next time.
                hold.admitted_at, hold.overtaken, self._reserved = now, False, None
                hold.reserve_for *= 2
        elif can_drain:
            since = now - self._starvation_seconds
            if starved := [hold for hold in self._holds.values() if hold.overtaken and hold.admitted_at <= since]:
                self._reserved = min(starved, key=lambda hold: hold.admitted_at)
                self._reserved_until = now + self._reserved.reserve_for


def _would_be_refused(earlier: QuotaError, latest: QuotaError) -> bool:
    """Return whether the pod that met the earlier refusal is too large for what the latest one shows to be free."""
    requested = earlier.requested.items()
    return earlier.quota == latest.quota and any(amount > latest.free.get(name, amount) for name, amount in requested)
