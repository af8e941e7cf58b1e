"""The one renderer of terminal tables. Users' text in a cell is never read as markup."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .text import MISSING, one_line, printable

WIDTH = 80
_GAP = 2
# A wider label goes on a line of its own when the columns would not fit beside it.
_WIDEST_LABEL = 28


@dataclass(frozen=True)
class Row:
    """`remark` follows the cells. `above` and `below` are whole lines. A failure has no cells."""

    label: str
    cells: Sequence[str] = ()
    remark: str = ""
    above: Sequence[str] = ()
    below: Sequence[str] = ()


class Footnotes:
    """Numbers the warnings that rows refer to."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def marks(self, texts: Iterable[str]) -> str:
        return " ".join(f"[{self._numbers.setdefault(t, len(self._numbers) + 1)}]" for t in texts)

    def lines(self) -> list[str]:
        lines = [line for text, at in self._numbers.items() for line in wrapped(f"[{at}] ", text)]
        return ["", *lines] if lines else []


def table(titles: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Empty columns are left out, and those that do not fit go into a second table.

    A title may have two lines.
    """
    columns = []
    for at, title in enumerate(titles):
        cells = [one_line(row.cells[at]) if row.cells else "" for row in rows]
        if set(cells) - {"", MISSING}:
            columns.append([*f"\n{title}".split("\n")[-2:], *cells])
    labels = ["", "", *(one_line(row.label) for row in rows)]
    stacked = _width(labels) > max(_WIDEST_LABEL, WIDTH - sum(map(_width, columns)))
    labels = [""] * len(labels) if stacked else labels
    lines: list[str] = []
    for number, page in enumerate(_pages(columns, WIDTH - _width(labels))):
        first = number == 0
        top, bottom, *body = _aligned(labels, page)
        lines += [] if first else [""]
        lines += [line for line in (top, bottom) if line]
        for row, line in zip(rows, body, strict=True):
            lines += row.above
            if first or row.cells:
                lines += wrapped("", row.label) if stacked else []
                lines += [*_with_remark(line, row.remark), *row.below] if first else [line]
    return lines


def labelled(rows: Iterable[tuple[str, str]], label_width: int = 11) -> list[str]:
    """Labels on the left, and their texts wrapped on the right."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(min_width=label_width, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(printable(label)), Text(printable(text)))
    return _rendered(grid, WIDTH)


def wrapped(label: str, text: str) -> list[str]:
    indent = " " * len(label)
    return textwrap.wrap(printable(text), WIDTH, initial_indent=label, subsequent_indent=indent)


def _width(column: Sequence[str]) -> int:
    return max(map(cell_len, column)) + _GAP


def _pages(columns: Sequence[list[str]], room: int) -> list[list[list[str]]]:
    pages: list[list[list[str]]] = [[]]
    for column in columns:
        if pages[-1] and sum(map(_width, [*pages[-1], column])) > room + _GAP:
            pages.append([])
        pages[-1].append(column)
    return pages


def _aligned(labels: list[str], columns: Sequence[list[str]]) -> list[str]:
    """Each column is one cell of many lines, since Rich is slow for each cell that it lays out."""
    grid, widths = Table.grid(), [_width(labels) - _GAP or 1, *map(_width, columns)]
    for at, width in enumerate(widths):
        grid.add_column(width=width, justify="right" if at else "left", no_wrap=True)
    # The last line keeps Rich from dropping empty ones before it.
    grid.add_row(*(Text("\n".join([*column, "."])) for column in (labels, *columns)))
    return _rendered(grid, sum(widths))[:-1]


def _with_remark(line: str, remark: str) -> list[str]:
    if cell_len(whole := f"{line}  {one_line(remark)}".rstrip()) <= WIDTH or not remark:
        return [whole]
    return [*filter(None, [line]), *wrapped("    ", remark)]


def _rendered(grid: Table, width: int) -> list[str]:
    console = Console(file=io.StringIO(), width=width, color_system=None, force_jupyter=False)
    lines = console.render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def paragraphs(sections: Iterable[Sequence[str]]) -> list[str]:
    """The sections that have lines, with an empty line between them."""
    return [line for section in sections if section for line in ("", *section)][1:]
