"""Starts the launcher's asyncio tasks, so that none is collected early or dies unseen."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

Clock = Callable[[], float]

_running: set[asyncio.Task[None]] = set()


def spawn(name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run `work` as a named task. An exception that leaves it goes to the event loop's handler at once."""
    task = asyncio.create_task(work, name=name)
    _running.add(task)
    task.add_done_callback(_on_done)
    return task


def _on_done(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": f"{task.get_name()} failed", "exception": error})
