"""Jittered back-off, so that calls which failed together do not come back together."""

from __future__ import annotations

import random


def backoff(failures: int, first: float, cap: float) -> float:
    """A delay that doubles with each failure up to `cap`, of which the upper half is drawn at random."""
    return min(first * 2.0 ** min(max(failures - 1, 0), 20), cap) * random.uniform(0.5, 1)
