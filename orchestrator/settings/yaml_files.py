"""Reads the text of a user's data file, and checks its YAML against limits of size and nesting."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from ..errors import RequestError
from ..results.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 16
# With every alias replaced by what it stands for.
MAX_VALUES = 500_000
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_data(path: Path, key: str) -> str:
    """`key` is the setting that named the file."""
    try:
        if not path.is_file():
            raise RequestError(f"{key} {path} is not a file.")
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is larger than the {MAX_BYTES >> 20} MiB limit of a {key}.")
        # Fences come along when a file is pasted from a page or a chat.
        text = re.sub("(?m)^```.*", "", read_text(path))
    except OSError as error:
        raise RequestError(f"Cannot read {key} {path}: {error.strerror}.") from None
    if "\0" in text:
        raise RequestError(f"{path} is not text. Save it as plain text in UTF-8.")
    return text


def cannot_read(path: Path, error: Exception) -> RequestError:
    cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
    hint = " Indent with spaces, and quote a value that starts with *, % or @."
    unexpected = isinstance(error, yaml.scanner.ScannerError)
    return RequestError(f"Cannot read {path}: {cause.rstrip('.')}.{hint if unexpected else ''}")


def as_yaml(text: str) -> str:
    """JSON is read as YAML, which also forgives its comments and trailing commas."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"(?m)^[ \t]*//.*", "", text)
    return text.replace("\t", " ") if text.lstrip().startswith(("{", "[")) else text


@dataclass
class _Open:
    anchor: str | None
    keys: set[str] | None
    values: int = 1
    depth: int = 1
    children: int = 0


def check_limits(text: str, numbers: bool) -> None:
    """Raises ValueError. It works on the parser's events, so a refused file builds nothing."""
    stack = [_Open(None, None, depth=0)]
    anchored: dict[str, tuple[int, int]] = {}
    for event in yaml.parse(text, LOADER):
        assert event.start_mark is not None
        line = f"line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            mapping = isinstance(event, yaml.MappingStartEvent)
            stack.append(_Open(event.anchor, set() if mapping else None))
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
            if numbers and event.value[:1] == "0" and event.value[1:].isdigit():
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
