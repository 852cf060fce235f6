"""Copies the Kubernetes client's models, and converts them to wire form: the JSON-like data that the API takes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from airflow_fastpod import compat

Wire = dict[str, Any]
T = TypeVar("T")

_SCALARS = frozenset({str, int, bool, float, type(None)})
_NOTHING_KNOWN: Mapping[int, Any] = {}


def clone(value: T) -> T:
    """Return a deep copy, several times quicker than `copy.deepcopy`."""
    original: Any = value
    kind: Any = type(original)
    result: Any
    if kind in _SCALARS:
        return value
    if kind is list:
        result = [clone(item) for item in original]
    elif kind is dict:
        result = {key: clone(item) for key, item in original.items()}
    elif hasattr(kind, "attribute_map"):
        result = compat.shallow_copy(original)
        stored = result.__dict__
        for key in compat.stored_fields(kind):
            if type(item := stored[key]) not in _SCALARS:
                stored[key] = clone(item)
    else:
        result = copy.deepcopy(original)
    return result  # type: ignore[no-any-return]


def to_wire(value: Any, known: Mapping[int, Any] = _NOTHING_KNOWN) -> Any:
    """Return what the client would send for `value`. Parts whose `id` is in `known` are taken from it, not copied."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if (ready := known.get(id(value))) is not None:
        return ready
    if kind is list:
        return [to_wire(item, known) for item in value]
    if kind is dict:
        return {key: to_wire(item, known) for key, item in value.items()}
    if not hasattr(kind, "attribute_map"):
        return compat.sanitize(value)
    names = compat.stored_fields(kind)
    return {
        names[key][1]: item if type(item) is str else to_wire(item, known)
        for key, item in value.__dict__.items()
        if item is not None and key in names
    }


def wire_forms(model: Any) -> dict[int, Any]:
    """Return the wire form of each model inside `model`, by `id`. It is valid while `model` lives unchanged."""
    known: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if type(value) is list:
            for item in value:
                visit(item)
        elif hasattr(type(value), "attribute_map"):
            for item in value.__dict__.values():
                visit(item)
            known[id(value)] = to_wire(value, known)

    visit(model)
    return known
