"""Stored records for analysis: read quickly, with every field present and of the right type."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec.structs import asdict, astuple

from ..errors import RequestError
from ..records import journal
from ..records.case import ITEM_BYTES, Case
from ..records.files import to_plain
from ..records.journal import Record
from ..records.result import SCHEMA, RankResult, Result, Summary
from ..records.text import decoded
from .nested import Environment, GraphReport

# Decoding the ranks is most of the work, and a table of cases does not look at them.
EAGER_UP_TO = 5000
# What ratios and logarithms are taken of.
_AMOUNTS = (
    "step_ms_mean", "step_ms_median", "compute_ms", "compile_s", "speedup", "tokens_per_s",
    "samples_per_s", "tflops_per_s", "gb_per_s", "bus_gb_per_s", "peak_tflops", "peak_gb_per_s",
)  # fmt: skip
_COUNTS = ("peak_allocated_bytes", "peak_resident_bytes", "extra_host_bytes", "bytes_per_step")
_COUNT: Any = Annotated[int, msgspec.Meta(ge=0)]
# msgspec raises UnicodeError for text that is not UTF-8.
_REFUSED = (msgspec.MsgspecError, UnicodeError, RecursionError)


def read_records(path: Path) -> list[Record]:
    """As `journal.read`. Past EAGER_UP_TO records, `ranks` is decoded when it is first used."""
    with collector_paused():
        return [
            record | {name: dict(record[name].items()) for name in ("case", "summary")}
            for record in stream_records(path)
        ]


def stream_records(path: Path) -> Iterator[Record]:
    """For a frame, which has no use for a dict of each `case` and `summary`. See `Fields`."""
    return journal.stream(path, _Parser().parse)


@contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would walk the growing heap of records again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Fields(msgspec.Struct):
    """As much of a dict as a frame needs."""

    __getitem__ = object.__getattribute__

    def values(self) -> tuple[Any, ...]:
        return astuple(self)

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.__struct_fields__, astuple(self), strict=True)


class Ranks(Sequence[Record]):
    """A record's ranks, still as JSON."""

    def __init__(self, text: bytes, place: str) -> None:
        self._text, self._place = text, place

    def decode(self) -> list[Record]:
        try:
            return list(map(asdict, _decoder("ranks").decode(self._text)))
        except _REFUSED:
            return _ranks(to_plain(json.loads(decoded(self._text))), self._place)

    @cached_property
    def _list(self) -> list[Record]:
        return self.decode()

    def __iter__(self) -> Iterator[Record]:
        # One pass over all records must not leave all their samples in memory.
        return iter(self.decode())

    def __getitem__(self, index: Any) -> Any:
        return self._list[index]

    def __len__(self) -> int:
        return len(self._list)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Ranks) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self.decode())


class _Parser:
    def __init__(self) -> None:
        self._environments: dict[bytes, Record] = {}
        self._count = 0

    def parse(self, line: bytes, place: str) -> Record:
        try:
            record = self._quickly(line, place)
        except _REFUSED:
            record = _carefully(line, place)
        _check_nested(record, place)
        self._count += 1
        return record

    def _quickly(self, line: bytes, place: str) -> Record:
        """For a sound line in UTF-8 with no field that this release does not know."""
        record = asdict(_decoder("record").decode(line))
        text = bytes(record["environment"])
        if text not in self._environments:
            self._environments[text] = _environment(msgspec.json.decode(text), place)
        ranks = Ranks(bytes(record["ranks"]), place)
        record["ranks"] = ranks.decode() if self._count < EAGER_UP_TO else ranks
        record["environment"] = self._environments[text]
        return record


def _carefully(line: bytes, place: str) -> Record:
    data = to_plain(journal.parse_line(line, place))
    parts = {
        "summary": _typed(data["summary"], Summary, place, "summary."),
        "case": _typed(data["case"], Case, place, "case."),
        "ranks": _ranks(data["ranks"], place),
        "environment": _environment(data.get("environment"), place),
    }
    return _typed(data | dict.fromkeys(parts), Result, place, "") | parts


def _ranks(ranks: Any, place: str) -> list[Record]:
    _convert(ranks, list[dict[str, Any]], place, "ranks")
    return [_typed(rank, RankResult, place, "ranks.") for rank in ranks]


def _environment(data: Any, place: str) -> Record:
    _convert(data, Environment, place, "environment")
    return data


def _typed(data: Mapping[str, Any], kind: type, place: str, prefix: str) -> Record:
    """With the defaults of fields that came later, and with any field that we do not know."""
    typed = {}
    for name, hint, default in _fields(kind):
        if name in data:
            typed[name] = _convert(data[name], hint, place, prefix + name)
        elif default is msgspec.NODEFAULT:
            raise RequestError(f"{place} is not a whole result: `{prefix}{name}` is missing.")
        else:
            typed[name] = default.copy() if isinstance(default, list | dict) else default
    return typed | {name: value for name, value in data.items() if name not in typed}


def _convert(value: Any, hint: Any, place: str, name: str) -> Any:
    try:
        return msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        raise RequestError(f"In {place} `{name}` is damaged: {error}.") from None


def _check_nested(record: Record, place: str) -> None:
    case = record["case"]
    for name, owner, key in (
        ("workload_args", case, "family"),
        ("timer", case, "name"),
        ("group", record, "id"),
    ):
        if owner[name] is not None and type(owner[name].get(key)) is not str:
            raise RequestError(f"In {place} `{name}.{key}` is missing or damaged.")
    # A skipped one has no size.
    collective = case["workload_args"]["family"] == "collective" and record["status"] == "ok"
    if collective and not (case["shape"] and case["dtype"] in ITEM_BYTES):
        raise RequestError(f"In {place} the collective's `shape` or `dtype` is damaged.")
    if record["graph_report"] is not None:
        _convert(record["graph_report"], GraphReport, place, "graph_report")


@cache
def _fields(kind: type) -> list[tuple[str, Any, Any]]:
    """The name, the type in JSON, and the default of each field of one of the dataclasses."""
    own: dict[str, Any] = {"shape": list[int] | None}
    own |= dict.fromkeys(_AMOUNTS, Annotated[float, msgspec.Meta(ge=0, le=1e18)] | None)
    own |= dict.fromkeys(_COUNTS, _COUNT | None)
    own |= {"world_size": Annotated[int, msgspec.Meta(ge=1, le=2**31)]}
    if kind is Result:
        own = dict.fromkeys(("case", "ranks", "summary", "environment"), Any)
        own |= {"schema": Annotated[int, msgspec.Meta(le=SCHEMA)], "arguments": list[str] | None}
    hints, found = get_type_hints(kind) | own, []
    for field in fields(kind):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        needed = default is MISSING or field.name in ("schema", "replicate")
        found.append((field.name, hints[field.name], msgspec.NODEFAULT if needed else default))
    return found


def _struct(kind: type, **own: Any) -> Any:
    typed = [(name, own.get(name, hint), default) for name, hint, default in _fields(kind)]
    return msgspec.defstruct(
        kind.__name__, typed, bases=(Fields,), kw_only=True, forbid_unknown_fields=True
    )


@cache
def _decoder(of: str) -> msgspec.json.Decoder[Any]:
    if of == "ranks":
        return msgspec.json.Decoder(list[_struct(RankResult)])  # type: ignore[misc]
    later = dict.fromkeys(("ranks", "environment"), msgspec.Raw)
    return msgspec.json.Decoder(
        _struct(Result, case=_struct(Case), summary=_struct(Summary), **later)
    )
