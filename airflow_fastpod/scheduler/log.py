"""The executor's log. Every text is cleaned on its way out, and nothing here raises."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cachetools import TTLCache

from airflow_fastpod.redaction import explain, redact, safe_traceback

_REPEAT_SECONDS = 300


class Log:
    def __init__(self, get_logger: Callable[[], Any]) -> None:
        self.on_error: Callable[[], None] = lambda: None
        self._get_logger = get_logger
        self._recent_topics: TTLCache[object, None] = TTLCache(1000, _REPEAT_SECONDS)

    def debug(self, text: str) -> None:
        self._write("debug", text)

    def info(self, text: str) -> None:
        self._write("info", text)

    def warn(self, text: str, traceback: str = "") -> None:
        self._write("warning", text, traceback)

    def warn_rarely(self, topic: object, text: str, traceback: str = "") -> None:
        if topic not in self._recent_topics:
            self._recent_topics[topic] = None
            self.warn(text, traceback)

    @contextlib.contextmanager
    def catching(self, what: str) -> Iterator[None]:
        """Log any exception of the block instead of raising it, which would end the scheduler."""
        try:
            yield
        except Exception as error:
            self.error(what, error)

    def error(self, what: str, error: Exception) -> None:
        self.on_error()
        # Not `exc_info`: Airflow's log renderers can print local variables, and so tokens.
        text = f"{what} failed. {explain(getattr(error, 'orig', None) or error)}"
        self.warn_rarely((what, type(error)), text, safe_traceback(error))

    def _write(self, level: str, text: str, traceback: str = "") -> None:
        with contextlib.suppress(Exception):
            getattr(self._get_logger(), level)("%s", f"{redact(text)}\n{traceback}" if traceback else redact(text))
