"""The life of a launch, as one table. An event with no entry for the current state changes nothing.

That is what makes late, repeated and replayed messages harmless.
"""

from __future__ import annotations

from enum import Enum, auto


class State(Enum):
    QUEUED = auto()  # waits for its task's row to be checked
    BUILDING = auto()
    CREATING = auto()  # the launcher has the order
    CANCELLING = auto()  # withdrawn, but its create may yet yield a pod
    HALTED = auto()  # no pod will be asked for: its token is too old, or its task has started already
    SEEKING = auto()  # adopted before its pod was found
    CLAIMING = auto()  # its pod is being relabelled as ours
    PENDING = auto()
    RUNNING = auto()
    ENDED = auto()  # waits for its task's row, which decides the outcome
    LINGERING = auto()  # the outcome is given, and sidecars still run
    CLEANING = auto()
    CLOSED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and this table is on the hot path


class Event(Enum):
    CONFIRMED = auto()
    BUILT = auto()
    FOUND = auto()
    TOKEN_OLD = auto()
    ROW_STARTED = auto()
    POD_WAITING = auto()
    POD_STARTED = auto()
    OVER = auto()  # the pod ended, vanished or was given up on, or there will be none
    TAKEN = auto()  # another scheduler has the pod
    WITHDRAWN = auto()  # the task no longer wants this launch
    REVOKED = auto()  # the same, and its pod must go even if it runs
    SIDECARS_LEFT = auto()
    DISPOSE = auto()
    NOTHING_LEFT = auto()

    __hash__ = object.__hash__


LIVE = (State.PENDING, State.RUNNING)

S, E = State, Event
_POD_APPEARS = {E.POD_WAITING: S.PENDING, E.POD_STARTED: S.RUNNING, E.OVER: S.ENDED}
_NO_POD_YET = {E.WITHDRAWN: S.CLOSED, E.REVOKED: S.CLOSED}
_TIDY = {E.DISPOSE: S.CLEANING, E.NOTHING_LEFT: S.CLOSED, E.TAKEN: S.CLOSED}

TRANSITIONS: dict[State, dict[Event, State]] = {
    S.QUEUED: {E.CONFIRMED: S.BUILDING, E.TOKEN_OLD: S.HALTED, **_NO_POD_YET},
    S.BUILDING: {E.BUILT: S.CREATING, E.OVER: S.ENDED, **_NO_POD_YET},
    S.CREATING: {
        **_POD_APPEARS,
        E.TOKEN_OLD: S.HALTED,
        E.ROW_STARTED: S.HALTED,
        E.WITHDRAWN: S.CANCELLING,
        E.REVOKED: S.CANCELLING,
    },
    S.CANCELLING: {**_POD_APPEARS, E.NOTHING_LEFT: S.CLOSED},
    S.HALTED: {**_POD_APPEARS, E.WITHDRAWN: S.CANCELLING, E.REVOKED: S.CANCELLING},
    S.SEEKING: {E.FOUND: S.CLAIMING, E.OVER: S.ENDED, **_NO_POD_YET},
    S.CLAIMING: {**_POD_APPEARS, E.TAKEN: S.CLOSED},
    S.PENDING: {E.POD_STARTED: S.RUNNING, E.OVER: S.ENDED, E.TAKEN: S.CLOSED, E.REVOKED: S.CLEANING},
    S.RUNNING: {E.OVER: S.ENDED, E.TAKEN: S.CLOSED, E.REVOKED: S.CLEANING},
    S.ENDED: {E.SIDECARS_LEFT: S.LINGERING, **_TIDY},
    S.LINGERING: _TIDY,
    S.CLEANING: {E.NOTHING_LEFT: S.CLOSED},
    S.CLOSED: {},
}
