"""The fastest and the leanest among the variants of one operator."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from ...display.units import duration, number
from ...results.metrics import BYTES
from ...results.stats import geometric_mean, grouped
from ..cases import CaseResults
from ..ranking import Headline, Ranking, families

OF_AN_OPERATOR = ("shape", "op.inputs", "variant")
_TIE = 0.02


def rank_variants(cases: Sequence[CaseResults]) -> Iterator[Ranking]:
    """A variant without a speed-up does other work than the reference, and is not ranked."""
    for title, family in families(cases, OF_AN_OPERATOR).items():
        ranked = [case for case in family if case.summary.speedup] or family
        sizes = grouped(ranked, lambda c: (c.settings.get("shape"), c.settings.get("op.inputs")))
        headlines = []
        for metric, read in (("time", attrgetter("time")), ("memory", attrgetter("memory"))):
            shapes = (
                {str(case.case.variant): read(case) for case in own if read(case) is not None}
                for own in sizes.values()
            )
            if measured := list(filter(None, shapes)):
                headlines.append(_best_variant(metric, measured, ranked[0].summary.reference))
        yield Ranking(title, headlines)


def _best_variant(
    metric: str, shapes: Sequence[Mapping[str, float]], reference: str | None
) -> Headline:
    """By the geometric mean of times, or the sum of memory, which can be zero."""

    def share(one: str, other: str) -> float:
        both = [(own[one], own[other]) for own in shapes if one in own and other in own]
        if metric == "time":
            return geometric_mean([a / b for a, b in both] or [1.0])
        return (sum(a for a, _ in both) + 1) / (sum(b for _, b in both) + 1)

    counts = Counter(variant for own in shapes for variant in own)
    # One that fails at some shapes cannot be the best of all.
    whole = [variant for variant, count in counts.items() if count == max(counts.values())]
    best, *rest = sorted(whole, key=lambda variant: share(variant, whole[0]))
    values = [own[best] for own in shapes if best in own]
    ends = (min(values), max(values))
    texts = (duration(end) if metric == "time" else f"+{BYTES.text(end)}" for end in ends)
    shown = " to ".join(dict.fromkeys(texts))
    if len(counts) == 1:
        return Headline(metric.capitalize(), str(best), shown, "The only variant.")
    remarks = []
    if reference in counts and reference is not None and share(best, reference) < 1 - _TIE:
        part = share(best, reference)
        remarks.append(f"{shown}.")
        shown = f"{number(1 / part, 3)}x {reference}"
        if metric == "memory":
            shown = f"{'<1%' if part < 0.005 else format(part, '.0%')} of {reference}'s"
    if len(shapes) > 1:
        wins = sum(own.get(best) == min(own.values()) for own in shapes)
        how = "geometric mean" if metric == "time" else "sum"
        remarks.append(f"By the {how} over {len(shapes):,} shapes, and best at {wins:,}.")
    if close := [str(variant) for variant in rest if share(variant, best) < 1 + _TIE]:
        remarks.append(f"Within {_TIE:.0%} of it: {', '.join(close)}.")
    return Headline(
        "Fastest" if metric == "time" else "Leanest", str(best), shown, " ".join(remarks)
    )
