"""Where held launches wait, in priority order."""

from __future__ import annotations

import heapq
from typing import Any, Generic, Protocol, TypeVar


class Waiter(Protocol):
    shape: str
    rank: tuple[int, int]
    over: bool  # cancelled or expired while it waited

    def __lt__(self, other: Any) -> bool: ...


W = TypeVar("W", bound=Waiter)


class Parking(Generic[W]):
    def __init__(self) -> None:
        self._heap: list[W] = []

    def add(self, waiter: W) -> None:
        heapq.heappush(self._heap, waiter)

    def first(self) -> W | None:
        while self._heap and self._heap[0].over:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def take(self, most: int | None = None) -> list[W]:
        taken: list[W] = []
        while len(taken) != most and self.first():
            taken.append(heapq.heappop(self._heap))
        return taken

    def purge(self) -> None:
        self._heap = sorted(waiter for waiter in self._heap if not waiter.over)
