"""Records as pandas frames: of cases, of ranks and of samples."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from operator import itemgetter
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
_SERIES = ("step_ms", "host_ms", "wait_ms")
_CHUNK, _RANKS_CHUNK = 200, 10_000


def to_frame(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each record, with the fields of `case` and `summary` as columns of their own."""
    top = _columns(records, _LEADING)
    cases, summaries = top.pop("case", ()), top.pop("summary", ())
    columns = {name: top.pop(name) for name in _LEADING}
    columns |= _typed(_columns(cases, _names(Case)), Case)
    columns |= _typed(_columns(summaries, _names(Summary)), Summary)
    return _frame(columns | top)


def ranks_frame(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each rank of each record, without its samples."""
    parts, owners = [], list[int]()
    for start in range(0, max(1, len(records)), _RANKS_CHUNK):
        ranks = []
        for owner, record in enumerate(records[start : start + _RANKS_CHUNK], start):
            for rank in record["ranks"]:
                ranks.append(rank)
                owners.append(owner)
        own = _columns(ranks, _names(RankResult))
        kept = {name: values for name, values in own.items() if name not in _SERIES}
        parts.append(_frame(_typed(kept, RankResult)))
    return pd.concat([_keys(records, owners), pd.concat(parts, ignore_index=True)], axis=1)


def samples_frame(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each timed step of each rank. Its texts are categories, as rows are many."""
    owners, numbers, counts = [], [], []
    series: dict[str, list[Any]] = {name: [numpy.empty(0)] for name in _SERIES}
    for owner, record in enumerate(records):
        for rank in record["ranks"]:
            count = max(len(rank[name] or ()) for name in _SERIES)
            owners.append(owner)
            numbers.append(rank["rank"])
            counts.append(count)
            for name, parts in series.items():
                values = rank[name] or []
                parts.append(numpy.array(values + [numpy.nan] * (count - len(values))))
    rows = numpy.repeat(numpy.arange(len(counts)), counts)
    starts = numpy.cumsum([0, *counts])
    keys = _keys(records, owners)
    texts = keys.columns.difference(["replicate", "emulated", "shared_device", "world_size"])
    frame = keys.astype(dict.fromkeys(texts, "category")).take(rows).reset_index(drop=True)
    return frame.assign(
        rank=numpy.array(numbers, dtype=int)[rows],
        step=numpy.arange(len(rows)) - starts[rows],
        **{name: numpy.concatenate(parts) for name, parts in series.items()},
    )


TABLES: Mapping[str, Callable[[Sequence[Record]], pd.DataFrame]] = {
    "cases": to_frame,
    "ranks": ranks_frame,
    "samples": samples_frame,
}


def _keys(records: Sequence[Record], owners: Sequence[int]) -> pd.DataFrame:
    columns = {name: [record[name] for record in records] for name in _OF_THE_RECORD}
    columns |= {name: [record["case"][name] for record in records] for name in _OF_THE_CASE}
    return _frame(columns).take(list(owners)).reset_index(drop=True)


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _columns(rows: Sequence[Record], known: Sequence[str]) -> Columns:
    """A list for each of `known` and for any other key. A gap is None."""
    columns: Columns = {name: [] for name in known}
    # A few rows at a time stay in the processor's cache while they are turned into columns.
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        if set(map(len, chunk)) == {len(columns)}:
            with suppress(KeyError):
                turned = zip(*map(itemgetter(*columns), chunk), strict=True)
                for column, values in zip(columns.values(), turned, strict=True):
                    column += values
                continue
        for name in dict.fromkeys(itertools.chain(columns, *chunk)):
            columns.setdefault(name, [None] * start).extend(row.get(name) for row in chunk)
    return columns


def _typed(columns: Columns, kind: type) -> Columns:
    """A column of nulls would otherwise have no numeric type, and integers would become floats."""
    for name, hint in get_type_hints(kind).items():
        if hint in (int | None, float | None):
            try:
                columns[name] = _numbers(columns[name], whole=hint == int | None)
            except (TypeError, ValueError, OverflowError) as error:
                raise RequestError(f"A record's `{name}` is damaged: {error}.") from None
    return columns


def _numbers(values: list[Any], whole: bool) -> Any:
    empty = not values or (values[0] is None and values.count(None) == len(values))
    floats = numpy.full(len(values), numpy.nan) if empty else numpy.array(values, dtype=float)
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
