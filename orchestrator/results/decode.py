"""Decodes a line of results.jsonl into a typed record, for every reader."""

import gc
import json
from collections import UserList
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta, Raw
from msgspec.structs import force_setattr

from ..errors import RequestError
from .case import Case, Record
from .files import to_json, to_plain
from .metrics import Summary
from .records import SCHEMA, Environment, RankResult, Result

# Decoding the ranks is most of the work, and a table of cases does not look at them.
EAGER_UP_TO = 5000
# msgspec raises UnicodeError for text that is not UTF-8.
_REFUSED = (msgspec.MsgspecError, UnicodeError, RecursionError)


class _Line(Result, frozen=True, kw_only=True):
    schema: Annotated[int, Meta(le=SCHEMA)]
    replicate: int
    ranks: Raw  # type: ignore[assignment]
    environment: Raw  # type: ignore[assignment]


_LINE, _RANKS = msgspec.json.Decoder(_Line), msgspec.json.Decoder(list[RankResult])


class LazyRanks(UserList[Any]):
    """A record's ranks, decoded and checked on first use. `convert` is applied to each."""

    def __init__(self, text: bytes, place: str, convert: Callable[..., Any] | None = None) -> None:
        self._text, self._place, self._convert = text, place, convert

    def converted(self, convert: Callable[[RankResult], Any]) -> "LazyRanks":
        return LazyRanks(self._text, self._place, convert)

    def decode(self) -> list[Any]:
        try:
            ranks = _RANKS.decode(self._text)
        except _REFUSED:
            plain = to_plain(json.loads(self._text))
            ranks = _convert({"ranks": plain}, _holder(_rank_type(plain)), self._place).ranks
        return ranks if self._convert is None else list(map(self._convert, ranks))

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self.decode()

    def __iter__(self) -> Iterator[Any]:
        # One pass over all records must not leave all their samples in memory.
        return iter(self.decode())

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


class LineDecoder:
    """For the lines of one run. Records with equal environments share one dict."""

    def __init__(self) -> None:
        self._environments: dict[bytes, Environment] = {}
        self._count = 0

    def decode(self, line: str, place: str) -> Result:
        """Raises ValueError if the line is not JSON, and RequestError if it is no sound record."""
        try:
            result = self._known_fields(line, place)
        except _REFUSED:
            result = _any_fields(to_plain(json.loads(line)), place)
        case = result.case
        if type(case.workload_args.get("family")) is not str:
            raise RequestError(f"In {place} `workload_args.family` is missing or damaged.")
        if case.timer is not None and type(case.timer.get("name")) is not str:
            raise RequestError(f"In {place} `timer.name` is missing or damaged.")
        migrate(case)
        self._count += 1
        return result

    def _known_fields(self, line: str, place: str) -> Result:
        result = _LINE.decode(line)
        text = bytes(result.environment)
        if (environment := self._environments.get(text)) is None:
            environment = self._environments[text] = msgspec.json.decode(text)
            _convert({"environment": environment}, _Surroundings, place)
        ranks = LazyRanks(bytes(result.ranks), place)
        force_setattr(result, "ranks", ranks.decode() if self._count < EAGER_UP_TO else ranks)
        force_setattr(result, "environment", environment)
        return result


def as_stored(result: Result) -> Result:
    """As a reader will find it: with lists for tuples, and None for what is not finite."""
    try:
        text = msgspec.json.encode(result).decode()
    except (TypeError, UnicodeError):
        # Several times slower, but it takes NumPy's floats and a file name that is not UTF-8.
        text = to_json(result)
    return LineDecoder().decode(text, "a new record,")


def migrate(case: Case) -> None:
    """Gives a case of the first release, which did not store it, the name of its kind."""
    if not case.kind:
        other = "collective" if case.workload_args["family"] == "collective" else "model"
        kind = "operator" if case.timer else "emulation" if case.emulation else other
        force_setattr(case, "kind", kind)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Without the garbage collector, which would walk a growing heap again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Moves many new objects to the oldest generation, without the walk that is now due.
        if collecting and gc.get_count()[0] > 100_000 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


class _Surroundings(TypedDict):
    environment: Environment


def _any_fields(data: Any, place: str) -> Result:
    """Keeps the fields of a later release, and says what is wrong with a damaged record."""
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int):
        raise RequestError(f"{place} is not a result: it has no `schema` number.")
    if data["schema"] > SCHEMA:
        raise RequestError(
            f"{place} has format {data['schema']}, and this release reads up to {SCHEMA}. "
            "Upgrade orchestrator."
        )
    parts = (
        ("replicate", int),
        ("case", _widened(Case, data.get("case"))),
        ("summary", _widened(Summary, data.get("summary"))),
        ("ranks", _rank_type(data.get("ranks"))),
    )
    result = _convert(data, _widened(Result, data, parts=parts), place)
    return result.replace(environment=data["environment"])


def _rank_type(ranks: Any) -> Any:
    return list[_widened(RankResult, *(ranks if isinstance(ranks, list) else ()))]  # type: ignore[misc]


def _widened(base: Any, *nodes: Any, parts: tuple[Any, ...] = ()) -> Any:
    keys = dict.fromkeys(key for node in nodes if isinstance(node, dict) for key in node)
    later = tuple((key, Any, None) for key in keys if key not in base.__struct_fields__)
    return _subclass(base, parts + later) if parts or later else base


def _holder(ranks: Any) -> Any:
    return _subclass(Record, (("ranks", ranks),))


@cache
def _subclass(base: Any, more: tuple[Any, ...]) -> Any:
    """A field that would hide a method is dropped, as is one that cannot be an attribute."""
    usable = [f for f in more if f[0].isidentifier() and not f[0].startswith("_")]
    usable = [f for f in usable if f[0] in base.__struct_fields__ or not hasattr(base, f[0])]
    options: Any = {"kw_only": True, "forbid_unknown_fields": False}
    return msgspec.defstruct(base.__name__, usable, bases=(base,), **options)


def _convert(value: Any, shape: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise RequestError(f"In {place} a value is missing or damaged: {error}.") from None
