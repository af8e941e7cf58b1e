"""What all charts are made of: plain dictionaries in Plotly's format."""

import html
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..analysis.entries import Entry
from ..analysis.intervals import mean_interval
from ..analysis.plaintext import printable
from .thinning import thinned

Trace = dict[str, Any]
MOST_VIEWS = 200
# The Okabe-Ito colours, which stay apart for colour-blind readers, and then some more.
COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f", "#6a3d9a",
    "#8c564b", "#b5b800",
)  # fmt: skip
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")
GREY = "#8a94a0"


@dataclass(frozen=True)
class View:
    name: str
    data: Sequence[Trace]
    layout: dict[str, Any]
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    """One of its views is on the screen at a time."""

    id: str
    title: str
    caption: str
    views: Sequence[View] = field(default_factory=list)


def chart(name: str, title: str, caption: str, views: Iterable[View]) -> Chart:
    kept = list(itertools.islice(views, MOST_VIEWS + 1))
    caption += f" Only the first {MOST_VIEWS} are here." * (len(kept) > MOST_VIEWS)
    return Chart(name, title, caption, list(map(_light, kept[:MOST_VIEWS])))


def _light(view: View) -> View:
    if (traces := thinned(view.data, view.layout)) is None:
        return view
    note = "The cases are so many that one point stands for those close to it."
    return replace(view, data=traces, caption=f"{view.caption} {note}".strip())


def literal(words: str, width: int = 0) -> str:
    """Plotly reads tags and templates in every text."""
    lines = textwrap.wrap(printable(words), width) if width else [printable(words)]
    return "<br>".join(html.escape(line, quote=False).replace("%{", "&#37;{") for line in lines)


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": literal(title), "standoff": 12, "font": {"size": 13}}, **options}


def log_axis(title: str, **options: Any) -> dict[str, Any]:
    return axis(title, type="log", **options)


def rows_axis(names: Sequence[str]) -> dict[str, Any]:
    """Rows by number, since two may have one name."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [literal(n, 44) for n in names]}
    plain = {"showgrid": False, "zeroline": False}
    return {"range": [len(names) - 0.5, -0.5], "ticklabelstandoff": 6, **plain, **ticks}


def rows_height(count: int, each: int = 40) -> int:
    return 130 + each * max(2, count)


class Styles:
    """A name keeps its colour and its symbol throughout a page."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def of(self, name: str, size: int = 8, **more: Any) -> dict[str, Any]:
        number = self._numbers.setdefault(name, len(self._numbers))
        colour, symbol = COLOURS[number % len(COLOURS)], SYMBOLS[number % len(SYMBOLS)]
        marker = {"color": colour, "symbol": symbol, "size": size}
        line = {"color": colour, "width": 2}
        return {"name": literal(name, 60), "marker": marker, "line": line, **more}


def points(
    x: Sequence[Any], y: Sequence[Any], hover: Iterable[Sequence[str]], **options: Any
) -> Trace:
    """Joined by a line, unless two have the same x."""
    return {
        "type": "scatter",
        "mode": "lines+markers" if len(set(x)) == len(x) else "markers",
        "x": list(x),
        "y": list(y),
        "hovertext": ["<br>".join(literal(line, 70) for line in lines) for lines in hover],
        "hoverinfo": "text",
        **options,
    }


def error_bars(entries: Sequence[Entry], values: Sequence[float]) -> Trace:
    """The 95% intervals over launches, for values in proportion to the time or its inverse."""
    factors = list(map(_doubt, entries))
    if not any(factors):
        return {}
    both = list(zip(factors, values, strict=True))
    above = [factor and value * (factor - 1) for factor, value in both]
    below = [factor and value * (1 - 1 / factor) for factor, value in both]
    return {"error_y": {"array": above, "arrayminus": below, "thickness": 1, "width": 3}}


def _doubt(entry: Entry) -> float | None:
    """The factor either way, so that it holds for a rate as for a time."""
    times = [record["summary"][entry.field("time")] for record in entry.good]
    half = mean_interval(list(map(math.log, times))) if all(times) else None
    return None if half is None else math.exp(min(half, 20))


def batches(entries: Sequence[Entry], size: int) -> Iterator[tuple[str, Sequence[Entry]]]:
    """So many at a time, each with what to add to its title."""
    for start in range(0, len(entries), size):
        own = entries[start : start + size]
        yield f", cases {start + 1} to {start + len(own)}" * (len(entries) > size), own
