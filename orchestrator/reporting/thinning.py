"""Keeps a chart of thousands of cases quick to draw, as each marker is an element of the page."""

import math
from collections.abc import Sequence
from typing import Any

MOST_MARKERS = 500
_FINEST_GRID = 256


def thinned(
    traces: Sequence[dict[str, Any]], layout: dict[str, Any]
) -> list[dict[str, Any]] | None:
    """With one point for those that lie close together. None if there are few."""
    marked = [trace for trace in traces if "markers" in trace.get("mode", "")]
    if sum(len(trace["x"]) for trace in marked) <= MOST_MARKERS:
        return None
    most = max(20, MOST_MARKERS // len(marked))
    found = []
    for trace in traces:
        if "markers" in trace.get("mode", ""):
            trace = _picked(trace, _spread_out(trace, layout, most))
        found.append(trace)
    return found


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
    grid = _FINEST_GRID
    while True:
        cells = {
            (int(x * grid), int(y * grid)): at for at, x, y in zip(known, *places, strict=True)
        }
        if len(cells) <= most:
            return sorted(cells.values())
        grid //= 2


def _picked(trace: dict[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """With only these points, in every list that has an item for each."""
    lists = ("x", "y", "hovertext", "array", "arrayminus")
    own = {key: [trace[key][at] for at in kept] for key in lists if trace.get(key)}
    return (
        trace | own | ({"error_y": _picked(trace["error_y"], kept)} if "error_y" in trace else {})
    )
