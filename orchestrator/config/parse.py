"""Between a composed Hydra config and the typed config of a kind of benchmark."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..benchmarks.base import BenchmarkKind
from ..benchmarks.registry import GROUPS, KINDS, WORKLOADS
from ..display.text import joined
from ..errors import RequestError, UnknownKey, nearest, suggest
from ..settings.common import CommonConfig
from ..settings.parser import parse_settings, settings_of, show
from ..workloads.models.specs import TargetSpec
from .conceal import unresolved_secrets

NO_WORKLOAD = (
    "Choose a workload, for example +model=gpt2, +op=mm or script=train.py. "
    "`python -m orchestrator list` shows the built-in ones."
)
# What the primary config chooses for every run, also for one that has no such group.
_UNUSED = {
    "strategy": {"name": "single"}, "executor": {"name": "eager"}, "timer": {"name": "auto"},
    "precision": {"name": "auto"}, "network": {"name": "custom"},
}  # fmt: skip


def parse(composed: Mapping[Any, Any]) -> CommonConfig:
    """The config for `composed`, a plain tree whose interpolations are still unresolved."""
    tree = complete(composed)
    if not tree.keys() & set(WORKLOADS):
        raise RequestError(NO_WORKLOAD)
    groups = {group: parse_group(group, tree.pop(group)) for group in GROUPS if group in tree}
    return parse_settings(kind_in(composed).config, tree, **groups)


def kind_in(composed: Mapping[Any, Any]) -> BenchmarkKind[Any]:
    """The kind whose workload is chosen. Until one is, a model's settings can be looked at."""
    return next((kind for kind in KINDS.values() if kind.group in composed), KINDS["model"])


def parse_group(group: str, node: Any) -> Any:
    """The dataclass for the content of one config group."""
    schema, tag = schema_for(group, node), GROUPS[group].tag
    _check_keys(node, schema, f"{group}.")
    return parse_settings(schema, _defaults(schema) | node | {tag: node[tag].lower()}, f"{group}.")


def complete(composed: Mapping[Any, Any]) -> dict[str, Any]:
    """`composed` with its keys checked, defaults filled in and interpolations resolved."""
    composed = {key: node for key, node in composed.items() if (key, node) != ("search", None)}
    composed = _with_targets(composed)
    kind = kind_in(composed)
    root = kind.config
    foreign = (key for key in composed if _takers(key) and key not in settings_of(root))
    if not composed.keys() & set(WORKLOADS) and any(foreign):
        raise RequestError(NO_WORKLOAD)
    _check_keys(composed, root, "")
    tree: dict[str, Any] = {}
    for group in (group for group in GROUPS if group in composed):
        if group in kind.groups or group == "launcher":
            schema = schema_for(group, composed[group])
            _check_keys(composed[group], schema, f"{group}.")
            tree[group] = _defaults(schema) | composed[group]
        elif composed[group] != _UNUSED.get(group):
            as_variant = group == "executor" and "variants" in settings_of(root)
            hint = "Choose one of the two." if group in WORKLOADS else ""
            hint = "Use variants=[compile]." if as_variant else hint
            raise UnknownKey(joined(f"{group} does not apply to {kind.noun}.", hint), group)
    tree |= _defaults(root) | {key: composed[key] for key in composed if key not in GROUPS}
    # OmegaConf takes milliseconds, which a sweep of thousands of points would feel.
    if "${" not in repr(tree):
        return tree
    kept = unresolved_secrets(tree)
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(kept), resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise RequestError(f"Cannot resolve {error.full_key}: {cause}") from None
    return resolved


def _with_targets(composed: dict[Any, Any]) -> dict[Any, Any]:
    """Hydra's users write a `_target_` beside its arguments, and so do configs for optimizers."""
    if isinstance(node := composed.get("optimizer"), dict):
        arguments = {key: value for key, value in node.items() if key != "name"}
        arguments |= composed.get("optimizer_args") or {}
        composed = composed | {"optimizer": node.get("name", "adamw"), "optimizer_args": arguments}
    if isinstance(node := composed.get("optimizer_args"), dict) and "lr" in node:
        others = {key: value for key, value in node.items() if key != "lr"}
        composed = composed | {"lr": node["lr"], "optimizer_args": others}
    if (
        isinstance(node := composed.get("model"), dict)
        and "_target_" in node
        and "family" not in node
    ):
        ours = {
            key: node[key] for key in settings_of(TargetSpec) if key in node and key != "module"
        }
        module = {key: value for key, value in node.items() if key not in ours}
        composed = composed | {"model": ours | {"family": "target", "module": module}}
    return composed


def schema_for(group: str, node: Any) -> type[Any]:
    """The dataclass that describes `node`, the content of a config group."""
    tag, kinds = GROUPS[group].tag, GROUPS[group].specs
    if not isinstance(node, dict):
        raise RequestError(
            f"`{group}: {show(node)}` does not choose a {group}. In a config file, put "
            f"`- override /{group}: {show(node)}` in the defaults list."
        )
    if tag not in node:
        if group in WORKLOADS and not any(key != "name" for key in node):
            raise RequestError(NO_WORKLOAD)
        raise RequestError(
            f"The {group} has settings but no `{tag}`. Choose one with +{group}=NAME, or start "
            f"your file from a built-in one with `defaults: [{next(iter(kinds))}]`."
        )
    kind = show(node[tag]).lower()
    if kind not in kinds:
        raise RequestError(f"{group}.{tag}={show(node[tag])} is unknown. {suggest(kind, kinds)}")
    return kinds[kind]


def _takers(key: Any) -> list[str]:
    """The kinds of workload that have this top-level key."""
    nouns = (kind.noun for kind in KINDS.values() if key in settings_of(kind.config))
    return [f"{noun.split()[1]}s" for noun in dict.fromkeys(nouns)]


def _defaults(schema: type[Any]) -> dict[str, Any]:
    settings = settings_of(schema).values()
    return {item.name: "???" if item.required else item.default for item in settings}


def _check_keys(node: Mapping[Any, Any], schema: type[Any], prefix: str) -> None:
    valid = [*settings_of(schema), *([] if prefix else GROUPS)]
    for key in node:
        if key not in valid:
            hint = _hint(str(key), valid, prefix)
            raise UnknownKey(f"Unknown key {prefix}{key}. {hint}", f"{prefix}{key}")


def _hint(key: str, valid: list[str], prefix: str) -> str:
    """Where the key belongs if it exists elsewhere, and otherwise the nearest one."""
    if takers := " and ".join(_takers(key)):
        return f"Did you mean {key}, without `{prefix}`?" if prefix else f"It is only for {takers}."
    # For each key of another option: its group, and the choice that has it unless all do.
    elsewhere: dict[str, tuple[str, str | None]] = {}
    for group, spec in sorted(GROUPS.items(), key=lambda item: prefix == f"{item[0]}."):
        chooser = "op.family" if group == "op" else group
        for option, schema in reversed(list(spec.specs.items())):
            for name in settings_of(schema).keys() - set(valid):
                everywhere = all(name in settings_of(other) for other in spec.specs.values())
                elsewhere[name] = group, None if everywhere else f"{chooser}={option}"
    match = nearest(key, [*valid, *sorted(elsewhere)])
    if match in elsewhere:
        group, choice = elsewhere[match]
        if f"{group}.{match}" == prefix + key:
            return f"It exists only with {choice}."
        return f"Did you mean {joined(f'{group}.{match}', choice and f'(with {choice})')}?"
    if match is not None:
        return f"Did you mean {prefix}{match}?"
    if prefix:
        return f"The keys here are: {', '.join(valid)}."
    return "--help lists the keys. For your own config group, add its folder with --config-dir."


def to_yaml(config: CommonConfig) -> str:
    """YAML that, as a primary config, gives the same case again."""
    tree = to_tree(config) | {"out": None}
    kept = {key: node for key, node in tree.items() if key not in ("launcher", "search")}
    return OmegaConf.to_yaml(OmegaConf.create(kept))


def to_tree(config: CommonConfig) -> dict[str, Any]:
    """What `parse` turns into the same config again."""
    return _escaped(asdict(config))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
