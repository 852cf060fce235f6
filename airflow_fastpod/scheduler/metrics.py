"""Sends stock's metrics under stock's names, and ours under `fastpod.`. A back end that fails stops nothing else."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from airflow_fastpod import compat
from airflow_fastpod.lifecycle.records import Launch
from airflow_fastpod.protocol import LauncherMetrics
from airflow_fastpod.redaction import explain
from airflow_fastpod.scheduler.log import Log

_STOCK_NAMES = {"POST": "pod_creation", "DELETE": "pod_deletion", "PATCH": "pod_patching"}


class _GuardedStats:
    def __init__(self, log: Log) -> None:
        self._stats = compat.stats()
        self._log = log

    def incr(self, name: str, amount: int, **tags: Any) -> None:
        self._send(self._stats.incr, name, amount, tags)

    def gauge(self, name: str, value: float, **tags: Any) -> None:
        self._send(self._stats.gauge, name, value, tags)

    def timing(self, name: str, duration: timedelta, **tags: Any) -> None:
        self._send(self._stats.timing, name, duration, tags)

    def _send(self, method: Any, name: str, value: object, tags: dict[str, Any]) -> None:
        try:
            method(name, value, **tags)
        except Exception as error:
            self._log.warn_rarely("metrics", f"Metrics cannot be sent. {explain(error)}")


class Metrics:
    def __init__(self, team: str | None, log: Log) -> None:
        self._stats = _GuardedStats(log)
        self._tags = {"team_name": team} if team else {}
        self._gauges_due = -math.inf

    def count(self, name: str, amount: int = 1) -> None:
        self._stats.incr(f"fastpod.{name}", amount, tags=self._tags)

    def record_adoption(self, seconds: float) -> None:
        self._stats.timing(
            "kubernetes_executor.adopt_task_instances.duration", timedelta(seconds=seconds), tags=self._tags
        )

    def record_batch(self, size: int, seconds: float) -> None:
        self._stats.timing("kubernetes_executor.pod_creation_batch_duration", timedelta(seconds=seconds))
        self._stats.gauge("kubernetes_executor.pod_creation_batch_size", size)

    def record_launcher(self, report: LauncherMetrics) -> None:
        statuses: Counter[tuple[str, str]] = Counter()
        for method, status, seconds in report.calls:
            name = f"kubernetes_executor.{_STOCK_NAMES[method]}"
            self._stats.timing(name, timedelta(seconds=seconds), tags=self._tags)
            statuses[name, "200" if 200 <= status < 300 else str(status or "error")] += 1
        for (name, label), amount in statuses.items():
            self._stats.incr(f"{name}_status", amount, tags={"status": label, **self._tags})
        for name, amount in report.counters.items():
            self.count(name, amount)
        for name, value in report.gauges.items():
            self._stats.gauge(f"fastpod.{name}", value, tags=self._tags)

    def record_launches(self, launches: Collection[Launch], now: float) -> None:
        if now < self._gauges_due:
            return
        self._gauges_due = now + min(max(len(launches) / 1000, 0.5), 10)  # each time costs a pass over them all
        held = [launch.begins_at for launch in launches if launch.pod is None and launch.wait_is_lasting]
        self._stats.gauge("fastpod.equivalence.held_tasks", len(held), tags=self._tags)
        self._stats.gauge(
            "fastpod.equivalence.oldest_wait_seconds", round(now - min(held, default=now)), tags=self._tags
        )
