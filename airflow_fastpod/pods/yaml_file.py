"""Reads a template file as people save it, up to its YAML node tree, within fixed limits."""

from __future__ import annotations

import codecs
import stat
from pathlib import Path

import yaml

from airflow_fastpod.errors import TemplateError

MAX_BYTES = 1024 * 1024
# Pods nest about ten deep. libyaml builds the tree by recursion in C, where an overflow ends the process.
_MAX_DEPTH = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
NULL_TAG = "tag:yaml.org,2002:null"
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_bytes(path: str) -> bytes:
    try:
        mode = Path(path).stat().st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would hang the scheduler
            raise TemplateError(path, "it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise TemplateError(path, "the file does not exist") from None
    except (OSError, ValueError) as error:
        raise TemplateError(path, f"cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_BYTES:
        raise TemplateError(path, "the file is larger than 1 MiB")
    return content


def parse(path: str, content: bytes) -> yaml.Node | None:
    """The file's one document, or None if it has none."""
    text = _decode(path, content)
    try:
        _check_limits(path, text)
        documents = [node for node in yaml.compose_all(text, _LOADER) if node.tag != NULL_TAG]
    except yaml.MarkedYAMLError as error:
        # Not str(error), which may quote the line, and so an env value.
        line = error.problem_mark.line + 1 if error.problem_mark else None
        start = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise TemplateError(path, f"not valid YAML: {error.problem}{start}", line) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise TemplateError(path, f"not valid YAML: {error.reason}", line) from None
    if len(documents) > 1:
        raise TemplateError(path, "a second document starts here; keep one pod a file", line_of(documents[1]))
    return documents[0] if documents else None


def line_of(item: yaml.Node | yaml.Event) -> int:
    return int(item.start_mark.line) + 1 if item.start_mark else 1


def _decode(path: str, content: bytes) -> str:
    encoding = next((name for marks, name in _ENCODINGS if content.startswith(marks)), "utf-8-sig")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise TemplateError(path, "the text is neither UTF-8 nor UTF-16; save it as UTF-8", line) from None


def _check_limits(path: str, text: str) -> None:
    """Measure the document as it would be with every alias written out, without writing any out."""
    size = 0
    anchor_sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise TemplateError(path, f"anchor {event.anchor!r} contains itself", line_of(event))
            size += anchor_sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value) + 1
            size += len(event.value) + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size_before = unclosed.pop()
            anchor_sizes[anchor] = size - size_before
        if size > MAX_BYTES:
            raise TemplateError(path, "its anchors expand to more than 1 MiB", line_of(event))
        if len(unclosed) > _MAX_DEPTH:
            raise TemplateError(path, f"it nests more than {_MAX_DEPTH} levels deep", line_of(event))
