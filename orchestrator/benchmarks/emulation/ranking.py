"""The best forecast among the emulations of one model, and what sets the next one back."""

from collections.abc import Iterator
from dataclasses import replace

from ...display.text import duration, joined, plural, span
from ...results.metrics import METRICS, Summary
from ..cases import CaseResults, Cases
from ..causes import BUBBLE_KEYS, COMMUNICATION_KEYS, Cause, compute_cause, explained, traffic
from ..changes import Pair
from ..model.ranking import rate_metric, unit_of
from ..ranking import Headline, Names, headline
from ..standings import FORECAST_MARGIN, forecast_standing
from .replay import BUBBLE, CONTENTION, JITTER

EXPOSED = "exposed communication"


def estimate(summary: Summary, name: str) -> float | None:
    """Of a step or a rate. For an emulation that was stored without one, the range's middle."""
    ends = [summary.value(f"forecast_{name}_{end}") for end in ("low", "high")]
    middle = None if None in ends else METRICS[f"forecast_{name}"].replicates(ends)
    return summary.value(f"forecast_{name}") or middle


def forecast_costs(summary: Summary, name: str) -> list[float]:
    """The estimate, or else the ends of the range, turned so that lower is better."""
    fields = [""] if summary.forecast_step_ms else ["_low", "_high"]
    values = [summary.value(f"forecast_{name}{end}") for end in fields]
    return values if name == "step_ms" else [1 / value for value in values]


def lost_ms(summary: Summary) -> dict[str, float]:
    """What a forecast adds to the measured compute. All groups' collectives count as one cause."""
    found = dict.fromkeys((EXPOSED, BUBBLE, CONTENTION, JITTER), 0.0)
    for cause, ms in (summary.forecast_lost_ms or {}).items():
        found[cause if cause in found else EXPOSED] += ms
    return found


def fastest_forecast(names: Names) -> Iterator[Headline]:
    forecast = [case for case in names if case.summary.forecast_step_ms_low]
    fitting = [case for case in forecast if case.summary.forecast_fit != "no"]
    if not forecast:
        yield _without_forecast(names)
        return
    ranked = fitting or forecast
    low = rate_metric(ranked, "forecast_{}_per_s_low") or "forecast_step_ms_low"
    name = low.removeprefix("forecast_").removesuffix("_low")
    found = forecast_standing({case: forecast_costs(case.summary, name) for case in ranked})
    best, *others = found.order
    if not fitting:
        remark = "The forecast memory is more than a GPU of the cluster has."
        yield Headline("FORECAST", "Does not fit" if len(ranked) == 1 else "None fits", "", remark)
        return

    def value(case: CaseResults) -> float:
        return estimate(case.summary, name) or 0.0

    title = "Fastest FORECAST" if others else "FORECAST"
    own = headline(title, found, names, value, METRICS[low].unit.text)
    figure = own.value if own.tied or best.summary.forecast_step_ms else best.summary.text(low)
    too_large, without = len(forecast) - len(fitting), len(names) - len(forecast)
    remark = joined(
        "Not measured.",
        len({case.shown["network.id"] for case in ranked}) == 1
        and f"{f'For {best.case.world_size:,} ranks on' if len(names) == 1 else 'On'} "
        f"network={best.shown['network']}.",
        own.remark or (others and _lead(ranked)),
        too_large and f"{plural(too_large, 'case does', 'cases do')} not fit in the memory.",
        without and f"{plural(without, 'case has', 'cases have')} no network, and so no forecast.",
    )
    beaten = next((case for case in others if case not in found.tied), None)
    why = beaten and _why(Pair(beaten, best))
    yield replace(
        own,
        value=f"{figure} {'per step' if name == 'step_ms' else unit_of(low)}",
        remark=remark,
        why=f"{names[beaten]} is forecast to be slower than {names[best]}. {why}"
        if beaten and why
        else "",
    )


def _lead(cases: Cases) -> str:
    """Estimates are told apart by a margin, though their ranges may well overlap."""
    if all(case.summary.forecast_step_ms for case in cases):
        return f"It leads the next by over {FORECAST_MARGIN:.0%}."
    return "No other forecast overlaps it."


def _without_forecast(names: Names) -> Headline:
    """Compute alone ranks nothing, since layouts trade it for communication."""
    remark = (
        "Measured without communication. A forecast needs a network, such as network=h100_ib400."
    )
    name = plural(len(names), "case")
    if len(names) == 1:
        ((case, name),) = names.items()
        remark = f"One of {plural(case.case.world_size, 'rank')}. {remark}"
    value = span((case.time for case in names), duration)
    return Headline("Compute", name, f"{value} per step", remark, list(names))


def _why(sides: Pair) -> str | None:
    slow_ms, fast_ms = (side.summary.forecast_step_ms for side in sides)
    if slow_ms is None or fast_ms is None:
        return None
    slow, fast = (lost_ms(side.summary) for side in sides)
    causes = [
        Cause(EXPOSED, slow[EXPOSED], fast[EXPOSED], COMMUNICATION_KEYS, traffic(sides)),
        Cause("the pipeline bubble", slow[BUBBLE], fast[BUBBLE], BUBBLE_KEYS),
        compute_cause(sides, slow_ms - sum(slow.values()), fast_ms - sum(fast.values())),
    ]
    return explained(sides, causes, slow_ms, fast_ms, "forecast")
