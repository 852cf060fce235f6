"""Turns a template's YAML nodes into a pod, led by the client's own field types, with a line for each fault."""

from __future__ import annotations

import contextlib
from functools import cache
from typing import Any

import yaml
from kubernetes.client import V1Pod, models

from airflow_fastpod import compat
from airflow_fastpod.errors import TemplateError, suggest
from airflow_fastpod.pods.models import Wire
from airflow_fastpod.pods.yaml_file import NULL_TAG, line_of
from airflow_fastpod.redaction import explain

_EXPECTED = {"int": "a whole number", "bool": "true or false"}


@cache
def _fields(model_class: Any) -> dict[str, tuple[str, str]]:
    """Each key that the client reads for this model, mapped to the field's wire name and type."""
    by_attribute = {
        name: (wire_name, model_class.openapi_types[name]) for name, wire_name in model_class.attribute_map.items()
    }
    by_wire_name = {field[0]: field for field in by_attribute.values()}
    return {**by_attribute, **by_wire_name} if compat.PYDANTIC_MODELS else by_wire_name


class PodReader:
    def __init__(self, path: str) -> None:
        self.warnings: list[str] = []
        self._path = path
        self._constructor = yaml.constructor.SafeConstructor()
        self._parts: list[tuple[Wire, type, yaml.Node, str]] = []  # innermost first

    def read(self, root: yaml.Node | None) -> V1Pod:
        if root is None:
            self.warnings.append(str(TemplateError(self._path, "the file is empty, so it adds nothing to a pod.")))
            return V1Pod()
        try:
            self._check_is_pod(root)
            wire = self._model(root, V1Pod, "")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            raise TemplateError(self._path, f"not valid YAML: {error.problem}", line) from None
        try:
            return compat.model_from_wire(wire, V1Pod)
        except (ValueError, TypeError):
            raise self._innermost_fault(wire) from None

    def _innermost_fault(self, pod: Wire) -> TemplateError:
        for wire, model_class, node, where in self._parts:
            try:
                compat.model_from_wire(wire, model_class)
            except (ValueError, TypeError) as error:
                cause = explain(error, pod).replace("Input should be a valid string", "is required")
                return self._fault(node, f"in {where or 'the pod'}, {cause}")
        return TemplateError(self._path, "not a valid pod")

    def _fault(self, node: yaml.Node, cause: str) -> TemplateError:
        return TemplateError(self._path, cause, line_of(node))

    def _check_is_pod(self, root: yaml.Node) -> None:
        if not isinstance(root, yaml.MappingNode):
            raise self._fault(root, "not a pod: expected fields such as metadata and spec")
        entries = {key.value: value for key, value in self._entries(root, "the pod")}
        kind = entries.get("kind")
        if isinstance(kind, yaml.ScalarNode) and kind.tag != NULL_TAG and kind.value != "Pod":
            raise self._fault(kind, f"not a pod: its kind is {kind.value[:60]!r}, not 'Pod'")
        if entries and not entries.keys() & _fields(V1Pod).keys():
            raise self._fault(root, "not a pod: it has none of the fields kind, metadata and spec")

    def _entries(self, node: yaml.Node, where: str) -> list[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node, f"{where} must be a mapping of names to values")
        self._constructor.flatten_mapping(node)
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, f"{where} has a key that is not text; is a {{{{ placeholder }}}} left?")
        return list({key.value: (key, value) for key, value in node.value}.values())

    def _model(self, node: yaml.Node, model_class: type, where: str) -> Wire:
        fields = _fields(model_class)
        wire = {}
        for key, value in self._entries(node, where):
            place = f"{where}.{key.value}".lstrip(".")
            if key.value not in fields:
                self._warn_of_unknown(key, place, [wire_name for wire_name, _ in fields.values()])
            elif not _is_blank(value, fields[key.value][1]):
                wire_name, declared = fields[key.value]
                wire[wire_name] = self._value(value, declared, place)
        self._parts.append((wire, model_class, node, where))
        return wire

    def _warn_of_unknown(self, key: yaml.Node, place: str, known: list[str]) -> None:
        # By custom, such keys only hold anchors. The cap keeps a hostile file quick to read.
        if not key.value.startswith(("x-", ".")) and len(self.warnings) < 50:
            cause = f"{place[:200]} is not a pod field, and is ignored.{suggest(key.value[:80], known)}"
            self.warnings.append(str(self._fault(key, cause)))

    def _value(self, node: yaml.Node, declared: str, where: str) -> Any:
        item_type, value_type = compat.collection_type(declared)
        if item_type:
            if not isinstance(node, yaml.SequenceNode):
                raise self._fault(node, f"{where} must be a list")
            items = [(index, item) for index, item in enumerate(node.value) if item.tag != NULL_TAG]
            return [self._value(item, item_type, f"{where}[{index}]") for index, item in items]
        if value_type:
            return {
                key.value: "" if value.tag == NULL_TAG else self._value(value, value_type, f"{where}.{key.value}")
                for key, value in self._entries(node, where)
            }
        if declared[0].isupper():
            return self._model(node, getattr(models, declared), where)
        if declared == "object":
            return self._constructor.construct_object(node, deep=True)
        return self._scalar(node, declared, where)

    def _scalar(self, node: yaml.Node, declared: str, where: str) -> Any:
        if isinstance(node, yaml.ScalarNode):
            if declared not in _EXPECTED:
                return node.value  # as written: 1.10 and 0755 must not pass through a number
            if declared == "bool" and node.value.lower() in self._constructor.bool_values:
                return self._constructor.bool_values[node.value.lower()]
            if declared == "int":
                with contextlib.suppress(ValueError, IndexError):
                    return self._constructor.construct_yaml_int(node)
        raise self._fault(node, f"{where} must be {_EXPECTED.get(declared, 'text')}")


def _is_blank(node: yaml.Node, declared: str) -> bool:
    """Helm writes null, or "", for a value that is not set."""
    return bool(node.tag == NULL_TAG or (node.value == "" and declared != "str"))
