"""The shapes of an operator benchmark: given, built in, or from a YAML, JSON or CSV file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...errors import Infeasible, RequestError, nearest
from ...settings.shapes import as_shape, show_shape
from ...settings.user_code import op_parameters
from ...settings.yaml_files import LOADER, as_yaml, cannot_read, check_limits, read_data
from ...workloads.ops.base import Shape
from ...workloads.ops.specs import FileOpSpec
from ...workloads.userfiles import user_path
from .config import OperatorConfig
from .shape_table import ShapeRow, dtype_named, read_table

# A shape, and the dtype that a table gives it.
SizedInputs = tuple[Shape | None, str | None]


def choose_shapes(config: OperatorConfig) -> tuple[list[SizedInputs], list[str]]:
    """The shapes without repeats, and notes on what a file held that was left out."""
    op, notes = config.op, list[str]()
    if config.shapes is not None and config.shapes_file is not None:
        raise RequestError("Give shapes or shapes_file, not both.")
    asked = config.shapes is not None or config.shapes_file is not None
    if isinstance(op, FileOpSpec):
        needs = op_parameters(op).get("shape")
        if asked and needs is None and "*" not in op_parameters(op):
            raise RequestError(f"{op.path} does not take `shape`, so shapes would have no effect.")
        if not asked and needs:
            raise RequestError(f"{op.path} takes `shape`. Give shapes=[[...]] or shapes_file.")
        if not asked:
            return [(None, None)], notes
    if config.shapes is not None:
        rows, source = list(map(ShapeRow, config.shapes)), "shapes"
    elif config.shapes_file is not None:
        rows, source = _from_file(config, user_path(config.shapes_file), notes)
    else:
        more = op.layout.more if config.level == "comprehensive" else ()
        rows, source = list(map(ShapeRow, (*op.layout.core, *more))), f"level={config.level}"

    fitted = []
    for number, (shape, dtype) in enumerate(rows, start=1):
        own = op.layout.fit(shape)
        misfit = f"its dimensions are {op.layout.dims}" if own is None else op.misfit(own)
        if own is not None and misfit is None:
            fitted.append((own, dtype))
            continue
        text = f"{op.name} cannot take {show_shape(shape)} from {source}: {misfit}."
        if config.shapes is not None or (not fitted and number == len(rows)):
            raise Infeasible(text)
        notes.append(text)
    kept = set(_filtered(list(dict.fromkeys(shape for shape, _ in fitted)), config))
    return [own for own in dict.fromkeys(fitted) if own[0] in kept], list(dict.fromkeys(notes))


def _from_file(config: OperatorConfig, path: Path, notes: list[str]) -> tuple[list[ShapeRow], str]:
    op = config.op
    entries = read_entries(path, op.layout.names)
    own = [op.entry_name, op.name or op.family]
    backward = [f"{name}_backward" for name in own]
    # FlagGems times the backward alone.
    names = [*(backward if config.phase == "backward" else ()), *own, op.family, *op.layout.entries]
    name, entry = look_up(entries, names, path)
    source = str(path) if list(entries) == ["default"] else f"the entry {name} of {path}"

    if entry.errors or not entry.shapes:
        raise RequestError(f"Cannot use {source}: {(entry.errors or entry.nested)[0]}.")
    if len(entries) > 1:
        notes.append(f"The shapes are from {source}.")
    if odd := [other for other, rows in entries.items() if rows.errors or rows.nested]:
        notes.append(f"Entries with rows that are not shapes are left out: {', '.join(odd)}.")
    others = {other.lower() for other in backward} - {name.lower()}
    if passed := [other for other in entries if other.lower() in others]:
        notes.append(f"The entry {passed[0]} is for phase=backward.")
    if entry.ignored:
        notes.append(f"Not read from {path}: {'; '.join(entry.ignored)}.")
    return _with_dtypes(config, entry, source, notes), source


def _with_dtypes(
    config: OperatorConfig, entry: "ShapeList", source: str, notes: list[str]
) -> list[ShapeRow]:
    """Each shape with the dtype of its row, unless the dtypes are settled otherwise."""
    op = config.op
    fixed = isinstance(op, FileOpSpec) and not op_parameters(op).keys() & {"dtype", "*"}
    if not any(entry.dtypes) or config.dtypes or fixed:
        if any(entry.dtypes):
            why = "dtypes is given" if config.dtypes else "the operator takes no dtype"
            notes.append(f"The dtype column of {source} has no effect, since {why}.")
        return list(map(ShapeRow, entry.shapes))
    known = {cell: dtype_named(cell) if cell else None for cell in dict.fromkeys(entry.dtypes)}
    unknown = [cell for cell, dtype in known.items() if cell and dtype is None]
    pairs = zip(entry.shapes, entry.dtypes, strict=True)
    rows = [ShapeRow(shape, known[cell]) for shape, cell in pairs if cell not in unknown]
    cause = f"{op.name} cannot take the dtype {' or '.join(map(str, unknown))}"
    if not rows:
        raise RequestError(f"{cause} of {source}. Give dtypes=[...] to run its shapes in others.")
    if unknown:
        notes.append(f"{cause}, so those rows of {source} are left out.")
    return rows


def _filtered(shapes: list[Shape], config: OperatorConfig) -> list[Shape]:
    kept = [
        shape
        for shape in shapes
        if (config.ndim is None or len(shape) in config.ndim)
        and (config.min_elements or 0) <= math.prod(shape) <= (config.max_elements or math.inf)
    ]
    if not kept:
        raise RequestError(f"ndim, min_elements and max_elements drop all {len(shapes)} shapes.")
    count = min(len(kept), config.max_shapes or len(kept))
    return [kept[round(index * (len(kept) - 1) / max(1, count - 1))] for index in range(count)]


DEFAULT_ENTRIES = ("default", "Benchmark")


@dataclass(frozen=True)
class ShapeList:
    """The shapes under one name, and why any row of it is not a shape."""

    shapes: tuple[Shape, ...]
    errors: tuple[str, ...] = ()
    # A row that holds lists is another operator's arguments, and no mistake.
    nested: tuple[str, ...] = ()
    # Of a table: each shape's dtype as it is written there, and what was not read.
    dtypes: tuple[str | None, ...] = ()
    ignored: tuple[str, ...] = ()


def read_entries(path: Path, dims: Sequence[str] = ()) -> dict[str, ShapeList]:
    """A file that is only a list of shapes has the one entry `default`. `dims` orders columns."""
    text = read_data(path, "shapes_file")
    try:
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            text = as_yaml(text)
            check_limits(text, numbers=True)
            return _entries(yaml.load(text, LOADER))
        table = read_table(text, dims)
        return {
            name: ShapeList(
                tuple(row.shape for row in rows),
                dtypes=tuple(row.dtype for row in rows),
                ignored=tuple(table.ignored),
            )
            for name, rows in table.rows.items()
        }
    except (ValueError, yaml.YAMLError) as error:
        raise cannot_read(path, error) from None


def look_up(
    entries: Mapping[str, ShapeList], names: Sequence[str], path: Path
) -> tuple[str, ShapeList]:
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


def _entries(document: Any) -> dict[str, ShapeList]:
    if isinstance(document, list) or _listed(document) is not None:
        return {"default": _entry(document)}
    if not isinstance(document, dict):
        raise ValueError(f"it is {'empty' if document is None else 'neither a list nor a mapping'}")
    return {str(name): _entry(node) for name, node in document.items()}


def _listed(node: Any) -> Any:
    keys = {str(key).strip().lower(): key for key in node} if isinstance(node, dict) else {}
    return node[keys["shapes"]] if "shapes" in keys else None


def _entry(node: Any) -> ShapeList:
    rows = node if isinstance(node, list) else _listed(node)
    if not isinstance(rows, list) or not rows:
        return ShapeList((), ("it has no list of `shapes`",))
    if len(rows) > 1 and all(type(row) is int for row in rows):
        return ShapeList((), ("bare numbers may be one shape or several; give each its brackets",))
    shapes, errors, nested = [], list[str](), list[str]()
    for number, row in enumerate(rows, start=1):
        try:
            shapes.append(as_shape(row))
        except ValueError as error:
            holds_lists = isinstance(row, list) and any(isinstance(item, list) for item in row)
            (nested if holds_lists else errors).append(f"in shape {number}, {error}")
    return ShapeList(tuple(shapes), tuple(errors), tuple(nested))
