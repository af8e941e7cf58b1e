"""Records as pandas frames: of cases, of ranks and of samples."""

import array
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, get_type_hints

import numpy
import pandas as pd

from ..errors import RequestError
from ..records.case import Case
from ..records.result import RankResult, Summary

Record = Mapping[str, Any]
Columns = dict[str, Any]
_LEADING = ("id", "replicate", "status", "reason")
# What ties a rank or a sample to its record, and the marks that no figure may go without.
_OF_THE_RECORD = ("id", "replicate", "status", "emulated", "shared_device")
_OF_THE_CASE = ("workload", "strategy", "executor", "variant", "phase", "world_size")
_KEYS = (*_OF_THE_RECORD, *_OF_THE_CASE)
_SERIES = ("step_ms", "host_ms", "wait_ms")
# So few records stay in the processor's cache while they are turned into columns.
_CHUNK = 50


def to_frame(records: Iterable[Record]) -> pd.DataFrame:
    """A row for each record, with the fields of `case` and `summary` as columns of their own."""
    top, cases, summaries = _Table(()), _Table(_names(Case)), _Table(_names(Summary))
    for chunk in _chunks(records):
        rows = list(map(dict, chunk))
        cases.add([row.pop("case") for row in rows])
        summaries.add([row.pop("summary") for row in rows])
        top.add(rows)
    leading = {name: top.columns.get(name, []) for name in _LEADING}
    figures = _typed(cases.columns, Case) | _typed(summaries.columns, Summary)
    return _frame(leading | figures | top.columns)


def ranks_frame(records: Iterable[Record]) -> pd.DataFrame:
    """A row for each rank of each record, without its samples."""
    keys, table = _Table(_KEYS), _Table([n for n in _names(RankResult) if n not in _SERIES])
    for ranks in _ranks(records, keys):
        rows = list(map(dict, ranks))
        for row, name in itertools.product(rows, _SERIES):
            del row[name]
        table.add(rows)
    return _frame(keys.columns | _typed(table.columns, RankResult))


def samples_frame(records: Iterable[Record]) -> pd.DataFrame:
    """A row for each timed step of each rank. Its texts are categories, as rows are many."""
    keys, numbers, counts = _Table(_KEYS), [], []
    series = {name: array.array("d") for name in _SERIES}
    for rank in itertools.chain.from_iterable(_ranks(records, keys)):
        numbers.append(rank["rank"])
        counts.append(max(len(rank[name] or ()) for name in _SERIES))
        for name, values in series.items():
            own = rank[name] or []
            values.fromlist(own + [math.nan] * (counts[-1] - len(own)))
    rows = numpy.repeat(numpy.arange(len(counts)), numpy.array(counts, dtype=int))
    starts = numpy.cumsum([0, *counts])
    texts = set(_KEYS) - {"replicate", "emulated", "shared_device", "world_size"}
    frame = _frame(keys.columns).astype(dict.fromkeys(texts, "category"))
    figures = {
        "rank": numpy.array(numbers, dtype=int)[rows],
        "step": numpy.arange(len(rows)) - starts[rows],
        **{name: numpy.frombuffer(values) for name, values in series.items()},
    }
    return _frame({name: frame[name].array.take(rows) for name in _KEYS} | figures)


TABLES: Mapping[str, Callable[[Iterable[Record]], pd.DataFrame]] = {
    "cases": to_frame,
    "ranks": ranks_frame,
    "samples": samples_frame,
}


class _Table:
    """A list for each of `known`, and for any other key that a row has. A gap is None."""

    def __init__(self, known: Sequence[str]) -> None:
        self.columns: Columns = {name: [] for name in known}
        self._count = 0

    def add(self, rows: Sequence[Any]) -> None:
        """A row is a dict, or the `Fields` of a stored record."""
        columns, before = self.columns, self._count
        self._count += len(rows)
        layouts = (row if isinstance(row, dict) else row.__struct_fields__ for row in rows)
        names = tuple(columns)
        if rows and all(tuple(layout) == names for layout in layouts):
            turned = zip(*(row.values() for row in rows), strict=True)
            for column, values in zip(columns.values(), turned, strict=True):
                column += values
            return
        rows = [dict(row.items()) for row in rows]
        for name in dict.fromkeys(itertools.chain(columns, *rows)):
            if name not in columns:
                columns[name] = [None] * before
            columns[name] += [row.get(name) for row in rows]


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    rest = iter(records)
    while chunk := list(itertools.islice(rest, _CHUNK)):
        yield chunk


def _ranks(records: Iterable[Record], keys: _Table) -> Iterator[list[Record]]:
    """Some at a time. `keys` gets a row for each."""
    for chunk in _chunks(records):
        ranks, rows = [], []
        for record in chunk:
            own = {name: record[name] for name in _OF_THE_RECORD}
            own |= {name: record["case"][name] for name in _OF_THE_CASE}
            for rank in record["ranks"]:
                ranks.append(rank)
                rows.append(own)
        keys.add(rows)
        yield ranks


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _typed(columns: Columns, kind: type) -> Columns:
    """A column of nulls would otherwise have no numeric type, and integers would become floats."""
    for name, hint in get_type_hints(kind).items():
        if name in columns and hint in (int | None, float | None):
            try:
                columns[name] = _numbers(columns[name], whole=hint == int | None)
            except (TypeError, ValueError, OverflowError) as error:
                raise RequestError(f"A record's `{name}` is damaged: {error}.") from None
    return columns


def _numbers(values: list[Any], whole: bool) -> Any:
    empty = not values or (values[0] is None and values.count(None) == len(values))
    floats = (
        numpy.full(len(values), numpy.nan) if empty else numpy.fromiter(values, float, len(values))
    )
    gaps = numpy.isnan(floats)
    largest = numpy.abs(floats[~gaps]).max(initial=0)
    # The FLOPs of a step on thousands of GPUs pass 2^63.
    if not whole or largest >= 2**63:
        return floats
    if largest >= 2**53:
        return pd.array(values, dtype="Int64")
    return pd.arrays.IntegerArray(numpy.where(gaps, 0, floats).astype("int64"), gaps)


def _frame(columns: Columns) -> pd.DataFrame:
    return pd.DataFrame({name: _series(values) for name, values in columns.items()}, copy=False)


def _series(values: Any) -> "pd.Series[Any]":
    if not isinstance(values, list):
        return pd.Series(values, copy=False)
    series = pd.Series(numpy.fromiter(values, object, len(values)), dtype=object, copy=False)
    try:
        return series.infer_objects()
    except UnicodeError:
        # A file's name need not be UTF-8, and Arrow's strings must be.
        return _series([one and one.encode(errors="backslashreplace").decode() for one in values])
