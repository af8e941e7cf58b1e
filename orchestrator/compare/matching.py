"""Which case is compared with which."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from ..benchmarks.cases import CaseResults, Cases
from ..benchmarks.changes import Pair
from ..benchmarks.labels import DERIVED, SAMPLING, SWITCH_KEYS, unset, without
from ..benchmarks.registry import WORKLOADS
from ..errors import RequestError, suggest
from ..results.stats import grouped

# Cases that differ in these are different questions, unless that was asked for.
_THE_QUESTION = (*WORKLOADS, "model.id", "op.function", "shape", "size", "phase")
_SIZES = ("world_size", "batch_size", "precision", "precision.recipe")
_MOST_CANDIDATES = 100
_BASELINES = {"executor": "eager", "checkpointing": "none", "strategy": "single"}
_BASELINES |= dict.fromkeys(SWITCH_KEYS, "false")


@dataclass(frozen=True)
class Matching:
    pairs: Sequence[Pair]
    only_base: Cases = ()
    only_new: Cases = ()
    # Some were paired although they differ, as all that were left over do.
    loose: bool = False


def across(base: Cases, new: Cases, on_purpose: bool = False) -> Matching:
    """By id, then whatever the sampling and the folder of a user's file, and then loosely.

    Unless the sides differ `on_purpose`, the last is only for runs with no case in common.
    """
    found = _paired(Matching((), base, new), lambda entry: entry.id)
    found = _paired(found, lambda entry: (entry.kind.name, without(_anywhere(entry), SAMPLING)))
    if (before := len(found.pairs)) == 0 or on_purpose:
        apart = _set_apart(found.only_base, found.only_new)
        apart -= set() if on_purpose else set(_THE_QUESTION)
        for ignored in ({*apart, *SAMPLING}, {*apart, *SAMPLING, *DERIVED}):
            found = _paired(found, _identity(ignored))
        found = replace(found, loose=len(found.pairs) > before)
    place = {entry: index for index, entry in enumerate(new)}
    return replace(found, pairs=sorted(found.pairs, key=lambda pair: place[pair.new]))


def along(entries: Cases, axis: str, baseline: str | None) -> tuple[Matching, str]:
    """Each case against the nearest one with the baseline's value, and that value."""
    varying = [key for key, values in _values(entries).items() if len(values) > 1]
    if axis not in varying:
        hint = suggest(axis, varying) if varying else "No setting does."
        raise RequestError(f"{axis} does not vary in this run. {hint}")
    values = list(dict.fromkeys(_at(entry, axis) for entry in entries))
    if baseline is not None and baseline not in values:
        raise RequestError(f"No case has {axis}={baseline}. {suggest(baseline, values)}")
    bases, others = list[CaseResults](), list[CaseResults]()
    # Each workload has its own baseline, and to some the axis does not apply.
    for family in grouped(entries, _question((axis,))).values():
        if {_at(entry, axis) for entry in family} == {unset(axis)}:
            continue
        value = baseline or _usual_baseline(family, axis)
        bases += (entry for entry in family if _at(entry, axis) == value)
        others += (entry for entry in family if _at(entry, axis) != value)
    partners: dict[CaseResults, CaseResults] = {}
    for key in _ever_looser(axis, varying):
        candidates = grouped(bases, key)
        for entry in (entry for entry in others if entry not in partners):
            if fitting := candidates.get(key(entry), ()):
                partners[entry] = _nearest(entry, fitting[:_MOST_CANDIDATES])
    pairs = [Pair(partners[entry], entry) for entry in others if entry in partners]
    alone = [entry for entry in others if entry not in partners]
    chosen = dict.fromkeys(_at(entry, axis) for entry in [p.base for p in pairs] or bases)
    return Matching(pairs, only_new=alone), " or ".join(chosen)


def _at(entry: CaseResults, axis: str) -> str:
    return entry.settings.get(axis, unset(axis))


def _nearest(entry: CaseResults, candidates: Cases) -> CaseResults:
    def distance(other: CaseResults) -> tuple[int, int]:
        typed = other.typed.items() ^ entry.typed.items()
        return len(typed), len(other.settings.items() ^ entry.settings.items())

    return min(candidates, key=distance)


def _usual_baseline(entries: Cases, axis: str) -> str:
    values = [_at(entry, axis) for entry in entries]
    references = (r.summary.reference for entry in entries for r in entry.records)
    usual = next(filter(None, references), None) if axis == "variant" else _BASELINES.get(axis)
    return usual if usual is not None and usual in values else values[0]


def _ever_looser(axis: str, varying: Sequence[str]) -> Iterator[Callable[[CaseResults], Hashable]]:
    def with_options(*names: str) -> list[str]:
        return [key for key in varying if key in names or key.partition(".")[0] in names]

    ignored: list[str] = []
    for more in ((axis,), with_options(axis), (*SAMPLING, *DERIVED), *zip(_SIZES)):
        ignored += more
        yield _identity(set(ignored))
    yield _question((axis,))


def _identity(ignored: Collection[str]) -> Callable[[CaseResults], Hashable]:
    return lambda entry: (entry.kind.name, without(entry.settings, ignored))


def _question(ignored: Collection[str]) -> Callable[[CaseResults], Hashable]:
    keys = {*_THE_QUESTION, "model.path", "op.path", "dtype", "device"} - set(ignored)
    return lambda entry: (entry.kind.name, *map(entry.settings.get, keys))


def _paired(left: Matching, key: Callable[[CaseResults], Hashable]) -> Matching:
    """With the pairs in which `key` leaves no choice."""
    bases, news = grouped(left.only_base, key), grouped(left.only_new, key)
    pairs = [
        Pair(bases[own][0], entries[0])
        for own, entries in news.items()
        if len(entries) == 1 and len(bases.get(own, ())) == 1
    ]
    taken = {entry for pair in pairs for entry in pair}
    return Matching(
        [*left.pairs, *pairs],
        [entry for entry in left.only_base if entry not in taken],
        [entry for entry in left.only_new if entry not in taken],
    )


def _anywhere(entry: CaseResults) -> dict[str, str]:
    """CI checks out the two sides in different folders."""
    paths = (f"{entry.kind.group}.path", "executor.path")
    return {k: PurePath(v).name if k in paths else v for k, v in entry.settings.items()}


def _values(entries: Cases) -> dict[str, set[str | None]]:
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return {key: {entry.settings.get(key) for entry in entries} for key in keys}


def _set_apart(base: Cases, new: Cases) -> set[str]:
    """The keys of which the sides have no value in common."""
    one, other = _values(base), _values(new)
    shared = {key for key in one.keys() & other.keys() if (one[key] & other[key]) - {None}}
    return {*one, *other} - shared
