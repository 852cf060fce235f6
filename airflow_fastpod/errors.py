"""Errors whose message is meant for the user, and holds no secret."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class FastPodError(Exception):
    """Commands print these without a traceback."""


class ConfigError(FastPodError, ValueError):
    """A setting that the executor cannot start with."""


class PodBuildError(FastPodError):
    """One task's pod cannot be built."""


class TemplateError(PodBuildError):
    """A pod template cannot be used."""

    def __init__(self, path: str, cause: str, line: int | None = None) -> None:
        super().__init__(f"Pod template {path}{f', line {line}' if line else ''}: {cause}")


def suggest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=likeness)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
