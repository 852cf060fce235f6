"""Holds back the pods of a shape while enough others of that shape are marked Unschedulable."""

from __future__ import annotations

from dataclasses import dataclass, field

from airflow_fastpod.launcher.admission.held import CreateCall, HeldCalls
from airflow_fastpod.launcher.tasks import Clock

# Two go out for each that is placed, so the flow doubles while there is room, and stops soon when there is none.
_RELEASED_PER_PLACEMENT = 2
_TRICKLE_SECONDS = 1.0  # in case the pods that went out are refused, and so are never placed


@dataclass
class _Shape:
    unschedulable: set[str] = field(default_factory=set)
    reason: str = ""
    calls: HeldCalls = field(default_factory=HeldCalls)
    held_since: float = 0
    released_at: float = 0
    allowance: int = 0


class UnschedulableShapes:
    def __init__(self, cap: int, longest_hold: float, clock: Clock) -> None:
        self._cap = cap
        self._longest_hold = longest_hold
        self._clock = clock
        self._shapes: dict[str, _Shape] = {}

    def unschedulable(self, shape: str, uid: str, reason: str) -> None:
        if self._cap:
            record = self._shapes.setdefault(shape, _Shape())
            record.unschedulable.add(uid)
            record.reason = reason

    def placed_or_gone(self, shape: str, uid: str) -> None:
        if record := self._shapes.get(shape):
            record.unschedulable.discard(uid)
            record.allowance += _RELEASED_PER_PLACEMENT

    def hold_back(self, call: CreateCall) -> str | None:
        """Hold the call and return why, or return None if it may be sent. Do not offer a released call again."""
        record = self._shapes.get(call.shape)
        if record is None:
            return None
        if record.calls.first() is None:
            if len(record.unschedulable) < self._cap:
                return None
            record.held_since = record.released_at = self._clock()
        record.calls.add(call)
        return f"pods of the same shape are {record.reason}"

    def release(self) -> list[CreateCall]:
        """Return the calls that should be tried now."""
        now, released = self._clock(), []
        for shape, record in list(self._shapes.items()):
            if now - record.held_since >= self._longest_hold:
                released += record.calls.take()
            elif len(record.unschedulable) < self._cap:
                trickle = int(now - record.released_at >= _TRICKLE_SECONDS)
                if batch := record.calls.take(record.allowance or trickle):
                    record.released_at = now
                    released += batch
            record.allowance = 0
            if not record.unschedulable and record.calls.first() is None:
                del self._shapes[shape]
        return released
