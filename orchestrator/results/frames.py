"""Records as pandas frames: of cases, of ranks and of samples."""

import array
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, get_type_hints

import numpy
import pandas as pd
from msgspec import Struct, structs

from ..errors import RequestError
from .case import Case
from .decode import LazyRanks
from .files import to_plain
from .metrics import Summary
from .records import RankResult, Result

Columns = dict[str, Any]
_LEADING = ("id", "replicate", "status", "reason")
# What ties a rank or a sample to its record, and the marks that no metric may go without.
_OF_THE_RECORD = ("id", "replicate", "status", "emulated", "shared_device")
_OF_THE_CASE = ("workload", "strategy", "executor", "variant", "phase", "world_size")
_KEYS = (*_OF_THE_RECORD, *_OF_THE_CASE)
_ALWAYS = ("step_ms", "host_ms", "wait_ms")
_SERIES = (
    *_ALWAYS,
    "data_wait_ms",
    *(f"step_{part}_ms" for part in ("forward", "backward", "optimizer", "other")),
)
_BULKY = (*_SERIES, "timeline", "own_ms")
# So few records stay in the processor's cache while they are turned into columns.
_CHUNK = 100
_WIDE = 50


def to_frame(records: Iterable[Result]) -> pd.DataFrame:
    """A row for each record, with the fields of `case` and `summary` as columns of their own."""
    top, cases, summaries = _Columns(Result), _Columns(Case), _Columns(Summary)
    for chunk in _chunks(records):
        cases.add([record.case for record in chunk])
        summaries.add([record.summary for record in chunk])
        top.add(chunk, without=("case", "summary"))
    rest = {name: cells for name, cells in top.columns.items() if name not in ("case", "summary")}
    rest["ranks"] = [
        own.converted(_as_dict) if type(own) is LazyRanks else [*map(_as_dict, own)]
        for own in rest["ranks"]
    ]
    cases.columns["shape"] = [None if own is None else list(own) for own in cases.columns["shape"]]
    leading = {name: rest[name] for name in _LEADING}
    return _frame(leading | _typed(cases.columns, Case) | _typed(summaries.columns, Summary) | rest)


def _as_dict(rank: RankResult) -> dict[str, Any]:
    values = structs.asdict(rank)
    return values | {"timeline": to_plain(rank.timeline)} if rank.timeline else values


def ranks_frame(records: Iterable[Result]) -> pd.DataFrame:
    """A row for each rank of each record, without its samples."""
    keys, table = {name: list[Any]() for name in _KEYS}, _Columns(RankResult)
    for ranks in _ranks(records, keys):
        table.add(ranks, without=_BULKY)
    own = {name: cells for name, cells in table.columns.items() if name not in _BULKY}
    return _frame(keys | {"rank": own["rank"]} | _typed(own, RankResult))


class _Columns:
    """A list for each field of `kind`, and for any other that a record has. A gap is None."""

    def __init__(self, kind: type[Struct]) -> None:
        self.columns: Columns = {name: [] for name in kind.__struct_fields__}
        self._count = 0

    def add(self, rows: Sequence[Struct], without: Collection[str] = ()) -> None:
        for names, alike in itertools.groupby(rows, attrgetter("__struct_fields__")):
            values = list(map(structs.astuple, alike))
            for name, cells in zip(names, zip(*values, strict=True), strict=True):
                if name not in self.columns:
                    self.columns[name] = [None] * self._count
                if name not in without:
                    self.columns[name] += cells
            for name in self.columns.keys() - names if len(names) < len(self.columns) else ():
                self.columns[name] += [None] * len(values)
            self._count += len(values)


def _chunks(records: Iterable[Result]) -> Iterator[list[Result]]:
    rest = iter(records)
    while chunk := list(itertools.islice(rest, _CHUNK)):
        yield chunk


def _ranks(records: Iterable[Result], keys: Columns) -> Iterator[list[RankResult]]:
    """Some at a time. `keys` gets a cell for each."""
    for chunk in _chunks(records):
        pairs = [(record, rank) for record in chunk for rank in record.ranks]
        for name in _KEYS:
            read = attrgetter(f"case.{name}" if name in _OF_THE_CASE else name)
            keys[name] += [read(record) for record, _ in pairs]
        yield [rank for _, rank in pairs]


def samples_frame(records: Iterable[Result]) -> pd.DataFrame:
    """A row for each timed step of each rank. Its texts are categories, as rows are many."""
    keys, numbers, counts = {name: list[Any]() for name in _KEYS}, [], list[int]()
    series = {name: array.array("d") for name in _ALWAYS}
    for rank in itertools.chain.from_iterable(_ranks(records, keys)):
        numbers.append(rank.rank)
        # Most runs have no parts of each step.
        if (rank.data_wait_ms or rank.step_other_ms) and len(series) < len(_SERIES):
            gaps = [math.nan] * sum(counts)
            series |= {name: array.array("d", gaps) for name in _SERIES if name not in series}
        counts.append(max(len(getattr(rank, name) or ()) for name in series))
        for name, values in series.items():
            own = getattr(rank, name) or []
            values.fromlist(own + [math.nan] * (counts[-1] - len(own)))
    rows = numpy.repeat(numpy.arange(len(counts)), numpy.array(counts, dtype=int))
    starts = numpy.cumsum([0, *counts])
    texts = set(_KEYS) - {"replicate", "emulated", "shared_device", "world_size"}
    frame = _frame(keys).astype(dict.fromkeys(texts, "category"))
    columns = {
        "rank": numpy.array(numbers, dtype=int)[rows],
        "step": numpy.arange(len(rows)) - starts[rows],
        **{name: numpy.frombuffer(values) for name, values in series.items()},
    }
    return _frame({name: frame[name].array.take(rows) for name in _KEYS} | columns)


TABLES: Mapping[str, Callable[[Iterable[Result]], pd.DataFrame]] = {
    "cases": to_frame,
    "ranks": ranks_frame,
    "samples": samples_frame,
}


def _typed(columns: Columns, kind: type) -> Columns:
    """A column of nulls would otherwise have no numeric type, and integers would become floats."""
    for name, hint in get_type_hints(kind).items():
        if name in columns and hint in (int | None, float | None, int | float | None):
            try:
                columns[name] = _numbers(columns[name], whole=hint != float | None)
            except (TypeError, ValueError, OverflowError) as error:
                raise RequestError(f"A record's `{name}` is damaged: {error}.") from None
    return columns


def _numbers(values: list[Any], whole: bool) -> Any:
    empty = not values or (values[0] is None and values.count(None) == len(values))
    count = len(values)
    floats = numpy.full(count, numpy.nan) if empty else numpy.fromiter(values, float, count)
    gaps = numpy.isnan(floats)
    largest = numpy.abs(floats[~gaps]).max(initial=0)
    # The FLOPs of a step on thousands of GPUs pass 2^63.
    if not whole or largest >= 2**63 or (floats[~gaps] % 1).any():
        return floats
    if largest >= 2**53:
        return pd.array(values, dtype="Int64")
    return pd.arrays.IntegerArray(numpy.where(gaps, 0, floats).astype("int64"), gaps)


def _frame(columns: Columns) -> pd.DataFrame:
    # A copy joins the columns into blocks. Without, pandas warns when one is added to a wide frame.
    series = {name: _series(values) for name, values in columns.items()}
    return pd.DataFrame(series, copy=len(series) > _WIDE)


def _series(values: Any) -> "pd.Series[Any]":
    if not isinstance(values, list):
        return pd.Series(values, copy=False)
    series = pd.Series(numpy.fromiter(values, object, len(values)), dtype=object, copy=False)
    try:
        return series.infer_objects()
    except UnicodeError:
        # A file's name need not be UTF-8, and Arrow's strings must be.
        return _series([one and one.encode(errors="backslashreplace").decode() for one in values])
