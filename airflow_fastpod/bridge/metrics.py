"""Stock's metrics under stock's names, and ours under `fastpod.`."""

from __future__ import annotations

from collections import Counter
from datetime import timedelta
from typing import Any

from airflow_fastpod import compat
from airflow_fastpod.messages import Tally

_STOCK_NAMES = {"POST": "pod_creation", "DELETE": "pod_deletion", "PATCH": "pod_patching"}


class Metrics:
    def __init__(self, team: str | None) -> None:
        self._stats = compat.stats()
        self._tags = {"team_name": team} if team else {}

    def count(self, name: str, amount: int = 1) -> None:
        self._stats.incr(f"fastpod.{name}", amount, tags=self._tags)

    def adoption_timer(self) -> Any:
        return self._stats.timer("kubernetes_executor.adopt_task_instances.duration", tags=self._tags)

    def batch_built(self, size: int, seconds: float) -> None:
        self._stats.timing("kubernetes_executor.pod_creation_batch_duration", timedelta(seconds=seconds))
        self._stats.gauge("kubernetes_executor.pod_creation_batch_size", size)

    def tally(self, tally: Tally) -> None:
        statuses: Counter[tuple[str, str]] = Counter()
        for method, status, seconds in tally.calls:
            name = f"kubernetes_executor.{_STOCK_NAMES[method]}"
            self._stats.timing(name, timedelta(seconds=seconds), tags=self._tags)
            statuses[name, "200" if 200 <= status < 300 else str(status or "error")] += 1
        for (name, label), amount in statuses.items():
            self._stats.incr(f"{name}_status", amount, tags={"status": label, **self._tags})
        for name, amount in tally.counters.items():
            self.count(name, amount)
        for name, value in tally.gauges.items():
            self._stats.gauge(f"fastpod.{name}", value, tags=self._tags)
