"""A comparison as Markdown for a pull request, and as JSON for programs."""

from collections.abc import Sequence
from typing import Any

from ..analysis.markdown import code, table, text
from ..records.files import to_json
from . import wording
from .gate import Comparison
from .rows import Row

# GitHub refuses a comment of over 65,536 characters.
MAX_CHARACTERS = 60_000
_TITLES = ("Case", "Figure", "Base", "New", "Ratio", "95% interval", "n", "Verdict")


def as_markdown(result: Comparison) -> str:
    most = 256
    while len(page := _markdown(result, most)) > MAX_CHARACTERS and most:
        most //= 2
    return page


def _markdown(result: Comparison, most: int) -> str:
    def cut(items: Sequence[Any]) -> list[str]:
        return [f"And {len(items) - most:,} more."] * (len(items) > most)

    def bullets(title: str, lines: Sequence[str]) -> list[str]:
        shown = "\n".join(f"- {line}" for line in lines[:most])
        return [f"**{title}**", shown, *cut(lines)] if lines else []

    def figures(rows: Sequence[Row]) -> list[str]:
        cells = [cells for row in rows[:most] for cells in _cells(row)]
        return [table(_TITLES, cells, right=_TITLES[2:-1]), *cut(rows)] if rows else []

    def folded(title: str, parts: Sequence[str]) -> list[str]:
        return [f"<details><summary>{title}</summary>", *parts, "</details>"] if parts else []

    changed = [row for row in result.rows if _stands_out(row)]
    changed.sort(key=lambda row: (not row.regressed, -_worst(row)))
    rest = [row for row in result.rows if not _stands_out(row)]
    tallies = "; ".join(f"{name}: {own}" for name, own in wording.tallies(result).items())
    parts = [
        f"### Benchmarks {wording.outcome(result) or 'compared'}",
        f"{code(result.new)} against {code(result.base)}. {tallies.capitalize()}".strip(". ") + ".",
        *figures(changed),
    ]
    for title, listed in wording.lists(result):
        parts += bullets(title, [f"{code(label)}: {text(detail)}" for label, detail in listed])
    payoffs = [f"{code(row.label)}: {row.payoff}" for row in result.rows if row.payoff]
    parts += bullets("Compiling", payoffs)
    parts += [f"> {text(note)}" for note in result.notes[: most + 4]]
    parts += folded(f"No change was found in {len(rest):,} of the cases", figures(rest))
    warnings = [f"{code(row.label)}: {text(own)}" for row in result.rows for own in row.warnings]
    parts += bullets("Warnings", warnings)
    if result.differences:
        rows = [list(map(code, difference)) for difference in result.differences]
        parts += [table(("What differs", "Base", "New"), rows[:most]), *cut(rows)]
    return "\n\n".join([*parts, wording.method(result)])


def _stands_out(row: Row) -> bool:
    return any(change.worse or change.better or change.suspect for change in row.changes)


def _worst(row: Row) -> float:
    return max((change.factor or 1.0 for change in row.changes), default=1.0)


def _cells(row: Row) -> list[list[str]]:
    name = " ".join([code(row.label), *(f"({text(mark)})" for mark in row.marks)])
    found: list[list[str]] = []
    for change in row.changes:
        verdict = f"**{change.verdict}**" if change.worse else change.verdict
        verdict += f" ({text(change.remark)})" if change.remark else ""
        found.append(["" if found else name, row.name_of(change), *wording.cells(change), verdict])
    return found


def as_json(result: Comparison) -> str:
    lists = ("newly_failing", "missing", "others", "differences")
    document = {
        "base": result.base,
        "new": result.new,
        "passed": None if result.faults is None else not result.faults,
        "faults": result.faults or [],
        "cases": list(map(_case, result.rows)),
        **{name: [item._asdict() for item in getattr(result, name)] for name in lists},
        "notes": result.notes,
    }
    return to_json(document, indent=2)


def _case(row: Row) -> dict[str, Any]:
    figures = {
        change.metric: {
            "field": row.pair.new.field(change.metric),
            "base": change.base,
            "new": change.new,
            "ratio": change.factor,
            "interval": change.interval,
            "launches": change.launches,
            "basis": change.ratio and change.ratio.basis,
            "p": change.p,
            "verdict": change.verdict,
            "remark": change.remark,
        }
        for change in row.changes
    }
    return {
        "label": row.label,
        "base_id": row.pair.base.id,
        "new_id": row.pair.new.id,
        "command": row.pair.new.command,
        "marks": row.marks,
        "regressed": row.regressed,
        **figures,
        "changed_loss": row.loss,
        "payoff": row.payoff,
        "warnings": row.warnings,
    }
