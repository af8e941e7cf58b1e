"""The one parser of settings: for configs, policy files and the options of sub-commands."""

import functools
import math
import shlex
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ..errors import RequestError, UnknownKey, suggest

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_DTYPES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64",
    "double": "float64", **{name: name for name in ("bfloat16", "float16", "float32", "float64")},
}  # fmt: skip
_NO_VALUE = object()
T = TypeVar("T")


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
    parse: Callable[[Any, str], Any] | None
    takes: str

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def accepts(self) -> str:
        """The values it takes, in words."""
        if self.parse is not None:
            return self.takes
        words = [] if self.scalar is None else [_NOUNS[self.scalar] + self._range]
        words += self._words
        text = " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
        return f"a list, each item {text}" if self.many else text

    @property
    def _range(self) -> str:
        if self.minimum is not None and self.maximum is not None:
            return f" from {self.minimum} to {self.maximum}"
        if self.minimum is not None:
            return f" from {self.minimum}"
        return "" if self.above is None else f" above {self.above}"

    def _in_range(self, value: Any) -> bool:
        return not (
            (self.minimum is not None and value < self.minimum)
            or (self.maximum is not None and value > self.maximum)
            or (self.above is not None and value <= self.above)
        )

    def convert(self, value: Any, key: str) -> Any:
        """`value` in the setting's type, or a refusal that calls the setting `key`."""
        if value is None and self.nullable:
            return None
        if self.parse is not None:
            return self.parse(value, key)
        if not self.many:
            return self._convert_one(value, key)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._convert_one(item, key) for item in items)

    def _convert_one(self, value: Any, key: str) -> Any:
        if isinstance(value, str):
            word = value.strip().lower()
            for spelling in (word, _DTYPES.get(word.removeprefix("torch."))):
                if spelling in self.choices:
                    return spelling
        converted = _as_scalar(value, self.scalar)
        if converted is not _NO_VALUE and self._in_range(converted):
            return converted
        if self.scalar is None:
            hint = suggest(show(value), self._words)
            raise RequestError(f"{key}={show(value)} is unknown. {hint}")
        raise RequestError(f"{key}={show(value)} is not valid: {key} takes {self.accepts}.")

    @property
    def _words(self) -> list[str]:
        return [*self.choices, "null"] if self.nullable and not self.many else list(self.choices)


def settings_of(schema: Any) -> Mapping[str, Setting]:
    """The fields of `schema` that were declared with `setting()`."""
    return _settings_of(schema)


@functools.cache
def _settings_of(schema: Any) -> Mapping[str, Setting]:
    hints, found = get_type_hints(schema), {}
    for item in (item for item in fields(schema) if "doc" in item.metadata):
        parts, declared = list(_alternatives(hints[item.name])), dict(item.metadata)
        lists = [part for part in parts if get_origin(part) is tuple]
        parts += [part for listed in lists for part in _alternatives(get_args(listed)[0])]
        scalars = (part for part in parts if part in _NOUNS and not declared["choices"])
        found[item.name] = Setting(
            name=item.name,
            default=item.default,
            scalar=next(scalars, None),
            choices=declared.pop("choices") or tuple(p for p in parts if isinstance(p, str)),
            nullable=NoneType in parts,
            many=bool(lists),
            **declared,
        )
    return found


def parse_settings(schema: type[T], node: Any, prefix: str = "", **parts: Any) -> T:
    """The dataclass for a mapping of settings, with its other `parts`. Keys follow `prefix`."""
    settings = settings_of(schema)
    for key in keyed(node, settings, prefix):
        if node[key] == "???":
            raise RequestError(f"{prefix}{key} needs a value. {settings[key].doc}")
    return schema(**{key: settings[key].convert(node[key], prefix + key) for key in node}, **parts)


def keyed(node: Any, keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """`node`, if it is a mapping with no other keys than these."""
    if not isinstance(node, Mapping):
        where = prefix.rstrip(". ") or "The top level"
        raise RequestError(f"{where} must have keys with values. Its keys are {', '.join(keys)}.")
    for key in node:
        if key not in keys:
            raise UnknownKey(f"Unknown key {prefix}{key}. {suggest(str(key), keys)}", key)
    return dict(node)


def changed(spec: Any, but: Container[str] = ("name",)) -> dict[str, str]:
    """The settings of `spec` that differ from their defaults, as they would be typed."""
    return {
        name: show(getattr(spec, name))
        for name, item in settings_of(type(spec)).items()
        if name not in but and show(getattr(spec, name)) != show(item.default)
    }


def given(value: int | str) -> int | None:
    """The number that the user gave, or None for `auto`."""
    return value if isinstance(value, int) else None


def refuse_empty(spec: Any, *names: str, prefix: str = "") -> None:
    for name in names:
        if getattr(spec, name) == ():
            raise RequestError(f"{prefix}{name} is an empty list.")


def show(value: Any) -> str:
    """`value` as it would be typed on the command line."""
    if value is None:
        return "null"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{show(own)}' for key, own in value.items())}}}"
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


def without_flags(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("--")]


def with_arguments(arguments: Sequence[str], **values: Any) -> tuple[str, ...]:
    """The command's arguments with some keys set anew. A key that is set to None is left out."""
    kept = (word for word in arguments if word.partition("=")[0] not in values)
    return (*kept, *(f"{key}={show(value)}" for key, value in values.items() if value is not None))


def env_arguments(env: Mapping[str, str] | None) -> list[str]:
    return [f"env.{name}={shlex.quote(value)}" for name, value in (env or {}).items()]
