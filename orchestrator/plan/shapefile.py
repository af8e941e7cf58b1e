"""Reads a file of shapes: FlagGems' YAML, JSON, or a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import RequestError, nearest
from ..workloads.ops.base import Shape
from .datafile import LOADER, as_yaml, cannot_read, check_limits, read_data
from .shapes import as_shape
from .shapetable import read_table

DEFAULT_ENTRIES = ("default", "Benchmark")


@dataclass(frozen=True)
class Entry:
    """The shapes under one name, and why any row of it is not a shape."""

    shapes: tuple[Shape, ...]
    faults: tuple[str, ...] = ()


def read_entries(path: Path, dims: Sequence[str] = ()) -> dict[str, Entry]:
    """A file that is only a list of shapes has the one entry `default`. `dims` orders columns."""
    text = read_data(path, "shapes_file")
    try:
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            text = as_yaml(text)
            check_limits(text, numbers=True)
            return _entries(yaml.load(text, LOADER))
        return {name: Entry(tuple(shapes)) for name, shapes in read_table(text, dims).items()}
    except (ValueError, yaml.YAMLError) as error:
        raise cannot_read(path, error) from None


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
