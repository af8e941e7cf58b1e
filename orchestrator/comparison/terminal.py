"""A comparison on the terminal. It fits 80 columns."""

from collections.abc import Iterator, Sequence

from ..analysis.optable import wrapped
from . import wording
from .gate import Comparison, Listed

_MOST_LISTED = 50


def render(result: Comparison) -> str:
    sections = [
        [*wrapped("base  ", result.base), *wrapped("new   ", result.new)],
        *_table(result),
        *([title, *_listed(listed)] for title, listed in wording.lists(result)),
        _differences(result),
        [line for note in result.notes for line in wrapped("note: ", note)],
        [
            *(
                line
                for m, text in wording.tallies(result).items()
                for line in wrapped(f"{m:9}", text)
            ),
            *(wrapped("", wording.method(result)) if result.changes else ()),
        ],
        wrapped("", wording.outcome(result) or ""),
    ]
    return "\n\n".join("\n".join(line.rstrip() for line in own) for own in sections if own)


def _table(result: Comparison) -> tuple[list[str], list[str]]:
    """The rows, and the warnings that they refer to."""
    cells = [list(map(wording.cells, row.changes)) for row in result.rows]
    columns = zip(wording.TITLES, *(own for row in cells for own in row), strict=True)
    widths = [max(map(len, column)) for column in columns]

    def line(name: str, own: Sequence[str], verdict: str) -> str:
        return f"  {name:7}  {'  '.join(map(str.rjust, own, widths))}  {verdict}"

    numbers: dict[str, int] = {}
    lines = [line("", wording.TITLES, "verdict")] if result.changes else []
    for row, own in zip(result.rows, cells, strict=True):
        notes = [f"[{numbers.setdefault(text, len(numbers) + 1)}]" for text in row.warnings]
        lines += wrapped("", " ".join([row.label, *(f"({mark})" for mark in row.marks), *notes]))
        for change, texts in zip(row.changes, own, strict=True):
            loud = change.worse and row.gates(change.metric) and result.faults is not None
            lines.append(
                line(row.name_of(change), texts, change.verdict.upper() if loud else change.verdict)
            )
            lines += wrapped(" " * 11, f"({change.remark})") if change.remark else ()
        lines += wrapped("  ", row.payoff or "")
    return lines, [line for text, at in numbers.items() for line in wrapped(f"[{at}] ", text)]


def _listed(listed: Sequence[Listed]) -> Iterator[str]:
    for label, detail in listed[:_MOST_LISTED]:
        yield from wrapped("  ", label)
        yield from wrapped("    ", detail)
    if len(listed) > _MOST_LISTED:
        yield f"  and {len(listed) - _MOST_LISTED:,} more, which format=json lists"


def _differences(result: Comparison) -> list[str]:
    width = min(30, max((len(one.name) for one in result.differences), default=0))
    lines = [
        line
        for name, base, new in result.differences
        for line in wrapped("  ", f"{name:{width}}  {base} -> {new}")
    ]
    return ["What differs", *lines] if lines else []
