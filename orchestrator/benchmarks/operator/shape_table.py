"""Reads shapes from a CSV or TSV file, as a spreadsheet saves it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import RequestError
from ...settings.parser import settings_of
from ...settings.shapes import as_shape, as_size
from ...workloads.ops.base import Shape
from .config import OperatorConfig

OPERATOR_COLUMNS = ("op", "operator")
# Columns that say nothing about the case.
REMARK_COLUMNS = ("name", "label", "note", "notes", "comment", "comments", "description", "id", "#")
DTYPE_COLUMNS = ("dtype", "dtypes")
# What a tuner or a benchmark has written beside a shape, by a word of the column's name.
_RESULT_COLUMN = re.compile(
    r"(^|[\W_])([mun\N{GREEK SMALL LETTER MU}]s|time|latency|[tg]?flops?|[tg]b(ps)?|bw|bandwidth"
    r"|speed.?up|err(or)?(ratio)?|split.?k|(kernel|sol).?(id|idx)|cu.?num|bias)($|[\W_])"
)
# A dimension can have such a name too.
_ALSO_A_SIZE = re.compile(r"(n(um)?.)?time(.(steps?|len|length|dim|frames?))?|bias(.(size|dim))?")
_TOTAL = re.compile(r"((grand|sub).?)?totals?:?|average|geo.?mean", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_GROUPED = re.compile(r"\d{1,3}(?:([,.' ])\d{3})(?:\1\d{3})*")
_ONE_SIZE = re.compile(r"\d{1,3}([,.' ]\d{3})*[,.' ]0\d\d|\d+[,.]0{1,2}")
_STARTS_A_SHAPE = re.compile(r"[\[(]?\s*[-+]?\d[\d\s,.'x\N{MULTIPLICATION SIGN}*eE+]*[\])]?")

CsvRow = tuple[int, list[str]]


class ShapeRow(NamedTuple):
    shape: Shape
    # As the table spells it.
    dtype: str | None = None


class ShapeTable(NamedTuple):
    """The rows of each operator, under `default` without an `op` column."""

    rows: dict[str, list[ShapeRow]]
    ignored: list[str]


def dtype_named(cell: str) -> str | None:
    """None for a dtype that `dtypes` does not take."""
    try:
        return settings_of(OperatorConfig)["dtypes"].convert(cell, "dtype")[0]
    except RequestError:
        return None


def read_table(text: str, dims: Sequence[str]) -> ShapeTable:
    """Raises ValueError."""
    rows = _rows(text)
    wanted = {name.lower() for name in dims} if len(dims) > 1 else {None}
    # A row that names every dimension is the header, whatever stands between it and the numbers.
    top = next((i for i, (_, cells) in enumerate(rows) if wanted <= set(map(_name, cells))), None)
    starts = (i for i in range(len(rows)) if _is_data(rows, i, top is not None and top < i))
    first = next(starts, None)
    if first is None:
        raise ValueError("no row holds a shape")
    header = _header(rows[:first], rows[first][1])
    if top is not None and top < first:
        header = list(map(_name, rows[top][1]))
    # A spreadsheet pads a title to the width of the table, which a column's name would not be.
    if len(header) == 1 and re.search(r"[,;\t] *\r?$", text.split("\n")[rows[first - 1][0] - 1]):
        header = []
    columns, operator = _columns(header, dims, rows[first:])
    complete = operator is None and {name.lower() for name in dims} <= set(header) and bool(dims)
    dtype = next((header.index(name) for name in DTYPE_COLUMNS if name in header), None)
    found, totals = defaultdict(list), []
    for line, cells in rows[first:]:
        if [_name(cell) for cell in cells] == header:
            continue
        if _TOTAL.fullmatch(next(filter(None, cells))):
            totals.append(line)
            continue
        cells += [""] * (max(len(header), max(columns) + 1) - len(cells))
        try:
            if header and len(cells) > len(header):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            shape = _shape([cells[column] for column in columns], complete)
        except ValueError as error:
            raise ValueError(f"in line {line}, {error}") from None
        name = "" if operator is None else cells[operator].lower()
        found[name or "default"].append(ShapeRow(shape, None if dtype is None else cells[dtype]))
    unused = (name for at, name in enumerate(header) if at not in (*columns, operator, dtype))
    names = [name for name in unused if name not in ("", *REMARK_COLUMNS)]
    ignored = [f"the column{'s' if names[1:] else ''} {', '.join(names)}"] if names else []
    return ShapeTable(dict(found), [*ignored, *(f"the totals in line {line}" for line in totals)])


def _rows(text: str) -> list[CsvRow]:
    """The rows that hold something, without empty cells at their ends."""
    text = unicodedata.normalize("NFKC", text).replace("\N{ZERO WIDTH SPACE}", "")
    # Brackets keep a shape in one cell, also where nobody has quoted it.
    text = re.sub(r"[\[(][\d, ]+[\])]", lambda match: match[0].replace(",", " "), text)
    lines = (line for line in text.split("\n") if re.search(r"\d", line) and line[0] != "#")
    bare = [re.sub('"[^"]*"', "", line) for line in lines]
    delimiter = next((d for d in "\t;|" if 2 * sum(d in line for line in bare) > len(bare)), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip().removeprefix("'") for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            remark = cells and cells[0].startswith("#") and (cells[0] != "#" or len(cells) == 1)
            remark = remark and not _SPREADSHEET_ERROR.fullmatch(cells[0])
            if cells and not remark and not all(re.fullmatch(":?-{3,}:?|", cell) for cell in cells):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"in line {reader.line_num}, {error}") from None
    return rows


def _name(cell: str) -> str:
    """Without a remark in brackets, unless that is a result's unit."""
    whole = cell.strip().lower()
    name = re.split(r"[(\[]", whole)[0]
    return whole if _RESULT_COLUMN.search(whole[len(name) :]) else name.strip()


def _is_data(rows: list[CsvRow], at: int, headed: bool) -> bool:
    """Unless `headed`, text may stand beside numbers only in columns that are named for it."""
    cells, names = rows[at][1], [_name(cell) for cell in rows[at - 1][1]] if at else []
    texts = {i for i, cell in enumerate(cells) if cell and not _STARTS_A_SHAPE.fullmatch(cell)}
    filled = sum(map(bool, cells))
    allowed = {i for i, name in enumerate(names) if name in (*OPERATOR_COLUMNS, *REMARK_COLUMNS)}
    # A row of mostly numbers is data with a mistake in it, which must not pass for a title.
    mostly = filled - len(texts) > len(texts) or (filled > len(texts) and len(names) == len(cells))
    return filled > len(texts) and (texts <= allowed or mostly or headed)


def _header(above: list[CsvRow], first: list[str]) -> list[str]:
    # A row of dashes or the like may stand between the header and the data.
    worded = [cells for _, cells in above if any(map(str.isalpha, "".join(cells)))]
    names = [_name(cell) for cell in worded[-1]] if worded else []
    title = sum(map(bool, names)) == 1 and sum(map(bool, first)) > 1
    return [] if title or len(names) < len(first) - 1 else names


def _columns(
    header: list[str], dims: Sequence[str], rows: list[CsvRow]
) -> tuple[list[int], int | None]:
    """The columns of the sizes, in the operator's order, and the column of the operator."""
    width = max(len(header), *(len(cells) for _, cells in rows))
    used = [i for i in range(width) if any(i < len(cells) and cells[i] for _, cells in rows)]
    if not header:
        return used, None
    operator = next((i for i, name in enumerate(header) if name in OPERATOR_COLUMNS), None)
    # A column of mere words is remarks, unless it is named after a dimension.
    used = [
        i
        for i in used
        if any(i < len(cells) and _STARTS_A_SHAPE.fullmatch(cells[i]) for _, cells in rows)
        or (i < len(header) and header[i] in map(str.lower, dims))
    ]
    # An unnamed column beside named ones is an index, as pandas writes it.
    others = ("", *OPERATOR_COLUMNS, *REMARK_COLUMNS, *DTYPE_COLUMNS)
    sizes = [i for i in used if i < len(header) and header[i] not in others]
    sizes = [i for i in sizes if not _holds_results(i, header, dims, rows)]
    if not sizes:
        raise ValueError("no column holds sizes")
    names, wanted = [header[i] for i in sizes], [name.lower() for name in dims]
    if len(set(names)) < len(names):
        raise ValueError(f"the header repeats a name: {', '.join(names)}")
    for order in (wanted, ["b", *wanted]):
        if sorted(names) == sorted(order):
            return [sizes[names.index(name)] for name in order], operator
    if operator is None and len(wanted) > 1 and set(wanted) < set(names):
        extra = ", ".join(name for name in names if name not in wanted)
        raise ValueError(f"the operator takes {', '.join(dims)}, and not the column {extra}")
    return sizes, operator


def _holds_results(at: int, header: list[str], dims: Sequence[str], rows: list[CsvRow]) -> bool:
    """By its name, or where the other columns name every dimension, by its fractions."""
    wanted = {name.lower() for name in dims}
    if header[at] in wanted:
        return False
    fractions = (re.fullmatch(r"\d+[.,](\d?[1-9]|\d{4,})0?", c[at]) for _, c in rows if at < len(c))
    complete = len(wanted) > 1 and wanted <= set(header) and header[at] != "b"
    if _ALSO_A_SIZE.fullmatch(header[at]):
        return complete or any(fractions)
    return bool(_RESULT_COLUMN.search(header[at])) or (complete and any(fractions))


def _shape(cells: list[str], complete: bool) -> Shape:
    """Unless `complete`, a row may end early, as one with fewer dimensions does."""
    filled = [cell for cell in cells if cell]
    if not filled:
        raise ValueError("there is no size")
    if not all(cells[: len(filled)]) or (complete and len(filled) < len(cells)):
        raise ValueError("a size is missing")
    if len(cells) == 1 and re.fullmatch(r"\d[,. ][1-9]\d\d", cells[0]):
        raise ValueError(f"{cells[0]} may be one size or two. Drop the separator, or use x")
    if len(cells) == 1 and not _ONE_SIZE.fullmatch(cells[0]):
        return as_shape(filled[0])
    return tuple(map(_size, filled))


def _size(cell: str) -> int:
    """A size is whole, so 4,096 and 4.096 can only be 4096. But 2,000 could be 2 as well."""
    if re.fullmatch(r"\d{1,3}[,.]000", cell):
        raise ValueError(f"{cell} may be {cell[:-4]} or {cell[:-4]}000. Leave out the separator")
    if _GROUPED.fullmatch(cell):
        return as_size(re.sub(r"\D", "", cell))
    return as_size(re.sub(r"[,.]0+$", "", cell).replace(",", "."))
