"""The fastest and the leanest among the configurations of one model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ...display.text import duration, joined, number, plural
from ...results.metrics import BYTES, ENERGY, MEMORY, METRICS, TIME
from ..cases import CaseResults, Cases, Mark
from ..causes import why_larger, why_slower
from ..ranking import Headline, Names, Ranking, contenders, families, headline, short_labels
from ..standings import standing

# How a model is run, as against what it computes.
CONFIGURATION = (
    "strategy.", "executor.", "precision.", "env.", "world_size", "batch_size", "grad_accum",
    "global_batch_size", "checkpointing", "optimizer_impl", "warmup", "steps", "seed", "network.",
    "checkpoint_every",
)  # fmt: skip
# A case can win by these alone, without being the better way to run the same job.
_UNEQUAL = {
    "precision": "precision", "global_batch_size": "global batch", "world_size": "number of ranks",
}  # fmt: skip
_LATENCIES = ("ttft", "tpot")
SHARED_CAVEAT = "The ranks shared one GPU, so their times say nothing about a real job's speed."


def rank_models(cases: Cases, speed: Callable[[Names], Iterator[Headline]]) -> Iterator[Ranking]:
    for title, family in families([c for c in cases if not c.over_limit], CONFIGURATION).items():
        names = dict(zip(family, short_labels(family), strict=True))
        # A search has chosen among its trials, by launches that the choice did not bias.
        found = [
            Headline(f"Search: {own['title']}", names[case], "", own["finding"], [case])
            for case in family
            for own in case.won
        ]
        if found:
            yield Ranking(title, found, [case for case in family if case.trial])
        ranked = [case for case in family if not case.trial]
        sound, caveats = contenders(ranked)
        if names := {case: names[case] for case in sound}:
            timed = len(sound) == 1 or Mark.SHARED_GPU not in sound[0].marks
            headlines = [*(speed(names) if timed else ()), *_leanest(names)]
            if len(ranked) == 1:
                headlines[1:] = [replace(own, name="") for own in headlines[1:]]
            yield Ranking(title, headlines, ranked, [*caveats, *_caveats(sound)])


def _caveats(cases: Cases) -> Iterator[str]:
    unequal = [word for key, word in _UNEQUAL.items() if len({c.shown.get(key) for c in cases}) > 1]
    if len({case.settings.get("network") for case in cases}) > 1:
        unequal.append("network")
    if unequal:
        *others, last = unequal
        words = joined(", ".join(others), last, by=" and ")
        yield f"These {len(cases)} cases differ in {words}."
    if Mark.SHARED_GPU in cases[0].marks:
        yield SHARED_CAVEAT


def rate_metric(cases: Iterable[CaseResults], pattern: str = "{}_per_s") -> str | None:
    """The throughput that all of them have."""
    names = [pattern.format(unit) for unit in ("tokens", "samples")]
    return next((name for name in names if all(c.summary.value(name) for c in cases)), None)


def unit_of(rate: str) -> str:
    return METRICS[rate].label.removeprefix("FORECAST ").lower()


def fastest(names: Names) -> Iterator[Headline]:
    rate, found = rate_metric(names), standing(list(names), TIME.name)
    assert found is not None
    best, *others = found.order
    unit = best.step_name
    step = f"{duration(best.time)} per {unit}"

    def value(case: CaseResults) -> float:
        return case.summary.value(rate) if rate else case.time

    lead = others and _lead(value(best) / value(others[0]), names[others[0]])
    title, remark = "Fastest" if others else "Throughput", joined(rate and f"{step}.", lead)
    own = headline(title, found, names, value, number if rate else duration, remark)
    # Where the first few are tied, the reason is given for the first that is not.
    beaten = next((case for case in others if case not in found.tied), None)
    why = beaten and why_slower(beaten, best)
    yield replace(
        own,
        value=f"{own.value} {unit_of(rate) if rate else f'per {unit}'}",
        why=f"{names[beaten]} is slower than {names[best]}. {why}" if beaten and why else "",
    )
    for gate in _LATENCIES:
        yield from _lowest(gate, names)
    yield from _least_energy(names)


def _lead(ratio: float, name: str) -> str:
    """Of two rates, or of two times."""
    factor = max(ratio, 1 / ratio)
    if factor < 2:
        return f"{factor - 1:.1%} ahead of {name}."
    return f"{number(factor, 3)} times as fast as {name}."


def _lowest(gate: str, names: Names) -> Iterator[Headline]:
    if found := standing(list(names), gate):
        metric = METRICS[field := found.leader.metric(gate)]
        title = joined(len(names) > 1 and "Lowest", metric.label)
        yield headline(title, found, names, lambda c: c.summary.value(field), metric.unit.text)


def _least_energy(names: Names) -> Iterator[Headline]:
    if (found := standing(list(names), ENERGY.name)) is None:
        return
    per_token = all(case.summary.tokens_per_j for case in found.order)
    per = f"per {found.leader.step_name}"
    field, unit = ("tokens_per_j", "tokens/J") if per_token else ("energy_j", f"J {per}")
    title, best = "Least energy" if found.order[1:] else "Energy", found.leader.summary
    step = f"{best.text('energy_j')} {per}, at {best.text('power_w')} on all GPUs."
    own = headline(title, found, names, lambda case: case.summary.value(field), number, step)
    unknown = len(names) - len(found.order)
    lacking = unknown and f"{plural(unknown, 'case has', 'cases have')} no energy reading."
    yield replace(own, value=f"{own.value} {unit}", remark=joined(own.remark, lacking))


def _leanest(names: Names) -> Iterator[Headline]:
    if (found := standing([case for case in names if case.memory], MEMORY.name)) is None:
        return
    lean, largest = found.leader, found.order[-1]
    beaten = largest is not lean and largest not in found.tied
    own = headline("Leanest" if len(names) > 1 else "Memory", found, names, _memory, BYTES.text)
    rank = "an emulated rank" if lean.case.emulation else "a rank"
    remark = joined(
        f"Peak {'host' if lean.case.device == 'cpu' else 'GPU'} memory of {rank}.",
        own.remark,
        beaten and f"The largest needs {BYTES.text(largest.memory)}.",
    )
    why = beaten and why_larger(largest, lean)
    told = f"{names[largest]} needs more than {names[lean]}. {why}" if why else ""
    yield replace(own, remark=remark, why=told)


def _memory(case: CaseResults) -> float:
    return case.memory or 0
