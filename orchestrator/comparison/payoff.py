"""After how many steps compiling has paid for itself."""

import math
import statistics

from ..analysis.naming import SAMPLING, differences, grouped
from ..analysis.units import duration, number
from .changes import Change
from .matching import Pair

_COMPILER = ("executor", "variant", *SAMPLING)


def payoff(pair: Pair, time: Change) -> str | None:
    """A sentence, if one side compiles and the other is the same case run eagerly.

    Another executor has a start-up of its own, and another precision a gain of its own.
    """
    compiling = [any(r["summary"]["compile_s"] for r in side.good) for side in pair]
    if compiling.count(True) != 1 or time.factor is None:
        return None
    plain = pair[compiling[0]]
    eager = plain.case["executor"] == "eager" and plain.case["variant"] in (None, "eager")
    alike = not differences(pair.base.settings, pair.new.settings, _COMPILER)
    if not (eager and alike and pair.base.device == pair.new.device):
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
