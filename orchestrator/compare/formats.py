"""A comparison as text for the terminal, as Markdown for a pull request, and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..benchmarks.changes import UNCLEAR, Change
from ..display import markdown
from ..display.markdown import code, text
from ..display.tables import Footnotes, Row, labelled, paragraphs, table, wrapped
from ..display.text import MISSING, joined, number, plural
from ..results.files import to_json
from ..results.metrics import METRICS
from ..results.stats import ALPHA
from .cases import ComparedCase
from .gate import Comparison, GateOutcome, Listed

TITLES = ("base", "new", "ratio", "95% interval", "n")


def cells(change: Change) -> list[str]:
    """Under TITLES."""
    interval = MISSING
    if change.ratio is not None and change.ratio.basis == "exact":
        interval = "exact"
    elif change.interval is not None:
        interval = "-".join(map(factor, change.interval))
    values = map(METRICS[change.metric].unit.text, (change.base, change.new))
    launches = "/".join(map(str, dict.fromkeys(change.launches)))
    return [*values, factor(change.factor), interval, launches]


def factor(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.3f}" if 0.01 <= value < 10 else number(value, 3) if value >= 1e-4 else "0.000"


def lists(result: Comparison) -> Iterator[tuple[str, Sequence[Listed]]]:
    titled = {
        "Failing" if result.violations is None else "Newly failing": result.newly_failing,
        "Missing": result.missing,
        "Changed loss": [Listed(row.name, row.label, row.loss) for row in result.rows if row.loss],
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
    if result.outcome is None:
        return None
    if result.outcome is GateOutcome.FAILED:
        return f"FAILED: {'; '.join(result.violations or ())}."
    if result.outcome is GateOutcome.INCONCLUSIVE:
        doubts = joined(*result.doubts, _worst_suspect(result), by="; ")
        status = "1, as the policy has" if result.violations else "0 unless the policy has"
        return f"INCONCLUSIVE: {doubts}. The exit status is {status} fail_on.inconclusive."
    cases = [row.changes for row in result.rows]
    caveats = {
        "undecided": sum(any(c.verdict == UNCLEAR for c in own) for own in cases),
        "of them worse by the estimate, but out of the gate": sum(
            any(c.suspect for c in own) for own in cases
        ),
        "missing": len(result.missing),
        "worse, but out of the gate": sum(any(c.worse for c in own) for own in cases),
    }
    told = (f"; {count} {what}" for what, count in caveats.items() if count)
    return f"PASSED: no regression found{''.join(told)}."


def _worst_suspect(result: Comparison) -> str | None:
    suspects = [(change, row) for row in result.rows for change in row.suspects]
    if not suspects:
        return None
    change, row = max(suspects, key=lambda own: (own[0].wholly_beyond, own[0].factor or 0))
    span = change.interval and "({} to {})".format(*map(factor, change.interval))
    return joined(
        f"the worst has {factor(change.factor)}", span, f"times the base's {row.name_of(change)}"
    )


_MOST_LISTED = 50


def render(result: Comparison) -> str:
    counts = [line for name, own in tallies(result).items() for line in wrapped(f"{name:9}", own)]
    differing = [(f"  {name}", f"{base} -> {new}") for name, base, new in result.differences]
    sections = [
        [*wrapped("base  ", result.base), *wrapped("new   ", result.new)],
        _table(result),
        *([title, *_listed(listed)] for title, listed in lists(result)),
        ["What differs", *labelled(differing)] if differing else [],
        [line for note in result.notes for line in wrapped("note: ", note)],
        [*counts, *wrapped("", method(result))] if result.changes else [],
        wrapped("", outcome(result) or ""),
    ]
    return "\n".join(paragraphs(sections))


def _table(result: Comparison) -> list[str]:
    notes, rows = Footnotes(), []
    for case in result.rows:
        marks = (f"({mark})" for mark in case.marks)
        above = wrapped("", joined(case.name, *marks, notes.marks(case.warnings)))
        for change in case.changes:
            loud = change.worse and case.gates(change.gate.name) and result.violations is not None
            below = wrapped(" " * 11, f"({change.remark})") if change.remark else []
            below += wrapped("    ", case.why(change) or "")
            below += wrapped("  ", case.payoff or "") if change is case.changes[-1] else []
            verdict = change.verdict.upper() if loud else change.verdict
            verdict += ", looks worse" if change.suspect else ""
            rows.append(Row(f"  {case.name_of(change)}", cells(change), verdict, above, below))
            above = []
        rows += [Row("", above=above)] if above else []
    return [*table(TITLES, rows), *notes.lines()] if rows else []


def _listed(listed: Sequence[Listed]) -> Iterator[str]:
    for name, _, detail in listed[:_MOST_LISTED]:
        yield from [*wrapped("  ", name), *wrapped("    ", detail)]
    if len(listed) > _MOST_LISTED:
        yield f"  and {len(listed) - _MOST_LISTED:,} more, which format=json lists"


# GitHub refuses a comment of over 65,536 characters.
MAX_CHARACTERS = 60_000
_TITLES = ("Case", "Metric", "Base", "New", "Ratio", "95% interval", "n", "Verdict")


def as_markdown(result: Comparison) -> str:
    most = 256
    while len(page := _markdown(result, most)) > MAX_CHARACTERS and most:
        most //= 2
    return page


def _markdown(result: Comparison, most: int) -> str:
    def cut(items: Sequence[Any]) -> list[str]:
        return [f"And {len(items) - most:,} more."] if len(items) > most else []

    def bullets(title: str, lines: Sequence[str]) -> list[str]:
        shown = "\n".join(f"- {line}" for line in lines[:most])
        return [f"**{title}**", shown, *cut(lines)] if lines else []

    def metrics(rows: Sequence[ComparedCase]) -> list[str]:
        cells = [cells for row in rows[:most] for cells in _cells(row)]
        return [markdown.table(_TITLES, cells, right=_TITLES[2:-1]), *cut(rows)] if rows else []

    def folded(title: str, parts: Sequence[str]) -> list[str]:
        return [f"<details><summary>{title}</summary>", *parts, "</details>"] if parts else []

    changed = [row for row in result.rows if _stands_out(row)]
    changed.sort(key=lambda row: (not row.regressed, -_worst(row)))
    rest = [row for row in result.rows if not _stands_out(row)]
    counts = "; ".join(f"{name}: {own}" for name, own in tallies(result).items())
    parts = [
        f"### Benchmarks {outcome(result) or 'compared'}",
        f"{code(result.new)} against {code(result.base)}. {counts.capitalize()}".strip(". ") + ".",
        *metrics(changed),
    ]
    for title, listed in lists(result):
        parts += bullets(title, [f"{code(name)}: {text(detail)}" for name, _, detail in listed])
    causes = ((row, row.why(change)) for row in changed[: most + 1] for change in row.changes)
    parts += bullets("Why", [f"{code(row.name)}: {text(why)}" for row, why in causes if why])
    payoffs = [f"{code(row.name)}: {row.payoff}" for row in result.rows if row.payoff]
    parts += bullets("Compiling", payoffs)
    parts += [f"> {text(note)}" for note in result.notes[: most + 4]]
    parts += folded(f"No change was found in {len(rest):,} of the cases", metrics(rest))
    warnings = [f"{code(row.name)}: {text(own)}" for row in result.rows for own in row.warnings]
    parts += bullets("Warnings", warnings)
    if result.differences:
        rows = [list(map(code, difference)) for difference in result.differences]
        parts += [markdown.table(("What differs", "Base", "New"), rows[:most]), *cut(rows)]
    return "\n\n".join([*parts, method(result)])


def _stands_out(row: ComparedCase) -> bool:
    return any(change.worse or change.better or change.suspect for change in row.changes)


def _worst(row: ComparedCase) -> float:
    return max((change.factor or 1.0 for change in row.changes), default=1.0)


def _cells(row: ComparedCase) -> list[list[str]]:
    name = " ".join([code(row.name), *(f"({text(mark)})" for mark in row.marks)])
    found: list[list[str]] = []
    for change in row.changes:
        verdict = f"**{change.verdict}**" if change.worse else change.verdict
        verdict += ", **looks worse**" if change.suspect else ""
        verdict += f" ({text(change.remark)})" if change.remark else ""
        found.append(["" if found else name, row.name_of(change), *cells(change), verdict])
    return found


def as_json(result: Comparison) -> str:
    lists = ("newly_failing", "missing", "others", "differences")
    document = {
        "base": result.base,
        "new": result.new,
        "outcome": result.outcome and result.outcome.value,
        "passed": _passed(result),
        "doubts": result.doubts,
        "faults": result.violations or [],
        "cases": list(map(_case, result.rows)),
        **{name: [item._asdict() for item in getattr(result, name)] for name in lists},
        "notes": result.notes,
    }
    return to_json(document, indent=2)


def _passed(result: Comparison) -> bool | None:
    """It follows the exit status, but is never true beside an interval that is all regression."""
    if result.violations:
        return False
    beyond = any(change.wholly_beyond for row in result.rows for change in row.suspects)
    return None if beyond or result.outcome is None else True


def _case(row: ComparedCase) -> dict[str, Any]:
    metrics = {
        change.gate.name: {
            "field": change.metric,
            "base": change.base,
            "new": change.new,
            "ratio": change.factor,
            "interval": change.interval,
            "launches": change.launches,
            "basis": change.ratio and change.ratio.basis,
            "p": change.p,
            "verdict": change.verdict,
            "remark": change.remark,
            "why": row.why(change),
        }
        for change in row.changes
    }
    return {
        "name": row.name,
        "label": row.label,
        "base_id": row.pair.base.id,
        "new_id": row.pair.new.id,
        "command": row.pair.new.command,
        "marks": row.marks,
        "regressed": row.regressed,
        "inconclusive": bool(row.suspects),
        **metrics,
        "changed_loss": row.loss,
        "payoff": row.payoff,
        "warnings": row.warnings,
    }
