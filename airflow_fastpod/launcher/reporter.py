"""Gathers the launcher's reports, warnings and metrics, and sends them in batches."""

from __future__ import annotations

import asyncio
import time
from collections import Counter

from airflow_fastpod.messages import Notice, Report, Tally, Unauthorized, frame

# Each batch wakes a thread in the scheduler, which then competes for its interpreter lock.
_BATCH_SECONDS = 0.02
_NOTICE_SECONDS = 30
_IDLE_TALLY_SECONDS = 10
_MAX_TIMED_CALLS = 10_000


class Reporter:
    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self.counters: Counter[str] = Counter()
        self._transport = transport
        self._batch: list[Report] = []
        self._calls: list[tuple[str, int, float]] = []
        self._gauges: dict[str, float] = {}
        self._quiet_until: dict[str, float] = {}

    def send(self, report: Report) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._batch.append(report)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch and not self._transport.is_closing():
            self._transport.write(frame(batch))

    def warn(self, topic: str, text: str) -> None:
        """An outage fails thousands of calls alike, so each topic is told only now and then."""
        if self._is_due(topic, _NOTICE_SECONDS):
            self.send(Notice(text))

    def observe_call(self, method: str, status: int, seconds: float) -> None:
        if status == 401 and self._is_due("credentials", 1):
            self.send(Unauthorized())
        if method != "GET" and len(self._calls) < _MAX_TIMED_CALLS:
            self._calls.append((method, status, seconds))

    def send_tally(self, gauges: dict[str, float]) -> None:
        if self._transport.get_write_buffer_size():
            return  # the scheduler is not reading, and tallies must not pile up
        # An idle launcher still reports now and then, which shows the scheduler that it is alive.
        if self._calls or self.counters or gauges != self._gauges or self._is_due("tally", _IDLE_TALLY_SECONDS):
            self.send(Tally(self._calls, dict(self.counters), gauges))
            self._calls, self._gauges = [], gauges
            self.counters.clear()

    def _is_due(self, topic: str, period: float) -> bool:
        now = time.monotonic()
        if now < self._quiet_until.get(topic, now):
            return False
        self._quiet_until[topic] = now + period
        return True
