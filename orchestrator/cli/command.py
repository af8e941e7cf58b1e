"""What the sub-commands share: their declaration, their options, and reading results."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..benchmarks.cases import CaseResults
from ..benchmarks.registry import cases_of
from ..display.tables import wrapped
from ..display.text import printable
from ..errors import RequestError
from ..plan.saved import load_verdict
from ..results import journal
from ..results.records import Result, SearchResult
from ..results.stats import grouped
from ..settings.parser import parse_settings, settings_of, show
from ..settings.stored_secrets import with_secrets_hidden
from ..workloads.userfiles import user_path
from .home import with_home
from .unfinished import with_unfinished

Options = TypeVar("Options")


@dataclass(frozen=True)
class Command:
    """`run` takes the arguments after the name, and the flags. `help` opens with a summary."""

    run: Callable[[list[str], argparse.Namespace], int]
    help: str
    # The dataclass of its key=value options.
    options: type[Any] | None = None
    # Of Hydra's flags, those that it refuses.
    refuses: tuple[str, ...] = ()


COMPOSING_FLAGS = ("config_dir", "config_name", "multirun")
PRINTING_FLAGS = ("cfg", "package", "resolve")


def read_options(schema: type[Options], words: Sequence[str]) -> tuple[list[Path], Options]:
    """The paths, and the options. A path may have an = in it, as Hydra's folders do."""
    paths, values = [], {}
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        like_a_path = "/" in key or "." in key or Path(word).exists()
        if equals and (key in settings_of(schema) or not like_a_path):
            values[key] = value
        else:
            paths.append(user_path(word))
    return paths, parse_settings(schema, values)


def emit(lines: Iterable[str]) -> None:
    print(*lines, sep="\n")


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def setting_lines(schema: Any, values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Help for the settings that `values` has."""
    lines = []
    for name, item in settings_of(schema).items():
        if name in values:
            value = "(required)" if values[name] == "???" else show(values[name])
            lines += [printable(f"  {prefix}{name}={value}")]
            lines += wrapped(" " * 6, f"{item.doc} Takes {item.accepts}.")
    return lines


def runs_in(path: Path) -> list[Path]:
    """`path` itself, or the runs right below it if it is none."""
    if not path.is_dir() or journal.is_in(path):
        return [path]
    return sorted(inner for inner in path.iterdir() if journal.is_in(inner)) or [path]


def read_records(path: Path) -> list[Result]:
    """To be shown or exported."""
    return list(with_secrets_hidden(stored_records(path)))


def stored_records(path: Path) -> list[Result]:
    if (runs := runs_in(path)) != [path]:
        raise RequestError(f"{path} holds several runs. Name one, such as {runs[-1]}.")
    if not (records := journal.read(path)):
        raise RequestError(f"{path} has no results yet.")
    return records


def read_cases(path: Path) -> list[CaseResults]:
    cases = with_unfinished(cases_of(read_records(path), str(path)), path)
    return as_trials(with_home(cases), load_verdict(path))


def as_trials(cases: list[CaseResults], search: SearchResult | None) -> list[CaseResults]:
    if search is None:
        return cases
    over, won = search["over_limit"], grouped(search["winners"], lambda winner: winner["id"])
    return [replace(c, trial=True, over_limit=c.id in over, won=won.get(c.id, ())) for c in cases]


@contextmanager
def warnings_shown() -> Iterator[None]:
    """As the command's own lines, and not with Python's file and line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        yield
