"""A suite: a YAML file that names the points of a sweep."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import RequestError, suggest
from ..settings.yaml_files import as_yaml, cannot_read, check_limits, read_data
from ..workloads.userfiles import user_path
from .overrides import MAX_POINTS, is_text, quoted
from .sources import SUFFIXES, Dirs, options, placed

# Keys with their values as they would be typed on the command line.
Words = dict[str, str]
SECTIONS = ("settings", "matrix", "exclude", "include", "one_allocation")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as they are written, so that they mean what they do on the command line."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [entry for entry in entries if entry[0].endswith((":null", ":merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@dataclass(frozen=True)
class Suite:
    settings: Words = field(default_factory=dict)
    matrix: Mapping[str, Sequence[Words]] = field(default_factory=dict)
    # For each rule, the values of each key that it matches.
    exclude: Sequence[Mapping[str, set[str]]] = ()
    include: Sequence[Words] = ()
    # Its points are about the same nodes, so under Slurm they are one job and no array.
    one_allocation: bool = False

    def points(self, given: Mapping[str, Sequence[str]]) -> list[Words]:
        """`given` are the command line's keys, which replace the suite's or add an axis."""
        typed = [[{key: value} for value in values] for key, values in given.items()]
        axes = [axis for key, axis in self.matrix.items() if key not in given]
        crossed = bool(self.matrix or not self.include)
        listed = (math.prod(map(len, axes)) if crossed else 0) + len(self.include)
        count = listed * math.prod(map(len, typed))
        if count > MAX_POINTS:
            size = f"{count:,}" if all(len(axis) <= MAX_POINTS for axis in typed) else "too many"
            raise RequestError(f"That is {size} points, and a sweep may have {MAX_POINTS:,}.")
        grid = _cross([[self.settings], *axes, *typed]) if crossed else ()
        points = [own for own in grid if not any(_matches(rule, own) for rule in self.exclude)]
        points += _cross([[self.settings], self.include, *typed])
        if not points:
            raise RequestError("The suite's `exclude` leaves no point to run.")
        return points


def find_suite(name: str, config_dirs: Dirs) -> Path:
    """A built-in suite, one in a config folder, or a file."""
    known = options("suite", config_dirs)
    for option, path in known.items():
        if option.lower() == name.lower():
            return path
    path = user_path(name)
    if "/" in name or path.is_file():
        return path
    if path.suffix in SUFFIXES and path.stem in known:
        return known[path.stem]
    raise RequestError(f"Unknown suite '{name}', and no such file. {suggest(name, known)}")


def read_suite(path: Path) -> Suite:
    text = as_yaml(read_data(path, "suite"))
    try:
        check_limits(text, numbers=False)
        return _suite(placed(yaml.load(text, _TextLoader), path))
    except (ValueError, yaml.YAMLError) as error:
        raise cannot_read(path, error) from None


def _suite(document: Any) -> Suite:
    if not isinstance(document, dict):
        raise ValueError(f"it has none of the sections {', '.join(SECTIONS)}")
    for key in document:
        if key not in SECTIONS:
            raise ValueError(f"it has the unknown section {key}. {suggest(str(key), SECTIONS)}")
    settings = _words(_mapping(document.get("settings"), "`settings`"))
    matrix = {}
    for key, values in _flat(_mapping(document.get("matrix"), "`matrix`")):
        if values == []:
            raise ValueError(f"the matrix has no value for {key}")
        matrix[key] = [_words({key: v}) for v in (values if isinstance(values, list) else [values])]
    rules = []
    for entry in _entries(document, "exclude"):
        rule = {
            key: {_plain(_text(key, v)) for v in (value, *(value if type(value) is list else ()))}
            for key, value in _flat(entry)
        }
        for key, values in rule.items():
            offered = [words[key] for axis in matrix.values() for words in axis if key in words]
            if not values & set(map(_plain, offered)):
                has = f"only {', '.join(map(_plain, offered))}" if offered else "no such key"
                raise ValueError(f"`exclude` names a {key} that never occurs: the matrix has {has}")
        rules.append(rule)
    together = str(document.get("one_allocation") or "false").lower()
    if together not in ("true", "false"):
        raise ValueError("`one_allocation` is true or false")
    included = list(map(_words, _entries(document, "include")))
    return Suite(settings, matrix, rules, included, together == "true")


def _mapping(node: Any, what: str) -> dict[Any, Any]:
    if node is not None and not isinstance(node, dict):
        raise ValueError(f"{what} must hold `key: value` lines")
    return node or {}


def _entries(document: Mapping[str, Any], section: str) -> list[dict[Any, Any]]:
    node = document.get(section) or []
    entries = node if isinstance(node, list) else [node]
    return [_mapping(entry, f"each entry of `{section}`") for entry in entries if entry]


def _flat(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        name = prefix + str(key).strip().lstrip("+")
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.")
        else:
            yield name, value


def _words(node: Mapping[Any, Any]) -> Words:
    return {key: _text(key, value) for key, value in _flat(node)}


def _text(key: str, value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, list):
        return f"[{','.join(_text(key, item) for item in value)}]"
    if not isinstance(value, str):
        raise ValueError(f"{key} has a value that is neither text, a number nor a list")
    bare = re.fullmatch(r"[\w./:+-]+", value, re.ASCII) and not (is_text(key) and value == "null")
    return value if bare else quoted(value)


def _plain(text: str) -> str:
    return text.strip("'\"").lower()


def _matches(rule: Mapping[str, set[str]], point: Words) -> bool:
    return all(key in point and _plain(point[key]) in values for key, values in rule.items())


def _cross(axes: Sequence[Sequence[Words]]) -> Iterator[Words]:
    for parts in itertools.product(*axes):
        yield {key: value for part in parts for key, value in part.items()}
