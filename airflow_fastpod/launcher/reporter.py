"""Gathers the launcher's reports, warnings and metrics, and sends them to the scheduler in batches."""

from __future__ import annotations

import asyncio
from collections import Counter

from airflow_fastpod.kube.errors import ApiError
from airflow_fastpod.launcher.tasks import Clock
from airflow_fastpod.protocol import LauncherMetrics, LogWarning, Report, Unauthorized, encode_frame
from airflow_fastpod.redaction import explain, safe_traceback

# Each batch wakes a thread in the scheduler, which then competes for its interpreter lock.
_BATCH_SECONDS = 0.02
_REPEAT_WARNING_SECONDS = 30
_IDLE_METRICS_SECONDS = 10
_MOST_TIMED_CALLS = 10_000


class Reporter:
    def __init__(self, transport: asyncio.WriteTransport, clock: Clock) -> None:
        self.counters: Counter[str] = Counter()
        self._transport = transport
        self._clock = clock
        self._batch: list[Report] = []
        self._calls: list[tuple[str, int, float]] = []
        self._gauges: object = None
        self._quiet_until: dict[str, float] = {}

    def send(self, report: Report) -> None:
        if not self._batch:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._batch.append(report)

    def flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch and not self._transport.is_closing():
            self._transport.write(encode_frame(batch))

    def warn(self, topic: str, text: str, traceback: str = "") -> None:
        """Have the scheduler log a warning. An outage fails thousands of calls alike, so a topic is seldom repeated."""
        if self._is_due(topic, _REPEAT_WARNING_SECONDS):
            self.send(LogWarning(text, traceback))

    def would_warn(self, topic: str) -> bool:
        return self._clock() >= self._quiet_until.get(topic, 0)

    def warn_of_retry(self, what: str, error: Exception) -> None:
        if isinstance(error, ApiError):
            self.warn(f"{what} {error.status}", f"{what} failed with {error}, and will be tried again.")
        else:
            self.warn(what, f"{what} failed, and will be tried again. {explain(error)}", safe_traceback(error))

    def record_reply(self, method: str, status: int, seconds: float) -> None:
        if status == 401 and self._is_due("credentials", 1):
            self.send(Unauthorized())
        if method != "GET" and len(self._calls) < _MOST_TIMED_CALLS:
            self._calls.append((method, status, seconds))

    def send_metrics(self, gauges: dict[str, float], queue_depth: int, watch_heard_at: float) -> None:
        if self._transport.get_write_buffer_size():
            return  # the scheduler is not reading, and metrics must not pile up
        # An idle launcher still reports now and then, which shows the scheduler that it is alive.
        if (
            self._calls
            or self.counters
            or (gauges, queue_depth) != self._gauges
            or self._is_due("metrics", _IDLE_METRICS_SECONDS)
        ):
            self.send(LauncherMetrics(self._calls, dict(self.counters), gauges, queue_depth, watch_heard_at))
            self._calls, self._gauges = [], (gauges, queue_depth)
            self.counters.clear()

    def _is_due(self, topic: str, period: float) -> bool:
        if not self.would_warn(topic):
            return False
        self._quiet_until[topic] = self._clock() + period
        return True
