"""After how many steps compiling has paid for itself."""

import math
import statistics

from ..analysis.naming import grouped
from ..analysis.units import duration, number
from .changes import Change
from .matching import Pair

_WORK = ("global_batch_size", "seq_len", "shape")


def payoff(pair: Pair, time: Change) -> str | None:
    """A sentence, if one side compiles and the other does the same work without."""
    compiling = [any(r["summary"]["compile_s"] for r in side.good) for side in pair]
    same_work = all(pair.base.settings.get(key) == pair.new.settings.get(key) for key in _WORK)
    if compiling.count(True) != 1 or not same_work or time.factor is None:
        return None
    assert time.base is not None and time.new is not None
    forward, unit = compiling[1], "call" if pair.new.kind == "operator" else "step"
    saved_ms = time.base - time.new if forward else time.new - time.base
    clear = time.better or time.worse
    if saved_ms <= 0:
        return f"Compiling never pays: a {unit} {'takes' if clear else 'seems to take'} longer."
    timed = [r["summary"] for r in pair[forward].good if r["summary"]["compile_s"]]
    costs = []
    for cache, summaries in grouped(timed, lambda summary: summary["compile_cache"]).items():
        seconds = statistics.fmean(summary["compile_s"] for summary in summaries)
        steps = math.ceil(round(seconds * 1e3 / saved_ms, 6))
        state = f", {cache} cache" if cache else ""
        costs.append(f"{steps:,} {unit}{'s' * (steps != 1)} ({number(seconds, 3)} s{state})")
    doubt = "" if clear else ", if that gain is real,"
    return (
        f"Compiling saves {duration(saved_ms)} a {unit} and{doubt} pays after {' or '.join(costs)}."
    )
