"""Holds back a shape while enough of its pods are marked Unschedulable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

from airflow_fastpod.launcher.parking import Parking, W

# Two go out for each that is placed, so the flow doubles while there is room and stops soon when there is none.
_RELEASED_PER_PLACEMENT = 2
_TRICKLE_SECONDS = 1.0  # in case the pods that went out are refused, and so never placed


@dataclass
class _Shape(Generic[W]):
    unschedulable: set[str] = field(default_factory=set)
    reason: str = ""
    parked: Parking[W] = field(default_factory=Parking)
    parked_since: float = 0
    released_at: float = 0
    allowance: int = 0


class PlacementGate(Generic[W]):
    def __init__(self, cap: int, longest_hold: float, clock: Callable[[], float]) -> None:
        self._cap = cap
        self._longest_hold = longest_hold
        self._clock = clock
        self._shapes: dict[str, _Shape[W]] = {}

    def unschedulable(self, shape: str, uid: str, reason: str) -> None:
        if self._cap:
            record = self._shapes.setdefault(shape, _Shape())
            record.unschedulable.add(uid)
            record.reason = reason

    def placed_or_gone(self, shape: str, uid: str) -> None:
        if record := self._shapes.get(shape):
            record.unschedulable.discard(uid)
            record.allowance += _RELEASED_PER_PLACEMENT

    def hold_back(self, waiter: W) -> str | None:
        """Keep `waiter` and say why, or let it be sent. A released waiter must not be offered again."""
        record = self._shapes.get(waiter.shape)
        if record is None:
            return None
        if record.parked.first() is None:
            if len(record.unschedulable) < self._cap:
                return None
            record.parked_since = record.released_at = self._clock()
        record.parked.add(waiter)
        return f"pods like it are Unschedulable: {record.reason}"

    def release(self) -> list[W]:
        now = self._clock()
        released = []
        for shape, record in list(self._shapes.items()):
            if now - record.parked_since >= self._longest_hold:
                released += record.parked.take()
            elif len(record.unschedulable) < self._cap:
                trickle = int(now - record.released_at >= _TRICKLE_SECONDS)
                if batch := record.parked.take(record.allowance or trickle):
                    record.released_at = now
                    released += batch
            record.allowance = 0
            if not record.unschedulable and record.parked.first() is None:
                del self._shapes[shape]
        return released
