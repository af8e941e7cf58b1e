"""Reads a file of shapes: FlagGems' YAML, JSON, or a table."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import RequestError, nearest
from ..records.text import read_text
from ..workloads.ops.base import Shape
from .shapes import as_shape
from .shapetable import read_table

MAX_BYTES = 2**20
MAX_DEPTH = 16
# With every alias replaced by what it stands for.
MAX_VALUES = 500_000
DEFAULT_ENTRIES = ("default", "Benchmark")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Entry:
    """The shapes under one name, and why any row of it is not a shape."""

    shapes: tuple[Shape, ...]
    faults: tuple[str, ...] = ()


def read_entries(path: Path, dims: Sequence[str] = ()) -> dict[str, Entry]:
    """A file that is only a list of shapes has the one entry `default`. `dims` orders columns."""
    try:
        if not path.is_file():
            raise RequestError(f"shapes_file {path} is not a file.")
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(
                f"{path} is larger than the {MAX_BYTES // 2**20} MiB that a shape file may be."
            )
        # Fences come along when a file is pasted from a page or a chat.
        text = re.sub("(?m)^```.*", "", read_text(path))
    except OSError as error:
        raise RequestError(f"Cannot read shapes_file {path}: {error.strerror}.") from None
    if "\0" in text:
        raise RequestError(f"{path} is not text. Save it as CSV, YAML or JSON.")
    try:
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            return _entries(_load(text))
        return {name: Entry(tuple(shapes)) for name, shapes in read_table(text, dims).items()}
    except (ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise RequestError(f"Cannot read {path}: {cause.rstrip('.')}.") from None


def look_up(entries: Mapping[str, Entry], names: Sequence[str], path: Path) -> tuple[str, Entry]:
    """The first of `names` that the file has, in any letter case, or else its default."""
    by_lower = {name.lower(): name for name in entries}
    for wanted in (*names, *DEFAULT_ENTRIES):
        if (name := by_lower.get(wanted.lower())) is not None:
            return name, entries[name]
    match = nearest(names[0], entries)
    raise RequestError(
        f"{path} has no shapes for {names[0]}: no entry is called "
        f"{', '.join(dict.fromkeys([*names, *DEFAULT_ENTRIES]))}."
        + (f" It has {match}." if match else "")
    )


def _load(text: str) -> Any:
    """JSON is read as YAML, which also forgives its comments and trailing commas."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")
    _check_limits(yaml.parse(text, _LOADER))
    return yaml.load(text, _LOADER)


@dataclass
class _Open:
    anchor: str | None
    keys: set[str] | None
    values: int = 1
    depth: int = 1
    children: int = 0


def _check_limits(events: Iterator[Any]) -> None:
    """Works on the parser's events, so that nothing is built from a file that is refused."""
    stack = [_Open(None, None, depth=0)]
    anchored: dict[str, tuple[int, int]] = {}
    for event in events:
        line = f"line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(
                _Open(event.anchor, set() if isinstance(event, yaml.MappingStartEvent) else None)
            )
            if len(stack) > MAX_DEPTH + 1:
                raise ValueError(f"{line} is nested more than {MAX_DEPTH} deep")
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            anchor, values, depth = closed.anchor, closed.values, closed.depth
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"{line} refers to *{event.anchor} before that is complete")
            anchor, (values, depth) = None, anchored[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            anchor, values, depth = event.anchor, 1, 0
            # YAML reads 064 as octal, and keeps only the last of two equal keys.
            if event.value[:1] == "0" and event.value[1:].isdigit():
                raise ValueError(f"{line} has {event.value}, with a leading zero")
            if (keys := stack[-1].keys) is not None and stack[-1].children % 2 == 0:
                if event.value in keys and event.value != "<<":
                    raise ValueError(f"{line} repeats the key {event.value}")
                keys.add(event.value)
        else:
            continue
        if anchor:
            anchored[anchor] = values, depth
        parent = stack[-1]
        parent.values, parent.children = parent.values + values, parent.children + 1
        parent.depth = max(parent.depth, depth + 1)
        if parent.values > MAX_VALUES:
            raise ValueError(f"with its aliases expanded it has more than {MAX_VALUES:,} values")
        if len(stack) - 1 + depth > MAX_DEPTH:
            raise ValueError(f"{line} is nested more than {MAX_DEPTH} deep, aliases included")


def _entries(document: Any) -> dict[str, Entry]:
    if isinstance(document, list) or _listed(document) is not None:
        return {"default": _entry(document)}
    if not isinstance(document, dict):
        raise ValueError(
            "it is empty" if document is None else "it is neither a list nor a mapping"
        )
    return {str(name): _entry(node) for name, node in document.items()}


def _listed(node: Any) -> Any:
    keys = {str(key).strip().lower(): key for key in node} if isinstance(node, dict) else {}
    return node[keys["shapes"]] if "shapes" in keys else None


def _entry(node: Any) -> Entry:
    rows = node if isinstance(node, list) else _listed(node)
    if not isinstance(rows, list) or not rows:
        return Entry((), ("it has no list of `shapes`",))
    if len(rows) > 1 and all(type(row) is int for row in rows):
        return Entry(
            (), ("a list of bare numbers may be one shape or several; give each its brackets",)
        )
    shapes, faults = [], []
    for number, row in enumerate(rows, start=1):
        try:
            shapes.append(as_shape(row))
        except ValueError as error:
            faults.append(f"in shape {number}, {error}")
    return Entry(tuple(shapes), tuple(faults))
