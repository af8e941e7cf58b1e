"""Turns what a user wrote into shapes."""

import re
from typing import Any

from ..errors import RequestError
from ..workloads.ops.base import Shape
from .parser import show

MAX_DIMENSIONS = 16
MAX_SIZE = 2**62
_WHOLE_NUMBER = re.compile(r"\s*\+?\d+(\.0{1,2}|(\.\d+)?[eE]\+?\d\d?)?\s*")
_SEPARATORS = re.compile(r"\s*[,x\N{MULTIPLICATION SIGN}*]\s*|\s+", re.IGNORECASE)


def as_size(value: Any) -> int:
    """Raises ValueError for anything but a whole number from 1."""
    if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value):
        value = float(value) if re.search("[.eE]", value) else int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 1 <= value <= MAX_SIZE:
        raise ValueError(f"{_brief(value)} is not a whole number from 1")
    return value


def as_shape(value: Any) -> Shape:
    """From [4096, 4096], '4096x4096', '(4096, 4096)' or a lone number."""
    if isinstance(value, str):
        value = _SEPARATORS.split(value.strip().strip("[]()").strip().removesuffix(","))
        if any(re.match(r"0\d", part) for part in value):
            raise ValueError(f"{' '.join(value)} looks like one number with a thousands separator")
    sizes = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(sizes) <= MAX_DIMENSIONS:
        raise ValueError(f"a shape has 1 to {MAX_DIMENSIONS} dimensions, not {len(sizes)}")
    return tuple(map(as_size, sizes))


def show_shape(shape: Shape | None) -> str:
    return "its own" if shape is None else " x ".join(map(str, shape))


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


def as_shapes(value: Any, key: str) -> tuple[Shape, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > 1 and all(type(item) is int for item in items):
        one, several = show([items]), show([[item] for item in items])
        raise RequestError(f"{key}={show(items)} is ambiguous. Write {one} or {several}.")
    shapes = []
    for item in items:
        try:
            shapes.append(as_shape(item))
        except ValueError as error:
            raise RequestError(f"{key} has {show(item)}, which is not a shape: {error}.") from None
    return tuple(shapes)
