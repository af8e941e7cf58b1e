"""What differs between the machines and the software of two sides."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..analysis.entries import Entry
from ..analysis.units import MISSING, size
from .matching import Pair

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

    def of(entry: Entry) -> tuple[tuple[int, bool], ...]:
        # Records share their environments, so there are few to look at.
        own = {(id(r["environment"]), r["shared_device"]): r for r in entry.good}
        facts.update((key, _facts(record)) for key, record in own.items() if key not in facts)
        return tuple(own)

    for sides in dict.fromkeys(
        (of(base), of(new)) for base, new in pairs if base.good and new.good
    ):
        for name in dict.fromkeys(name for side in sides for key in side for name in facts[key]):
            values = [
                dict.fromkeys(facts[key].get(name, MISSING) for key in side) for side in sides
            ]
            if values[0].keys() != values[1].keys():
                for seen, own in zip(found.setdefault(name, ({}, {})), values, strict=True):
                    seen |= own
    return [Difference(name, *map(_listed, sides)) for name, sides in found.items()]


def _listed(values: Mapping[str, None]) -> str:
    return ", ".join(list(values)[:_MOST_VALUES]) + ", ..." * (len(values) > _MOST_VALUES)


def _facts(record: Mapping[str, Any]) -> dict[str, str]:
    own = record["environment"]
    commit = own["git_commit"] and own["git_commit"][:12] + " with changes" * bool(own["git_dirty"])
    on_gpu = record["case"]["device"] != "cpu"
    facts = {
        "device": own["device"] if on_gpu else "the CPU",
        "GPUs": len(own["topology"]["gpus"]) if on_gpu else None,
        "CPU": own["cpu"],
        "cores": own["cores"],
        "nodes": own["topology"].get("nodes", 1),
        "shared GPU": "yes" if record["shared_device"] else "no",
        "host": own["host"],
        "host memory": size(own["memory_bytes"]),
        "driver": own["driver"],
        **own["versions"],
        "git commit": commit,
        "code fingerprint": own["code_fingerprint"],
        **own["variables"],
    }
    return {name: str(value) for name, value in facts.items() if value is not None}
