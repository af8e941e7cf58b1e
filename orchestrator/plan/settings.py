"""The settings of a schema dataclass: what they accept, and how a value becomes one."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from types import MappingProxyType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ..errors import RequestError, suggest
from .environ import as_variables
from .shapes import as_shape

_NOUNS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a shape",
    dict: "text for each name",
}
_DTYPES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64",
    "double": "float64", **{name: name for name in ("bfloat16", "float16", "float32", "float64")},
}  # fmt: skip
_NO_VALUE = object()


@dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    doc: str
    choices: tuple[str, ...]
    scalar: type | None
    nullable: bool
    # A list of such values; a lone one will do.
    many: bool
    minimum: float | None
    maximum: float | None
    above: float | None

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def accepts(self) -> str:
        """The values it takes, in words."""
        words = [] if self.scalar is None else [_NOUNS[self.scalar] + self._range]
        words += [*self.choices, *(["null"] if self.nullable and not self.many else [])]
        text = " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
        return f"a list, each item {text}" if self.many else text

    @property
    def _range(self) -> str:
        if self.minimum is not None and self.maximum is not None:
            return f" from {self.minimum} to {self.maximum}"
        if self.minimum is not None:
            return f" from {self.minimum}"
        return "" if self.above is None else f" above {self.above}"

    def convert(self, value: Any, key: str) -> Any:
        """`value` in the setting's type, or a refusal that calls the setting `key`."""
        if value is None and self.nullable:
            return None
        if self.scalar is dict:
            return as_variables(value)
        if not self.many:
            return self._convert_one(value, key)
        items = value if isinstance(value, list | tuple) else [value]
        if self.scalar is tuple and len(items) > 1 and all(type(item) is int for item in items):
            one, several = show([items]), show([[item] for item in items])
            raise RequestError(f"{key}={show(items)} is ambiguous. Write {one} or {several}.")
        return tuple(self._convert_one(item, key) for item in items)

    def _convert_one(self, value: Any, key: str) -> Any:
        if self.scalar is tuple:
            try:
                return as_shape(value)
            except ValueError as error:
                raise RequestError(
                    f"{key} has {show(value)}, which is no shape: {error}."
                ) from None
        if isinstance(value, str):
            for choice in self.choices:
                if value.strip().lower() == choice:
                    return choice
            if (
                dtype := _DTYPES.get(value.strip().lower().removeprefix("torch."), "")
            ) in self.choices:
                return dtype
        converted = _as_scalar(value, self.scalar)
        if converted is not _NO_VALUE and self._in_range(converted):
            return converted
        if self.scalar is None:
            options = [*self.choices, *(["null"] if self.nullable and not self.many else [])]
            raise RequestError(f"{key}={show(value)} is unknown. {suggest(show(value), options)}")
        raise RequestError(f"{key}={show(value)} is not valid: {key} takes {self.accepts}.")

    def _in_range(self, value: Any) -> bool:
        return not (
            (self.minimum is not None and value < self.minimum)
            or (self.maximum is not None and value > self.maximum)
            or (self.above is not None and value <= self.above)
        )


def settings_of(schema: Any) -> Mapping[str, Setting]:
    """The fields of `schema` that were declared with `setting()`."""
    return _settings_of(schema)


@functools.cache
def _settings_of(schema: Any) -> Mapping[str, Setting]:
    hints = get_type_hints(schema)
    found = {}
    for field in fields(schema):
        if "doc" in field.metadata:
            parts = list(_alternatives(hints[field.name]))
            lists = [part for part in parts if get_origin(part) is tuple]
            parts += [dict for part in parts if get_origin(part) is dict]
            for listed in lists:
                parts += [get_origin(item) or item for item in _alternatives(get_args(listed)[0])]
            found[field.name] = Setting(
                name=field.name,
                default=field.default,
                choices=tuple(part for part in parts if isinstance(part, str)),
                scalar=next((part for part in parts if part in _NOUNS), None),
                nullable=NoneType in parts,
                many=bool(lists),
                **field.metadata,
            )
    return MappingProxyType(found)


def show(value: Any) -> str:
    """`value` as it would be typed on the command line."""
    if value is None:
        return "null"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _alternatives(hint: Any) -> Iterator[Any]:
    if get_origin(hint) in (Union, UnionType):
        for part in get_args(hint):
            yield from _alternatives(part)
    elif get_origin(hint) is Literal:
        yield from get_args(hint)
    else:
        yield hint


def _as_scalar(value: Any, scalar: type | None) -> Any:
    # Quoted YAML values and ${oc.env:...} arrive as text, whatever they spell.
    if scalar is bool:
        return {"true": True, "false": False}.get(str(value).strip().lower(), _NO_VALUE)
    if scalar is None or isinstance(value, bool) or not isinstance(value, int | float | str):
        return _NO_VALUE
    if scalar is str:
        return str(value) if str(value).strip() and "\0" not in str(value) else _NO_VALUE
    if scalar is int and isinstance(value, int):
        return value
    with suppress(ValueError, OverflowError):
        number = float(value)
        if math.isfinite(number) and (scalar is float or number.is_integer()):
            return scalar(number)
    return _NO_VALUE
