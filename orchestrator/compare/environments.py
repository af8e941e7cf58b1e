"""What differs between the machines and the software of two sides."""

from collections.abc import Sequence
from typing import NamedTuple

from ..benchmarks.cases import CaseResults
from ..benchmarks.changes import Pair
from ..display.text import MISSING, abridged, joined, size
from ..results.records import Environment, Result

HARDWARE = ("device", "GPUs", "CPU", "cores", "nodes", "shared GPU")
_MOST_VALUES = 4


class Difference(NamedTuple):
    name: str
    base: str
    new: str


def differences(pairs: Sequence[Pair]) -> list[Difference]:
    """Of the cases that were compared, and of all their launches."""
    found: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    facts: dict[tuple[int, bool], dict[str, str]] = {}

    def of(entry: CaseResults) -> tuple[tuple[int, bool], ...]:
        # Records share their environments, so there are few to look at.
        own = {(id(r.environment), r.shared_device): r for r in entry.good}
        facts.update((key, _facts(record)) for key, record in own.items() if key not in facts)
        return tuple(own)

    for sides in dict.fromkeys((of(base), of(new)) for base, new in pairs):
        for name in dict.fromkeys(name for side in sides for key in side for name in facts[key]):
            values = [dict.fromkeys(facts[key].get(name, MISSING) for key in own) for own in sides]
            if values[0].keys() != values[1].keys():
                for seen, own in zip(found.setdefault(name, ({}, {})), values, strict=True):
                    seen |= own
    return [
        Difference(name, *(abridged(list(values), _MOST_VALUES) for values in sides))
        for name, sides in found.items()
    ]


def _facts(record: Result) -> dict[str, str]:
    own = record.environment
    on_gpu = record.case.device != "cpu"
    facts = {
        "device": own["device"] if on_gpu else "the CPU",
        "GPUs": len(own["topology"]["gpus"]) if on_gpu else None,
        "CPU": own["cpu"],
        "cores": own["cores"],
        "nodes": record.nodes,
        "shared GPU": "yes" if record.shared_device else "no",
        "host": own["host"],
        "host memory": size(own["memory_bytes"]),
        "driver": own["driver"],
        **own["versions"],
        "git commit": commit_of(own),
        "code fingerprint": own["code_fingerprint"],
        **own["variables"],
    }
    return {name: str(value) for name, value in facts.items() if value is not None}


def commit_of(environment: Environment) -> str | None:
    commit = environment["git_commit"]
    return commit and joined(commit[:12], environment["git_dirty"] and "with changes")
