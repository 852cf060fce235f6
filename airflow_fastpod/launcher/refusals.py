"""Sorts the API server's answers to a create. Only a full quota says anything about other pods."""

from __future__ import annotations

import re
from enum import Enum, auto

from airflow_fastpod.launcher.api import Reply
from airflow_fastpod.quantities import millis

# Anchored, because a webhook's denial can say anything at all.
_FORBIDDEN = r'pods "[^"]*" is forbidden: '
_QUOTA = re.compile(
    _FORBIDDEN + r"(?P<reason>exceeded quota: \S+, requested: (?P<asked>\S+), used: \S*, limited: (?P<limits>\S+))"
)
_QUOTA_NOT_COUNTED = re.compile(_FORBIDDEN + "status unknown for quota")


class Refusal(Enum):
    PASSING = auto()
    NAME_TAKEN = auto()
    QUOTA_FULL = auto()
    NEVER_FITS = auto()
    FINAL = auto()


def classify(reply: Reply) -> tuple[Refusal, str]:
    """The kind of refusal, and the server's message. A quota's message comes without the pod's name."""
    status = reply.details
    if reply.status == 409 and status.reason == "AlreadyExists":
        return Refusal.NAME_TAKEN, status.message
    if reply.status == 403 and (quota := _QUOTA.match(status.message)):
        limits = _amounts(quota["limits"])
        hopeless = any(asked > limits.get(name, asked) for name, asked in _amounts(quota["asked"]).items())
        return Refusal.NEVER_FITS if hopeless else Refusal.QUOTA_FULL, quota["reason"]
    if reply.passing or reply.status in (409, 410) or _QUOTA_NOT_COUNTED.match(status.message):
        return Refusal.PASSING, status.message
    return Refusal.FINAL, status.message


def _amounts(listing: str) -> dict[str, int]:
    pairs = (item.partition("=") for item in listing.split(","))
    try:
        return {name: millis(amount) for name, _, amount in pairs}
    except ValueError:
        return {}
