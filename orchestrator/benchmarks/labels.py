"""The one case labeller: a case's settings under the keys that users type, and short names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from ..display.text import joined
from ..executors.base import SWITCHES
from ..results.case import Case
from ..results.stats import grouped

if TYPE_CHECKING:
    from .cases import CaseResults, Described

from collections.abc import Collection, Mapping, Sequence

from ..results.case import EXTRAS, digest
from ..settings.parser import show

Settings = Mapping[str, str]

SWITCH_KEYS = tuple(f"executor.{name}" for name in SWITCHES)
# These change how long a case is watched, and not what it does.
SAMPLING = ("warmup", "steps", "timer.time_s", "timer.target_error")
# These follow from other settings unless they are set.
DERIVED = (
    "global_batch_size", "grad_accum", "optimizer_impl", "strategy.replicate", "strategy.shard",
    "collective.ranks", "collective.nodes", "network.id",
)  # fmt: skip
_FIRST = ("device", "world_size", "batch_size", "seq_len", "precision")
# A name has these only where nothing else tells its cases apart.
_INCIDENTAL = (*SAMPLING, *DERIVED, "seed", "emulate")
_RENAMED = {
    "fp8_recipe": "precision.recipe",
    "fp8_all_gather": "precision.all_gather",
    "timer.name": "timer",
}
# Their values speak for themselves, as do the workload's name and any path.
_BARE = (
    "strategy", "executor", "variant", "shape", "size", "dtype", "phase", "precision", "device",
    "model.id", "model._target_", "op.function",
)  # fmt: skip
# These say nothing, or nothing that the word after them does not.
_UNSAID = (("strategy", "single"), ("phase", "train"), ("executor", "file"))
_FOREIGN = (("model", "hf"), ("model", "timm"), ("model", "target"))


def flat_settings(case: Case, group: str, unused: Collection[str]) -> dict[str, str]:
    """The first key is `group`, with the workload's name. A setting without effect is left out."""
    prefixes = {"workload_args": group, "strategy_args": "strategy", "executor_args": "executor"}
    prefixes["optimizer_args"] = "optimizer"
    flat, left_out = {group: case.chosen}, {"workload", "option", "kind", *EXTRAS, *unused}
    for name, value in structs.asdict(case).items():
        if value is None or name in left_out:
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
    return {_RENAMED.get(key, key): value for key, value in flat.items()}


def without(settings: Settings, keys: Collection[str]) -> tuple[tuple[str, str], ...]:
    """What is left to tell a case by."""
    return tuple(sorted(item for item in settings.items() if item[0] not in keys))


def among(key: str, keys: Collection[str]) -> bool:
    """One of `keys` that ends in a dot stands for a group and all its options."""
    return key in keys or f"{key.partition('.')[0]}." in keys


def labels(cases: Sequence[Described], hidden: Collection[str] = ()) -> list[str]:
    """Each case's workload, what was changed from a preset, and what else tells it apart."""
    changed = [{k: v for k, v in case.changed.items() if not among(k, hidden)} for case in cases]
    typed = {key for case in cases for key in case.typed}
    return _labels(cases, [case.shown for case in cases], changed, hidden, typed)


def stable_labels(cases: Sequence[Described]) -> list[str]:
    """Only what tells the cases apart, as stored. Scripts know a comparison's cases by these."""
    return _labels(cases, [case.settings for case in cases], [{}] * len(cases), (), ())


def _labels(
    cases: Sequence[Described],
    settings: Sequence[Settings],
    changed: Sequence[Settings],
    hidden: Collection[str],
    typed: Collection[str],
) -> list[str]:
    found = [""] * len(cases)
    workloads = grouped(range(len(cases)), lambda index: next(iter(settings[index].items())))
    for (group, _), indices in workloads.items():
        kind = cases[indices[0]].kind
        given = [key for key in (group, *kind.label_keys) if not among(key, hidden)]
        names = [(*map(settings[at].get, given), *changed[at].items()) for at in indices]
        # The options of a group are in a name already if they were changed from its preset.
        chosen = [k for k in typed if k not in _INCIDENTAL and k.split(".")[0] not in kind.groups]
        own_settings = [settings[index] for index in indices]
        telling = _telling(own_settings, names, given, hidden, typed, {*_FIRST, *chosen})
        for index in indices:
            own = {**settings[index], **changed[index]}
            named = {"model.id", "model._target_"} & {*given} & own.keys()
            unsaid = (*kind.unsaid, *(_FOREIGN if named else ()))
            # A workload's changes stand right after its name.
            front = [key for key in (*given, *changed[index]) if key.partition(".")[0] == group]
            keys = dict.fromkeys((*front, *given, *changed[index], *telling))
            found[index] = _spelled(own, keys, unsaid, in_full=front)
    return found


def full_name(case: CaseResults) -> str:
    """A name that does not depend on the other cases of the run: its sizes, and what was typed."""
    kind, typed = case.kind, sorted({*case.typed, "op.inputs"} - set(SAMPLING))
    keys = dict.fromkeys((kind.group, *kind.label_keys, *_FIRST, *typed))
    return _spelled(case.settings, keys, kind.unsaid)


def _spelled(
    settings: Settings,
    keys: Collection[str],
    unsaid: Collection[tuple[str, str]],
    in_full: Collection[str] = (),
) -> str:
    group, words = next(iter(settings)), []
    left_out = {*_UNSAID, *unsaid, (group, "file"), (f"{group}.function", settings[group])}
    for key, value in ((key, settings[key]) for key in keys if key in settings):
        owner, _, option = key.partition(".")
        name = option if owner in ("strategy", "executor") else key
        if (key, value) in left_out:
            continue
        if key in (group, *_BARE) or (option == "path" and owner in (group, "executor")):
            words.append(value)
        else:
            words.append(
                f"+{name}" if value == "true" and key not in in_full else f"{name}={value}"
            )
    return joined(*words)


def differences(one: Settings, other: Settings, apart_from: Collection[str] = ()) -> list[str]:
    """The keys that differ, without the options of a strategy or executor that differs itself."""
    keys = [key for key in {**one, **other} if value_in(one, key) != value_in(other, key)]
    # Switches mean the same under every executor.
    implied = [k for k in keys if "." in k and k.partition(".")[0] in keys and k not in SWITCH_KEYS]
    return [key for key in keys if key not in apart_from and key not in implied]


def value_in(settings: Settings, key: str) -> str | None:
    """executor=cudagraphs stores no switch, and captures its step all the same."""
    if key == "executor.cudagraphs" and settings.get("executor") == "cudagraphs":
        return "true"
    return settings.get(key)


def unset(key: str) -> str:
    """The value of a key that a case does not name."""
    return "false" if key in SWITCH_KEYS else "null"


def _telling(
    cases: Sequence[Settings],
    names: Sequence[tuple[object, ...]],
    given: Sequence[str],
    hidden: Collection[str],
    typed: Collection[str],
    weighty: Collection[str],
) -> list[str]:
    """The keys to add to `names`, which come from the `given` keys. Typed ones are preferred.

    One of `weighty` is added whenever it varies, or a reader would credit its effect to another.
    """
    present = dict.fromkeys(key for own in cases for key in own)
    late = {*SAMPLING, *(key for key in DERIVED if key not in typed)}
    order = sorted(present, key=lambda key: (key in late, key not in _FIRST, key not in typed))
    count, keys = len(set(names)), []
    for key in order:
        if key in given or among(key, hidden):
            continue
        needed = key in weighty and len({own.get(key) for own in cases}) > 1
        if needed or count < len(cases):
            longer = [(*name, own.get(key)) for name, own in zip(names, cases, strict=True)]
            if needed or len(set(longer)) > count:
                names, count = longer, len(set(longer))
                keys.append(key)
    return keys
