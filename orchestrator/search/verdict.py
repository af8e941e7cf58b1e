"""Carries out either kind of search, and says what it found."""

import statistics
from collections.abc import Sequence
from typing import Any

from ..analysis.intervals import differ, mean_interval
from ..analysis.steprows import between
from ..analysis.units import number, plural, size
from ..plan.request import Ask
from ..plan.rules import given
from ..plan.runschema import Best
from ..plan.schema import Config
from ..records.point import Point
from .largest import find_largest
from .trials import Trial, Trials

MAX_BATCH_SIZE = 4096
BEST_MAX_BATCH_SIZE = {"cuda": 512, "accelerator": 512, "cpu": 32}
FINAL_LAUNCHES = 3
_UNITS = {
    "tokens_per_s": "tokens/s", "samples_per_s": "samples/s",
    "tokens_per_s_per_device": "tokens/s a device", "step_ms": "ms a step",
}  # fmt: skip


def search(trials: Trials) -> dict[str, Any]:
    """What search.json holds."""
    settings = trials.settings
    winners, notes = _best(trials, settings) if isinstance(settings, Best) else _largest(trials)
    over = [t.record["id"] for t in trials.done.values() if t.too_large and t.memory_bytes]
    return {"winners": winners, "over_limit": list(dict.fromkeys(over)), "notes": notes}


def _winner(title: str, point: Point, finding: str) -> dict[str, Any]:
    return {"title": title, "id": point.case.id, "finding": finding, "arguments": point.arguments}


def _largest(trials: Trials) -> tuple[list[dict[str, Any]], list[str]]:
    winners, notes = [], []
    for ask in trials.request.asks:
        label = " ".join(ask.arguments)
        if skip := trials.plan(ask, None).skip:
            notes.append(f"{label} was skipped: {skip}")
            continue
        found, obstacle = _largest_of(trials, ask)
        winners += found
        notes += [] if found else [f"No batch fits for {label}: {obstacle}"]
    return winners, notes


def _largest_of(trials: Trials, ask: Ask) -> tuple[list[dict[str, Any]], str]:
    assert isinstance(ask.config, Config)
    tried: dict[int, Trial] = {}

    def attempt(rows: int) -> Trial:
        return tried.setdefault(rows, trials.run(trials.plan(ask, rows)))

    sizes = trials.batch_sizes(ask, trials.settings.max_batch_size or MAX_BATCH_SIZE)
    largest, beyond = find_largest(sizes, given(ask.config.batch_size) or 1, attempt)
    obstacle = f"{beyond} {tried[beyond].obstacle}." if beyond else "No larger one is allowed."
    if largest is None:
        return [], obstacle
    point = tried[largest].point
    again = [trials.run(point, replicate) for replicate in range(1, ask.config.replicates)]
    if failed := sum(not trial.fits for trial in again):
        obstacle += f" It did not fit in {failed} of {len(again) + 1} launches."
    finding = f"batch_size={largest}, in {size(tried[largest].memory_bytes)}. {obstacle}"
    rates = {n: rate for n, t in tried.items() if t.fits and (rate := t.figure("samples_per_s"))}
    fastest = max(rates, key=rates.__getitem__, default=largest)
    winners = [_winner("largest", point, finding)]
    if fastest != largest:
        gave = "is forecast to give" if point.case.emulation else "gave"
        finding = (
            f"batch_size={fastest} {gave} {number(rates[fastest])} samples/s, and the largest "
            f"{number(rates[largest])}, in one launch each."
        )
        winners.append(_winner("fastest", tried[fastest].point, finding))
    return winners, obstacle


def _best(trials: Trials, settings: Best) -> tuple[list[dict[str, Any]], list[str]]:
    from .best import Candidate, Score, explore

    asks: dict[Candidate, tuple[Ask, int | None]] = {}
    for ask in trials.request.asks:
        words = (word.partition("=") for word in ask.arguments if not word.startswith("--"))
        own = tuple((key, value) for key, _, value in words if key != "batch_size")
        for rows in _ladder(trials, ask):
            asks[Candidate(own, rows or 0)] = ask, rows
    sign = -1 if settings.objective in ("step_ms", "memory") else 1

    def figure(trial: Trial) -> float | None:
        return trial.figure(settings.objective) if trial.fits else None

    def score(candidate: Candidate) -> Score:
        point, before = trials.plan(*asks[candidate]), len(trials.done)
        if point.skip:
            return Score(None, ran=False)
        value = figure(trial := trials.run(point))
        return Score(
            None if value is None else sign * value, trial.too_large, len(trials.done) > before
        )

    shared = trials.request.shared
    values = explore(list(asks), score, settings.trials, shared.seed) if asks else {}
    notes = [f"{len(trials.done)} of {plural(len(asks), 'configuration')} were run."]
    ranked = [trials.plan(*asks[c]) for c in sorted(values, key=values.__getitem__, reverse=True)]
    ranked = list({point.case.id: point for point in ranked}.values())

    # The best of many noisy trials was also lucky, so only launches after the choice count.
    size_of_final = max(settings.finalists, 1)
    launches = range(1, 1 + max(FINAL_LAUNCHES, shared.replicates)) if settings.finalists else [0]
    for start in range(0, len(ranked), size_of_final):
        final = ranked[start : start + size_of_final]
        figures: dict[str, list[Any]] = {point.case.id: [] for point in final}
        for replicate in launches:
            for point in final[:: -1 if replicate % 2 else 1]:
                figures[point.case.id].append(figure(trials.run(point, replicate)))
        if steady := [point for point in final if None not in figures[point.case.id]]:
            steady.sort(key=lambda point: -sign * statistics.fmean(figures[point.case.id]))
            first, *rest = (figures[point.case.id] for point in steady)
            finding = _finding(settings, first, trials.run(steady[0]))
            if _is_forecast(settings, steady[0]):
                finding += _rivals(settings, steady[0], trials)
            elif close := sum(not differ(first, other) for other in rest):
                finding += f" These launches cannot tell it from {plural(close, 'other finalist')}."
            return [_winner("best", steady[0], finding)], notes
    return [], [*notes, "None of them ran reliably within the memory limit."]


def _ladder(trials: Trials, ask: Ask) -> Sequence[int | None]:
    assert isinstance(ask.config, Config)
    point = trials.plan(ask, None)
    if point.skip or point.case.batch_size is None or ask.config.batch_size != "auto":
        return [] if point.skip else [point.case.batch_size]
    most = trials.settings.max_batch_size or BEST_MAX_BATCH_SIZE[point.case.device]
    sizes = trials.batch_sizes(ask, most)
    if ask.config.global_batch_size is not None:
        return sizes
    # 1, 2, 3, 4, 6, 8, 12 and so on.
    return [rows for rows in sizes if rows // (rows & -rows) in (1, 3)]


def _finding(settings: Best, figures: Sequence[float], trial: Trial) -> str:
    mean, half = statistics.fmean(figures), mean_interval(figures)
    peak = f"with a peak of {size(trial.memory_bytes)}"
    if _is_forecast(settings, trial.point):
        name = settings.objective.removesuffix("_per_device")
        return f"FORECAST {between(trial.record['summary'], name)} {_UNITS[name]}, {peak}."
    text = (
        size(int(mean))
        if settings.objective == "memory"
        else f"{number(mean)} {_UNITS[settings.objective]}"
    )
    spread = (
        "in one launch"
        if half is None
        else f"+- {half / mean:.1%} over {len(figures)} new launches"
    )
    return f"{text} {spread}, {peak}{' when emulated' * bool(trial.point.case.emulation)}."


def _is_forecast(settings: Best, point: Point) -> bool:
    return point.case.emulation is not None and settings.objective != "memory"


def _rivals(settings: Best, point: Point, trials: Trials) -> str:
    """How many of the others might be better, within their forecasts."""
    low, high = trials.run(point).forecast(settings.objective)
    others = {
        t.record["id"]: t.forecast(settings.objective) for t in trials.done.values() if t.fits
    }
    close = sum(a <= high and b >= low for id_, (a, b) in others.items() if id_ != point.case.id)
    overlap = f", which overlaps {plural(close, 'other forecast')}" if close else ""
    return f" It is ranked by the middle of that range{overlap}."
