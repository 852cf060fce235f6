"""The completed-task skip cache: pods whose end has been reported, by UID.

A UID names one pod for ever, so a later launch under the same task key is never mistaken for it. An entry
that is lost costs one needless report, which the ledger ignores.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from cachetools import TTLCache

# Events for a pod stop once it is deleted or marked, which takes seconds unless clean-up is backed up.
MAX_PODS = 10_000
MAX_SECONDS = 600


class SkipCache:
    def __init__(self, counters: Counter[str], *, enabled: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._counters = counters
        self._enabled = enabled
        self._uids: TTLCache[str, None] = TTLCache(MAX_PODS, MAX_SECONDS, clock)

    def __len__(self) -> int:
        return len(self._uids)

    def add(self, uid: str) -> None:
        if self._enabled and uid not in self._uids:
            self._uids[uid] = None

    def discard(self, uid: str) -> None:
        self._uids.pop(uid, None)

    def skips(self, uid: str) -> bool:
        hit = uid in self._uids
        if self._enabled:
            self._counters["skip_cache.hits" if hit else "skip_cache.misses"] += 1
        return hit
