"""Keeps tokens and env values out of text that others wrote: a webhook's denial, a hook's exception."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "***"
_JWT = re.compile(r"eyJ[\w-]{4,}(?:\.[\w-]*){0,2}")
# Shorter values ("1", "on") turn up in any sentence by chance, so they are hidden only inside quotes.
_SHORTEST_BARE_SECRET = 4
_LONGEST_MESSAGE = 2000


def redact(text: str, pod: Any = None) -> str:
    """`text` without any token, and without the env values and arguments of `pod` (in wire form)."""
    for secret in sorted(set(_secrets(pod)), key=len, reverse=True):
        for spelling in (json.dumps(secret)[1:-1], repr(secret)[1:-1], secret):
            if len(secret) >= _SHORTEST_BARE_SECRET:
                text = text.replace(spelling, HIDDEN)
            else:
                text = text.replace(f'"{spelling}"', f'"{HIDDEN}"').replace(f"'{spelling}'", f"'{HIDDEN}'")
    # One line, so that nobody's text can forge a log entry. PostgreSQL refuses NUL.
    return " ".join(_JWT.sub(HIDDEN, text).replace("\0", " ").split())[:_LONGEST_MESSAGE]


def explain(error: BaseException, pod: Any = None) -> str:
    """An exception as one line that is safe to log."""
    details = getattr(error, "errors", None)
    if type(error).__name__ == "ValidationError" and callable(details):
        # Pydantic's own message quotes the value that it refused.
        return redact("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in details()), pod)
    return redact(f"{type(error).__name__}: {error}", pod)


def _secrets(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _secrets(item)
    elif isinstance(node, dict):
        for key, child in node.items():
            if key == "env" and isinstance(child, list):
                yield from (str(v["value"]) for v in child if isinstance(v, dict) and v.get("value"))
            elif key == "args" and isinstance(child, list):
                yield from (arg for arg in child if isinstance(arg, str) and '"token"' in arg)
            else:
                yield from _secrets(child)
