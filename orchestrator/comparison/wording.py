"""The words that the terminal and Markdown share."""

from collections.abc import Iterator, Sequence

from ..analysis.units import MISSING, figure, number, plural
from .changes import UNCLEAR, Change
from .gate import Comparison, Listed
from .ratios import ALPHA

TITLES = ("base", "new", "ratio", "95% interval", "n")


def cells(change: Change) -> list[str]:
    """Under TITLES."""
    interval = MISSING
    if change.ratio is not None and change.ratio.basis == "exact":
        interval = "exact"
    elif change.interval is not None:
        interval = "-".join(map(factor, change.interval))
    return [
        figure(change.metric, change.base),
        figure(change.metric, change.new),
        factor(change.factor),
        interval,
        "/".join(map(str, dict.fromkeys(change.launches))),
    ]


def factor(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.3f}" if 0.01 <= value < 10 else number(value, 3) if value >= 1e-4 else "0.000"


def lists(result: Comparison) -> Iterator[tuple[str, Sequence[Listed]]]:
    titled = {
        "Failing" if result.faults is None else "Newly failing": result.newly_failing,
        "Missing": result.missing,
        "Changed loss": [Listed(row.label, row.loss) for row in result.rows if row.loss],
        "Not compared": result.others,
    }
    return ((title, listed) for title, listed in titled.items() if listed)


def tallies(result: Comparison) -> dict[str, str]:
    return {
        metric: ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        for metric, counts in result.tally.items()
    }


def method(result: Comparison) -> str:
    bases = [change.ratio.basis for change in result.changes if change.ratio]
    assumes = any(change.ratio and change.ratio.assumes for change in result.changes)
    words = "A ratio is new over base, and n counts launches."
    if "rounds" in bases:
        words += " Intervals hold whenever the rounds stop."
    if (tests := len(bases) - bases.count("exact")) > 1:
        words += (
            f" Verdicts are corrected for {plural(tests, 'comparison')}, so that the chance of any"
            f" false one is at most {ALPHA:.0%}."
        )
        words = words[:-1] + ", if the assumed noise holds." if assumes else words
    return words


def outcome(result: Comparison) -> str | None:
    if result.faults is None:
        return None
    if result.faults:
        return f"FAILED: {'; '.join(result.faults)}."
    doubts = {
        "undecided": sum(any(c.verdict == UNCLEAR for c in row.changes) for row in result.rows),
        "of them worse by the estimate": sum(
            any(c.suspect for c in r.changes) for r in result.rows
        ),
        "missing": len(result.missing),
        "worse, but out of the gate": sum(any(c.worse for c in r.changes) for r in result.rows),
    }
    told = (f"; {count} {what}" for what, count in doubts.items() if count)
    return f"PASSED: no regression found{''.join(told)}."
