"""Single overrides of a command line, in Hydra's grammar."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, ValueType
from hydra.errors import HydraException

from ..errors import RequestError, SeveralValues

MAX_POINTS = 10_000
_WORD = re.compile(r"(\+{0,2})([^=]+)=(.*)", re.DOTALL)
# Hydra's grammar would stumble over the spaces, commas and brackets in these, or retype them.
_TEXT_KEY = re.compile(
    r"out|script|script_args|(model|op|executor)\.path|network\.results|model\.(id|revision)|shapes_file|"
    r"op\.equation|timer\.kernels|(env|vars|launcher)\..*"
)
_TEXT_LISTS = (
    "script_args", "launcher.sbatch_args", "launcher.setup", "launcher.srun_args",
    "launcher.container", "network.results",
)  # fmt: skip
_ITEM = re.compile(r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,]*)\s*(,|\Z)""", re.DOTALL)


def split(word: str) -> tuple[str, str]:
    """The key, without any `+`, and the value's text."""
    match = _WORD.fullmatch(word)
    if match is None:
        raise RequestError(f"'{word}' is not of the form key=value.")
    return match[2].strip(), match[3]


def stored_key(key: str) -> str:
    """`optimizer` is a name, so the keys below it have a mapping of their own."""
    return re.sub(r"^optimizer\.", "optimizer_args.", key)


def is_text(key: str) -> bool:
    return _TEXT_KEY.fullmatch(key) is not None


def quoted(value: str) -> str:
    # Backslashes count as escapes only where they stand before a quote.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"'{escaped}'"


def for_hydra(key: str, value: str) -> str:
    """`value`, in quotes where `key` takes it as it stands."""
    if key.startswith("launcher."):
        # These go into a shell script, in which ${NAME} is the shell's.
        value = re.sub(r"(?<!\\)\$\{(?!oc\.)", r"\\${", value)
    if key in _TEXT_LISTS and value.startswith("[") and value.endswith("]"):
        return f"[{','.join(map(_as_text, _items(value[1:-1]) if value[1:-1].strip() else ()))}]"
    is_null = value == "null" and not key.startswith("vars.")
    return _as_text(value) if is_text(key) and not is_null else value


def value_of(key: str, value: str) -> Any:
    """What Hydra makes of the text."""
    # Its parser needs seconds for a few thousand shapes.
    if not is_text(key) and re.fullmatch(r"[\d\[\], ]+", value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    override = _parse(key, for_hydra(key, value))
    if override.is_sweep_override():
        raise several(f"{key}={value}")
    return override.value()


def swept(key: str, value: str, options: Sequence[str] = ()) -> list[str]:
    """The texts of the values that a multirun gives `key`. `options` are for `glob`."""
    if key == "op.equation" and not value.startswith(("'", '"')):
        return [value]
    if (key in _TEXT_LISTS or key.startswith("vars.")) and value.startswith("["):
        return re.split(r"(?<=\]),(?=\[)", value)
    if is_text(key) and not value.startswith(("range(", "choice(")):
        return _items(value)
    if "," not in value and "(" not in value:
        return [value]
    if re.fullmatch(r"\[[\d\[\], ]+", value):
        with suppress(ValueError, RecursionError):
            return [json.dumps(item, separators=(",", ":")) for item in json.loads(f"[{value}]")]
    override = _parse(key, value)
    if not override.is_sweep_override():
        return [value]
    if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        glob = override.value()
        assert isinstance(glob, Glob)
        values = glob.filter(list(options))
    elif override.is_discrete_sweep():
        try:
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_POINTS + 1))
        except (HydraException, ValueError, ArithmeticError):
            raise unreadable(f"{key}={value}") from None
    else:
        raise RequestError(f"{key}={value} is not a list of values. Use commas or range().")
    values = [text.lower() if text in ("True", "False") else text for text in values]
    if not values:
        raise RequestError(f"{key}={value} gives no value.")
    return values


def several(word: str) -> RequestError:
    return SeveralValues(f"{word} has several values, and no brackets that would make them a list.")


def unreadable(word: str) -> RequestError:
    return RequestError(
        f"Cannot parse '{word}'. A value with spaces, commas, accents or brackets needs quotes of "
        "its own, inside those of the shell."
    )


def _as_text(value: str) -> str:
    match = _ITEM.match(value)
    whole = match is not None and match[1] == value and value[-1:] == value[:1]
    return value if whole and value.startswith(("'", '"')) else quoted(value)


def _items(text: str) -> list[str]:
    """The pieces between the commas that stand outside quotes."""
    items = []
    for match in _ITEM.finditer(text):
        items.append(match[1].strip())
        if not match[2]:
            break
    return items


@functools.lru_cache(maxsize=MAX_POINTS)
def _parse(key: str, value: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([f"++{key}={value}"])[0]
    except (HydraException, RecursionError):
        raise unreadable(f"{key}={value}") from None
