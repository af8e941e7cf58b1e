"""What all charts are made of: plain dictionaries in Plotly's format."""

import html
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from .text import joined, printable

Trace = dict[str, Any]
MOST_VIEWS = 200
# The Okabe-Ito colours, which stay apart for colour-blind readers, and then some more.
COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f7f7f", "#9467bd",
    "#a9745b", "#b5b800",
)  # fmt: skip
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")
GREY = "#8a94a0"
# The page puts its theme's colours of text and of background in their place.
INK, PAPER = "ink", "paper"
# So many characters of a legend or of a row's name fit on a phone.
_LINE = 40
MOST_BARS = 24
SECOND = {"xaxis": "x2", "yaxis": "y2"}
Item = TypeVar("Item")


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
    views: Sequence[View]


def chart(name: str, title: str, caption: str, views: Iterable[View]) -> Chart:
    kept = list(itertools.islice(views, MOST_VIEWS + 1))
    if len(kept) > MOST_VIEWS:
        caption += f" Only the first {MOST_VIEWS} are here."
    return Chart(name, title, caption, list(map(_light, kept[:MOST_VIEWS])))


def _light(view: View) -> View:
    """With one marker for those that lie close together, if there are many."""
    marked = [trace for trace in view.data if "markers" in trace.get("mode", "")]
    if sum(len(trace["x"]) for trace in marked) <= MOST_MARKERS:
        return view
    most = max(20, MOST_MARKERS // len(marked))
    thin = {id(trace): _picked(trace, _spread_out(trace, view.layout, most)) for trace in marked}
    note = "The cases are so many that one point stands for those close to it."
    traces = [thin.get(id(trace), trace) for trace in view.data]
    return replace(view, data=traces, caption=joined(view.caption, note))


@lru_cache(maxsize=4096)
def literal(words: str, width: int = 0) -> str:
    """Plotly reads tags and templates in every text."""
    text = printable(words)
    lines = [text]
    if 0 < width < len(text):
        too_long = any(len(word) > width for word in text.split())
        lines = textwrap.wrap(text, width, break_on_hyphens=too_long)
    return "<br>".join(html.escape(line, quote=False).replace("%{", "&#37;{") for line in lines)


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": literal(title), "standoff": 12, "font": {"size": 13}}, **options}


def around(middle: float) -> dict[str, Any]:
    """For an axis that does not start at zero, where a change of 0.1% would fill the plot."""
    return {"autorangeoptions": {"include": [0.95 * middle, 1.05 * middle]}}


def log_axis(title: str, **options: Any) -> dict[str, Any]:
    return axis(title, type="log", **options)


def rows_axis(names: Sequence[str]) -> dict[str, Any]:
    """Rows by number, since two may have one name. A narrow page puts the names above them."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [literal(n, _LINE) for n in names]}
    plain = {"showgrid": False, "zeroline": False, "rows": True}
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
        return {"name": literal(name, _LINE), "marker": marker, "line": line, **more}


def points(
    x: Sequence[Any], y: Sequence[Any], hover: Iterable[Sequence[str]], **more: Any
) -> Trace:
    """Joined by a line, unless two have the same x."""
    return {
        "type": "scatter",
        "mode": "lines+markers" if len(set(x)) == len(x) else "markers",
        "x": list(x),
        "y": list(y),
        "hovertext": ["<br>".join(literal(line, _LINE) for line in lines) for lines in hover],
        "hoverinfo": "text",
    } | more


def bars(
    name: str, values: Sequence[float | None], texts: Iterable[str], colour: str, **more: Any
) -> Trace:
    """One for each row of `rows_axis`. `texts` are their values in words."""
    return {
        "type": "bar",
        "orientation": "h",
        "name": literal(name, _LINE),
        "x": list(values),
        "y": list(range(len(values))),
        "marker": {"color": colour},
        "hovertext": [literal(f"{name}: {text}", _LINE) for text in texts],
        "hoverinfo": "text",
    } | more


def hatched(trace: Trace) -> Trace:
    """For bars that are a forecast."""
    pattern = {"shape": "/", "fillmode": "overlay", "fgcolor": PAPER, "fgopacity": 0.6, "size": 7}
    return trace | {"marker": trace["marker"] | {"pattern": pattern}}


def row_marks(
    name: str, values: Sequence[float | None], texts: Iterable[str], symbol: str
) -> Trace:
    """A marker in each row of `rows_axis`."""
    marker = {"color": INK, "size": 10, "line": {"color": PAPER, "width": 1}, "symbol": symbol}
    hover = ([f"{name}: {text}"] for text in texts)
    own = {"name": literal(name, _LINE), "mode": "markers", "marker": marker, "cliponaxis": False}
    return points(values, range(len(values)), hover, **own)


def two_panels(names: Sequence[str], left: str, right: str) -> dict[str, Any]:
    """A layout of the same rows twice, with these titles. Traces of the right one take SECOND."""
    return {
        "height": rows_height(len(names)),
        "xaxis": axis(left, domain=[0, 0.46], rangemode="tozero"),
        "yaxis": rows_axis(names),
        "xaxis2": axis(right, domain=[0.54, 1], rangemode="tozero", anchor="y2"),
        "yaxis2": rows_axis(names) | {"showticklabels": False, "anchor": "x2"},
    }


def error_bars(factors: Sequence[float | None], values: Sequence[float]) -> Trace:
    """Each value is uncertain by its factor, either way."""
    if not any(factors):
        return {}
    both = list(zip(factors, values, strict=True))
    above = [factor and value * (factor - 1) for factor, value in both]
    below = [factor and value * (1 - 1 / factor) for factor, value in both]
    return {"error_y": {"array": above, "arrayminus": below, "thickness": 1, "width": 3}}


MOST_MARKERS = 500
_FINEST_GRID = 256


def _spread_out(trace: dict[str, Any], layout: dict[str, Any], most: int) -> list[int]:
    """One point from each cell of the finest grid that leaves few enough. An outlier stays."""
    known = [at for at, both in enumerate(zip(trace["x"], trace["y"], strict=True)) if all(both)]
    places = []
    for letter in "xy":
        axis = layout.get(f"{letter}axis{trace.get(f'{letter}axis', letter)[1:]}", {})
        scale = math.log if axis.get("type") == "log" else float
        values = [scale(trace[letter][at]) for at in known]
        low, high = min(values, default=0), max(values, default=0)
        places.append([(value - low) / (high - low or 1) for value in values])
    grid, spots = _FINEST_GRID, list(zip(known, *places, strict=True))
    while True:
        cells = {(int(x * grid), int(y * grid)): at for at, x, y in spots}
        if len(cells) <= most:
            return sorted(cells.values())
        grid //= 2


def _picked(trace: Trace, kept: Sequence[int]) -> Trace:
    """With only these points, in every list that has an item for each."""
    lists = ("x", "y", "hovertext", "array", "arrayminus")
    own: Trace = {key: [trace[key][at] for at in kept] for key in lists if trace.get(key)}
    errors = {"error_y": _picked(trace["error_y"], kept)} if "error_y" in trace else {}
    return trace | own | errors


def batches(items: Sequence[Item], size: int) -> Iterator[tuple[str, Sequence[Item]]]:
    """So many at a time, each with what to add to its title."""
    for start in range(0, len(items), size):
        own = items[start : start + size]
        yield (f", cases {start + 1} to {start + len(own)}" if len(items) > size else ""), own
