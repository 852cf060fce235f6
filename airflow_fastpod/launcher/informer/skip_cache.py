"""The completed-task skip cache: the UIDs of the pods whose end has been reported.

A UID names one pod for ever, so a later launch under the same task key is never mistaken for it. An entry that is
lost costs one needless report.
"""

from __future__ import annotations

from collections import Counter

from cachetools import TTLCache

from airflow_fastpod.launcher.tasks import Clock

# Events for a pod stop once it is deleted or marked, which takes seconds unless clean-up has fallen behind.
MAX_PODS = 10_000
MAX_SECONDS = 600


class SkipCache:
    def __init__(self, counters: Counter[str], *, enabled: bool, clock: Clock) -> None:
        self._counters = counters
        self._enabled = enabled
        self._is_cleaned_up: TTLCache[str, bool] = TTLCache(MAX_PODS, MAX_SECONDS, clock)

    def __len__(self) -> int:
        return len(self._is_cleaned_up)

    def __contains__(self, uid: str) -> bool:
        return uid in self._is_cleaned_up

    def add(self, uid: str, *, cleaned_up: bool = False) -> None:
        if self._enabled:
            self._is_cleaned_up[uid] = cleaned_up

    def discard(self, uid: str) -> None:
        self._is_cleaned_up.pop(uid, None)

    def was_cleaned_up(self, uid: str) -> bool:
        return self._is_cleaned_up.get(uid, False)

    def skips(self, uid: str) -> bool:
        hit = uid in self._is_cleaned_up
        if self._enabled:
            self._counters["skip_cache.hits" if hit else "skip_cache.misses"] += 1
        return hit
