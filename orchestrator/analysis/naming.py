"""A case's settings under the keys that users type, and names that tell cases apart."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..plan.settings import show
from ..records.case import EXTRAS, ITEM_BYTES, STEP_SWITCHES, digest, kind_of, size_of
from .units import amount

Settings = Mapping[str, str]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

WORKLOAD_KEYS = ("model", "op", "collective")
SWITCHES = tuple(f"executor.{name}" for name in STEP_SWITCHES)
# These change how long a case is watched, and not what it does.
SAMPLING = ("warmup", "steps", "timer.time_s", "timer.target_error")
# These follow from other settings unless they are set.
DERIVED = (
    "global_batch_size", "grad_accum", "optimizer_impl", "strategy.replicate", "strategy.shard",
    "collective.ranks", "collective.nodes",
)  # fmt: skip
_ALWAYS = {
    "model": ("model.path", "model.id", "phase", "strategy", "executor", "executor.path"),
    "op": ("op.path", "op.function", "phase", "shape", "dtype", "variant"),
    "collective": ("size", "dtype"),
}
# Their values speak for themselves.
_BARE = (
    *WORKLOAD_KEYS, "strategy", "executor", "variant", "shape", "size", "dtype", "phase",
    "precision", "device", "model.path", "model.id", "op.path", "op.function", "executor.path",
)  # fmt: skip
# These say nothing, or nothing that the word after them does not.
_UNSAID = {
    ("strategy", "single"), ("phase", "train"), ("model", "file"), ("op", "file"),
    ("executor", "file"),
}  # fmt: skip
_FIRST = ("device", "world_size", "batch_size", "seq_len", "precision")
_RENAMED = {"fp8_recipe": "precision.recipe", "timer.name": "timer"}
_LEFT_OUT = {
    "model": ("shape", "dtype"),
    "op": ("strategy", "executor", "world_size", "grad_accum"),
    "collective": ("strategy", "executor", "shape", "grad_accum", "phase", "precision"),
}


def flat_settings(case: Mapping[str, Any]) -> dict[str, str]:
    """The first key is model, op or collective. A setting without effect is left out."""
    group = {"operator": "op", "collective": "collective"}.get(kind_of(case), "model")
    prefixes = {"workload_args": group, "strategy_args": "strategy", "executor_args": "executor"}
    flat = {group: case["workload"]}
    for name, value in case.items():
        if value is None or name in ("workload", *EXTRAS) or name in _LEFT_OUT[group]:
            continue
        if name == "shape":
            flat[name] = "x".join(map(str, value)) or "scalar"
        elif name == "emulation":
            flat |= {"emulate": "true", "network": digest(value)[:6]}
        elif isinstance(value, dict):
            prefix = prefixes.get(name, name)
            flat |= {f"{prefix}.{key}": show(v) for key, v in value.items() if v is not None}
        else:
            flat[name] = show(value)
    if group == "collective" and case["shape"] and case["dtype"] in ITEM_BYTES:
        flat["size"] = amount(size_of(case)).replace(" ", "")
    return {_RENAMED.get(key, key): value for key, value in flat.items()}


def group_of(settings: Settings) -> str:
    return next(iter(settings))


def without(settings: Settings, keys: Collection[str]) -> tuple[tuple[str, str], ...]:
    """What is left to tell a case by."""
    return tuple(sorted(item for item in settings.items() if item[0] not in keys))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def labels(cases: Sequence[Settings], hidden: Collection[str] = ()) -> list[str]:
    """For each case its workload, and as few more settings as tell it from the others."""
    found = [""] * len(cases)
    workloads = grouped(range(len(cases)), lambda index: next(iter(cases[index].items())))
    for (group, _), indices in workloads.items():
        own = [cases[index] for index in indices]
        keys = [key for key in (group, *_ALWAYS[group]) if key not in hidden]
        keys += _telling(own, keys, hidden)
        for index in indices:
            found[index] = spelled(cases[index], keys)
    return found


def spelled(settings: Settings, keys: Iterable[str]) -> str:
    words = (_word(key, settings) for key in keys if key in settings)
    return " ".join(filter(None, words))


def _word(key: str, settings: Settings) -> str:
    value, (group, _, option) = settings[key], key.partition(".")
    if (key, value) in _UNSAID or (key == "op.function" and value == settings["op"]):
        return ""
    if (key, value) in (("phase", "forward"), ("precision", "fp32")) and "op" in settings:
        return ""
    if key in _BARE:
        return value
    name = option if group in ("strategy", "executor") else key
    return f"+{name}" if value == "true" else f"{name}={value}"


def full_name(settings: Settings, typed: Collection[str]) -> str:
    """A name that does not depend on the other cases of the run: its sizes, and what was typed."""
    group = group_of(settings)
    own = sorted({*typed, "op.inputs"} - set(SAMPLING))
    return spelled(settings, dict.fromkeys((group, *_ALWAYS[group], *_FIRST, *own)))


def differences(one: Settings, other: Settings, apart_from: Collection[str] = ()) -> list[str]:
    """The keys that differ, without the options of a strategy or executor that differs itself."""
    keys = [key for key in {**one, **other} if one.get(key) != other.get(key)]
    # Switches mean the same under every executor.
    implied = [k for k in keys if "." in k and k.partition(".")[0] in keys and k not in SWITCHES]
    return [key for key in keys if key not in apart_from and key not in implied]


def unset(key: str) -> str:
    """The value of a key that a case does not name."""
    return "false" if key in SWITCHES else "null"


def _telling(cases: Sequence[Settings], given: Sequence[str], hidden: Collection[str]) -> list[str]:
    present = dict.fromkeys(key for own in cases for key in own)
    late = (*DERIVED, *SAMPLING)
    order = sorted(present, key=lambda key: (key in late, key not in _FIRST))
    names = [tuple(own.get(key) for key in given) for own in cases]
    count, keys = len(set(names)), []
    for key in order:
        if key in given or key in hidden:
            continue
        # A size is shown whenever it varies, as no rate can be read without it.
        sized = key in _FIRST and len({own.get(key) for own in cases}) > 1
        if sized or count < len(cases):
            longer = [(*name, own.get(key)) for name, own in zip(names, cases, strict=True)]
            if sized or len(set(longer)) > count:
                names, count = longer, len(set(longer))
                keys.append(key)
    return keys
