"""Prints the commands' tables, text and JSON."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> Console:
    """Return a console that interprets no markup. Piped output is wide, so that `grep` finds whole rows."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 160
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(content: object, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub("?", str(content)), style=style)


def table(*headers: str, title: str | None = None) -> Table:
    result = Table(box=box.SIMPLE_HEAD, title=title and text(title, "bold"), title_justify="left", pad_edge=False)
    for header in headers:
        result.add_column(text(header), overflow="fold")
    return result


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send stdout to stderr for a while, to keep Airflow's logs and DAG files' prints out of our output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
