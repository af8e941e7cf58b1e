"""Carries out either kind of search, and says what it found."""

import bisect
import statistics
from collections.abc import Callable, Sequence

from ..benchmarks.cases import CaseResults
from ..benchmarks.changes import Pair, judge_all
from ..benchmarks.emulation.arithmetic import least_bytes, likely_bytes, rough_step_s
from ..benchmarks.emulation.ranking import forecast_costs
from ..benchmarks.model.config import FINAL_LAUNCHES, Best, ModelConfig
from ..benchmarks.model.table import training_rows
from ..benchmarks.ranking import short_labels
from ..benchmarks.registry import cases_of
from ..benchmarks.standings import Standing, forecast_standing, standing
from ..display.text import abridged, joined, number, plural, size
from ..plan.request import RequestedPoint
from ..results.metrics import ENERGY, MEMORY, METRICS, TIME
from ..results.plan import Point
from ..results.records import SearchResult, Winner
from ..results.stats import mean_interval
from ..settings.parser import given
from .trials import Trial, Trials, metric_of

MAX_BATCH_SIZE = 4096
BEST_MAX_BATCH_SIZE = {"cuda": 512, "accelerator": 512, "cpu": 32}
# What is left of an emulation's promise if it probably does not fit.
UNLIKELY = 0.5
_MOST_NAMED = 3
# For the objectives without a gate of their own. Any other rate goes by the time.
_GATES = {"memory": MEMORY, "tokens_per_j": ENERGY}


def search(trials: Trials) -> SearchResult:
    settings = trials.settings
    winners, notes = _best(trials, settings) if isinstance(settings, Best) else _largest(trials)
    over = [t.record.id for t in trials.done.values() if t.too_large and t.memory_bytes]
    return SearchResult(winners=winners, over_limit=list(dict.fromkeys(over)), notes=notes)


def _winner(title: str, point: Point, finding: str) -> Winner:
    return Winner(title=title, id=point.case.id, finding=finding, arguments=list(point.arguments))


def _largest(trials: Trials) -> tuple[list[Winner], list[str]]:
    winners, notes = [], []
    for requested in trials.request.points:
        label = " ".join(requested.arguments)
        if skip := trials.plan(requested, None).skip:
            notes.append(f"{label} was skipped: {skip}")
            continue
        found, obstacle = _largest_of(trials, requested)
        winners += found
        notes += [] if found else [f"No batch fits for {label}: {obstacle}"]
    return winners, notes


def _largest_of(trials: Trials, requested: RequestedPoint) -> tuple[list[Winner], str]:
    assert isinstance(requested.config, ModelConfig)
    tried: dict[int, Trial] = {}

    def attempt(batch: int) -> Trial:
        return tried.setdefault(batch, trials.run(trials.plan(requested, batch)))

    sizes = trials.batch_sizes(requested, trials.settings.max_batch_size or MAX_BATCH_SIZE)
    largest, beyond = find_largest(sizes, given(requested.config.batch_size) or 1, attempt)
    obstacle = f"{beyond} {tried[beyond].obstacle}." if beyond else "No larger one is allowed."
    if largest is None:
        return [], obstacle
    point = tried[largest].point
    again = [trials.run(point, replicate) for replicate in range(1, requested.config.replicates)]
    if failed := sum(not trial.fits for trial in again):
        obstacle += f" It did not fit in {failed} of {len(again) + 1} launches."
    finding = f"batch_size={largest}, in {size(tried[largest].memory_bytes)}. {obstacle}"
    rates = {n: rate for n, t in tried.items() if t.fits and (rate := t.value("samples_per_s"))}
    fastest = max(rates, key=rates.__getitem__, default=largest)
    winners = [_winner("largest", point, finding)]
    if fastest != largest and _is_faster(tried[fastest], tried[largest]):
        gave = "is forecast to give" if point.case.emulation else "gave"
        finding = (
            f"batch_size={fastest} {gave} {number(rates[fastest])} samples/s, and the largest "
            f"{number(rates[largest])}, in one launch each."
        )
        winners.append(_winner("fastest", tried[fastest].point, finding))
    return winners, obstacle


def _is_faster(one: Trial, other: Trial) -> bool:
    cases = cases_of([one.record, other.record])
    if one.point.case.emulation:
        costs = {case: forecast_costs(case.summary, "samples_per_s") for case in cases}
        return not forecast_standing(costs).tied
    return judge_all([Pair(*cases)])[0][TIME.name].worse


def _best(trials: Trials, settings: Best) -> tuple[list[Winner], list[str]]:
    from .best import Candidate, Score, explore, follow

    choices: dict[Candidate, tuple[RequestedPoint, int | None]] = {}
    for requested in trials.request.points:
        words = (word.partition("=") for word in requested.arguments if not word.startswith("--"))
        own = tuple((key, value) for key, _, value in words if key != "batch_size")
        for batch in _ladder(trials, requested):
            choices[Candidate(own, batch or 0)] = requested, batch
    goal = settings.objective
    sign = -1 if goal == "memory" or METRICS[metric_of(goal)].better == "lower" else 1

    def value_of(trial: Trial) -> float | None:
        return trial.value(settings.objective) if trial.fits else None

    out_of_time = []

    def score(candidate: Candidate) -> Score:
        point, before = trials.plan(*choices[candidate]), len(trials.done)
        if point.skip:
            return Score(None, ran=False)
        if not (trials.has_record(point) or trials.has_time_for([point])):
            out_of_time.append(candidate)
            return Score(None, ran=False)
        value = value_of(trial := trials.run(point))
        return Score(value and sign * value, trial.too_large, ran=len(trials.done) > before)

    shared, possible, promises = trials.request.shared, list(choices), {}
    if isinstance(shared, ModelConfig) and shared.emulate:
        points = {own: trials.plan(*choices[own]) for own in choices}
        possible = [
            own
            for own, point in points.items()
            if point.skip or not trials.exceeds_memory(point, least_bytes)
        ]
        promises = {own: _promise(points[own], goal) for own in possible if not points[own].skip}
        tight = [own for own in promises if trials.exceeds_memory(points[own], likely_bytes)]
        promises |= {own: UNLIKELY * promises[own] for own in tight}
    if promises and all(promises.values()):
        values = follow(promises, score, settings.trials)
    else:
        values = explore(possible, score, settings.trials, shared.seed) if possible else {}
    notes = [f"{len(trials.done)} of {plural(len(choices), 'configuration')} were run."]
    if ruled_out := len(choices) - len(possible):
        notes.append(f"By arithmetic, {ruled_out:,} cannot fit in the memory.")
    if out_of_time:
        notes.append(f"search.budget_s={settings.budget_s:g} left no time for more.")
    ranked = [trials.plan(*choices[own]) for own in sorted(values, key=lambda own: -values[own])]
    ranked = list({point.case.id: point for point in ranked}.values())

    # The best of many noisy trials was also lucky, so only launches after the choice count.
    size_of_final = max(settings.finalists, 1)
    launches = range(1, 1 + max(FINAL_LAUNCHES, shared.replicates)) if settings.finalists else [0]
    if settings.finalists and not trials.has_time_for(ranked[:size_of_final] * len(launches)):
        launches = [0]
        notes.append("There was no time to run the finalists again, so the winner has one launch.")
    for start in range(0, len(ranked), size_of_final):
        final = ranked[start : start + size_of_final]
        launched: dict[str, list[Trial]] = {point.case.id: [] for point in final}
        for replicate in launches:
            for point in final[:: -1 if replicate % 2 else 1]:
                launched[point.case.id].append(trials.run(point, replicate))
        if steady := [own for own in launched.values() if all(map(value_of, own))]:
            return [_best_of(steady, settings, trials, sign)], notes
    if not values and any(trial.fits for trial in trials.done.values()):
        return [], [*notes, f"None of those that fit has a value of {goal}."]
    return [], [*notes, "None of them ran reliably within the memory limit."]


def _best_of(finalists: Sequence[list[Trial]], settings: Best, trials: Trials, sign: int) -> Winner:
    """The leader is named even in a tie, since the user needs some command to run."""
    goal = settings.objective
    # Without a final, or for a forecast, every trial that fits is a rival.
    rivals = {own[0].record.id: own for own in finalists}
    if len(finalists[0]) == 1 or _is_forecast(settings, finalists[0][0].point):
        firsts = (t for (_, replicate), t in trials.done.items() if replicate == 0)
        lone = {t.record.id: [t] for t in firsts if t.fits and t.value(goal)}
        again = {case_id for case_id, replicate in trials.done if replicate}
        rivals |= {case_id: own for case_id, own in lone.items() if case_id not in again}
    cases = cases_of(trial.record for own in rivals.values() for trial in own)
    values = {t.record.key: t.value(goal) or 0.0 for own in rivals.values() for t in own}
    found: Standing | None
    if _is_forecast(settings, finalists[0][0].point):
        costs = {case: _forecast_costs(case, goal) for case in cases}
        found = forecast_standing(costs, eligible=cases[: len(finalists)])
    else:
        gate = _GATES.get(goal) or METRICS[metric_of(goal)].gate or TIME
        found = standing(cases, gate.name, lambda record: values[record.key] ** -sign)
    assert found is not None
    launches = rivals[found.leader.id]
    figures = [values[trial.record.key] for trial in launches]
    finding = _finding(settings, figures, launches[0], found.leader)
    if found.tied:
        names = abridged(short_labels([found.leader, *found.tied])[1:], _MOST_NAMED, "; ")
        how = "These launches cannot tell it from" if found.changes else "Its forecast overlaps"
        finding += f" No clear winner. {how} {plural(len(found.tied), 'other')}: {names}."
    return _winner("best", launches[0].point, finding)


def _forecast_costs(case: CaseResults, goal: str) -> list[float]:
    name = goal.removesuffix("_per_device")
    devices = 1 if name == goal else case.case.world_size
    return [cost * devices for cost in forecast_costs(case.summary, name)]


def _promise(point: Point, goal: str) -> float:
    """The higher the better, by rough arithmetic. 0 where that says nothing."""
    case, step_s = point.case, rough_step_s(point.case)
    if step_s is None or goal == "memory":
        return 0.0
    work = (case.global_batch_size or 1) * ((case.seq_len or 1) if "tokens" in goal else 1)
    per = case.world_size if goal.endswith("_per_device") else 1
    return (1 if goal == "step_ms" else work / per) / step_s


def _ladder(trials: Trials, requested: RequestedPoint) -> Sequence[int | None]:
    assert isinstance(requested.config, ModelConfig)
    point = trials.plan(requested, None)
    if point.skip or point.case.batch_size is None or requested.config.batch_size != "auto":
        return [] if point.skip else [point.case.batch_size]
    most = trials.settings.max_batch_size or BEST_MAX_BATCH_SIZE[point.case.device]
    sizes = trials.batch_sizes(requested, most)
    if requested.config.global_batch_size is not None:
        return sizes
    # 1, 2, 3, 4, 6, 8, 12 and so on.
    return [batch for batch in sizes if batch // (batch & -batch) in (1, 3)]


def _finding(settings: Best, values: Sequence[float], trial: Trial, case: CaseResults) -> str:
    mean, half, objective = statistics.fmean(values), mean_interval(values), settings.objective
    peak = f"with a peak of {size(trial.memory_bytes)}"
    if _is_forecast(settings, trial.point):
        summary, name = case.summary, f"forecast_{objective.removesuffix('_per_device')}"
        name = name if summary.forecast_step_ms else f"{name}_low"
        training = (
            f"That is {text}." for _, text in training_rows(trial.record.replace(summary=summary))
        )
        return joined(f"{METRICS[name].label} {summary.text(name)}, {peak}.", *training)
    text = size(int(mean))
    if objective != "memory":
        metric = METRICS[metric_of(objective)]
        text = f"{metric.label} {metric.unit.text(mean)}"
    spread = "in one launch"
    if half is not None and mean:
        spread = f"+- {half / mean:.1%} over {len(values)} new launches"
    return f"{text} {spread}, {joined(peak, trial.point.case.emulation and 'when emulated')}."


def _is_forecast(settings: Best, point: Point) -> bool:
    return point.case.emulation is not None and settings.objective != "memory"


# So many failures in a row that are not about memory end the climb.
PATIENCE = 2


def find_largest(
    sizes: Sequence[int], first: int, attempt: Callable[[int], Trial]
) -> tuple[int | None, int | None]:
    """By doubling and bisecting: the largest of `sizes` that fits, and the next one, if any."""
    low, high, failures = -1, len(sizes), 0
    index = min(bisect.bisect_left(sizes, first), len(sizes) - 1)
    while index >= 0:
        result = attempt(sizes[index])
        if result.fits:
            low, high, failures = index, len(sizes), 0
        else:
            high, failures = min(high, index), failures + 1
        if result.too_large or failures == PATIENCE or index == len(sizes) - 1:
            break
        index = max(index + 1, bisect.bisect_right(sizes, 2 * sizes[index]) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if attempt(sizes[middle]).fits else (low, middle)
    return sizes[low] if low >= 0 else None, sizes[high] if high < len(sizes) else None
