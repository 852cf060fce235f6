"""A create that the equivalence cache can hold back, and a queue of such creates in priority order."""

from __future__ import annotations

import heapq

from airflow_fastpod.launcher.work_queue import Call
from airflow_fastpod.protocol import Create
from airflow_fastpod.waits import Wait


class CreateCall(Call):
    needs_permit = gives_task_a_pod = True

    def __init__(self, command: Create) -> None:
        super().__init__(f"Creating a pod in {command.namespace}", command.group, command.priority)
        self.command = command
        self.shape = command.shape
        self.is_over = False  # it needs no further call, and is skipped wherever it still waits
        self.may_be_unschedulable = not command.placed_alone
        self.wait: Wait | None = None  # as last reported to the scheduler


class HeldCalls:
    def __init__(self) -> None:
        self._heap: list[CreateCall] = []

    def add(self, call: CreateCall) -> None:
        heapq.heappush(self._heap, call)

    def first(self) -> CreateCall | None:
        while self._heap and self._heap[0].is_over:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def take(self, most: int | None = None) -> list[CreateCall]:
        taken: list[CreateCall] = []
        while len(taken) != most and self.first():
            taken.append(heapq.heappop(self._heap))
        return taken

    def drop_finished(self) -> None:
        self._heap = sorted(call for call in self._heap if not call.is_over)
