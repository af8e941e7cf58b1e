"""Chooses the shapes of an operator benchmark."""

import math
from collections.abc import Sequence

from ..errors import RequestError, Unfit
from ..workloads.ops.base import Shape
from ..workloads.ops.specs import FileOpSpec, OpSpec
from ..workloads.userfiles import user_path
from .opschema import OpConfig
from .shapefile import look_up, read_entries
from .shapes import show_shape
from .userfile import op_parameters


def choose_shapes(config: OpConfig) -> tuple[list[Shape | None], list[str]]:
    """The shapes without repeats, and notes on what a file held that was left out."""
    op, notes = config.op, list[str]()
    if config.shapes is not None and config.shapes_file is not None:
        raise RequestError("Give shapes or shapes_file, not both.")
    given = config.shapes is not None or config.shapes_file is not None
    if isinstance(op, FileOpSpec):
        needs = op_parameters(op).get("shape")
        if given and needs is None and "*" not in op_parameters(op):
            raise RequestError(
                f"The function in {op.path} does not take `shape`, so shapes cannot be met."
            )
        if not given and needs:
            raise RequestError(
                f"The function in {op.path} takes `shape`. Give shapes=[[...]] or shapes_file."
            )
        if not given:
            return [None], notes
    shapes: Sequence[Shape]
    if config.shapes is not None:
        shapes, source = config.shapes, "shapes"
    elif config.shapes_file is not None:
        shapes, source = _from_file(op, config.shapes_file, notes)
    else:
        more = op.layout.more if config.level == "comprehensive" else ()
        shapes, source = (*op.layout.core, *more), f"level={config.level}"

    fitted = []
    for shape in shapes:
        own = op.layout.fit(shape)
        fault = f"its dimensions are {op.layout.dims}" if own is None else op.misfit(own)
        if own is not None and fault is None:
            fitted.append(own)
            continue
        text = f"{op.name} cannot take {show_shape(shape)} from {source}: {fault}."
        if config.shapes is not None or (not fitted and shape is shapes[-1]):
            raise Unfit(text)
        notes.append(text)
    return list(_filtered(list(dict.fromkeys(fitted)), config)), notes


def _from_file(op: OpSpec, file: str, notes: list[str]) -> tuple[Sequence[Shape], str]:
    path = user_path(file)
    entries = read_entries(path, op.layout.names)
    names = [op.entry_name, op.name or op.family, op.family, *op.layout.entries]
    name, entry = look_up(entries, names, path)
    source = str(path) if list(entries) == ["default"] else f"the entry {name} of {path}"
    # Rows of other lengths are another operator's arguments, but a bad number is a mistake.
    mistakes = [fault for fault in entry.faults if ", [" not in fault]
    if mistakes or not entry.shapes:
        raise RequestError(f"Cannot use {source}: {(mistakes or entry.faults)[0]}.")
    if len(entries) > 1:
        notes.append(f"The shapes are from {source}.")
    if odd := [other for other, rows in entries.items() if rows.faults]:
        notes.append(
            f"These entries have rows that are not shapes, and are left out: {', '.join(odd)}."
        )
    return entry.shapes, source


def _filtered(shapes: list[Shape], config: OpConfig) -> list[Shape]:
    kept = [
        shape
        for shape in shapes
        if (config.ndim is None or len(shape) in config.ndim)
        and (config.min_elements or 0) <= math.prod(shape) <= (config.max_elements or math.inf)
    ]
    if not kept:
        raise RequestError(
            f"ndim, min_elements and max_elements leave none of the {len(shapes)} shapes."
        )
    count = min(len(kept), config.max_shapes or len(kept))
    return [kept[round(index * (len(kept) - 1) / max(1, count - 1))] for index in range(count)]
