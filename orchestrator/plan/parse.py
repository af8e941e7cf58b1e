"""Turns a composed Hydra config into a typed Config, or says what is wrong with it."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import Misplaced, RequestError, nearest, suggest
from .collschema import CollectiveConfig
from .execschema import ExecutorSpec
from .groups import GROUPS, WORKLOADS, groups_of
from .opschema import OpConfig
from .schema import Config
from .settings import settings_of, show

NO_WORKLOAD = (
    "Choose a workload, for example +model=gpt2 or +op=mm. `python -m orchestrator list` shows all."
)
# What the primary config chooses for every run, also for one that has no such group.
_UNUSED = {
    "strategy": {"name": "single"}, "executor": {"name": "eager"}, "timer": {"name": "auto"},
    "precision": {"name": "auto"}, "network": {"name": "custom"},
}  # fmt: skip
AnyConfig = Config | OpConfig | CollectiveConfig
ROOTS: Mapping[str, type[AnyConfig]] = {
    "model": Config,
    "op": OpConfig,
    "collective": CollectiveConfig,
}
NOUNS = {Config: "a model", OpConfig: "an operator", CollectiveConfig: "a collective"}


def parse(composed: Mapping[Any, Any]) -> AnyConfig:
    """The config for `composed`, a plain tree whose interpolations are still unresolved."""
    tree, root = complete(composed), root_schema(composed)
    if not tree.keys() & set(WORKLOADS):
        raise RequestError(NO_WORKLOAD)
    groups = {group: parse_group(group, tree[group]) for group in GROUPS if group in tree}
    return root(**groups, **_converted(tree, root, ""))


def parse_group(group: str, node: Any) -> Any:
    """The dataclass for the content of one config group."""
    schema = schema_for(group, node)
    _check_keys(node, schema, f"{group}.")
    return schema(**_converted(_defaults(schema) | node, schema, f"{group}."))


def root_schema(composed: Mapping[Any, Any]) -> type[AnyConfig]:
    return next((root for group, root in ROOTS.items() if group in composed), Config)


def complete(composed: Mapping[Any, Any]) -> dict[str, Any]:
    """`composed` with its keys checked, defaults filled in and interpolations resolved."""
    composed = {key: node for key, node in composed.items() if (key, node) != ("search", None)}
    root = root_schema(composed)
    foreign = (key for key in composed if _takers(key) and key not in settings_of(Config))
    if not composed.keys() & set(WORKLOADS) and any(foreign):
        raise RequestError(NO_WORKLOAD)
    _check_keys(composed, root, "")
    tree: dict[str, Any] = {}
    for group in (group for group in GROUPS if group in composed):
        if group in groups_of(root):
            schema = schema_for(group, composed[group])
            _check_keys(composed[group], schema, f"{group}.")
            tree[group] = _defaults(schema) | composed[group]
        elif composed[group] != _UNUSED.get(group):
            instead = " Choose one of the two." * (group in WORKLOADS)
            instead += " Use variants=[compile]." * ((group, root) == ("executor", OpConfig))
            raise Misplaced(f"{group} does not apply to {NOUNS[root]}.{instead}", group)
    tree |= _defaults(root) | {key: composed[key] for key in composed if key not in GROUPS}
    # OmegaConf takes milliseconds, which a sweep of thousands of points would feel.
    if "${" not in repr(tree):
        return tree
    try:
        config: DictConfig = OmegaConf.create(tree)
        resolved = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise RequestError(f"Cannot work out {error.full_key}: {cause}") from None
    assert isinstance(resolved, dict)
    return {str(key): value for key, value in resolved.items()}


def schema_for(group: str, node: Any) -> type[Any]:
    """The dataclass that describes `node`, the content of a config group."""
    tag, kinds = GROUPS[group].tag, GROUPS[group].kinds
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
    return [f"{noun.split()[1]}s" for root, noun in NOUNS.items() if key in settings_of(root)]


def _defaults(schema: type[Any]) -> dict[str, Any]:
    settings = settings_of(schema).values()
    return {item.name: "???" if item.required else item.default for item in settings}


def _converted(node: Mapping[str, Any], schema: type[Any], prefix: str) -> dict[str, Any]:
    values = {}
    for name, item in settings_of(schema).items():
        if node[name] == "???":
            raise RequestError(f"{prefix}{name} needs a value. {item.doc}")
        values[name] = item.convert(node[name], prefix + name)
    return values


def _check_keys(node: Mapping[Any, Any], schema: type[Any], prefix: str) -> None:
    valid = [*settings_of(schema), *([] if prefix else GROUPS)]
    for key in node:
        if key not in valid:
            hint = _hint(str(key), valid, prefix)
            raise Misplaced(f"Unknown key {prefix}{key}. {hint}", f"{prefix}{key}")


def _hint(key: str, valid: list[str], prefix: str) -> str:
    """Where the key belongs if it exists elsewhere, and otherwise the nearest one."""
    if not prefix and _takers(key):
        return f"It is only for {' and '.join(_takers(key))}."
    if prefix and _takers(key):
        return f"Did you mean {key}, without `{prefix}`?"
    elsewhere = {
        name: f"{group}.{name}"
        if group == "executor" and name in settings_of(ExecutorSpec)
        else f"{group}.{name} (with {group}{'.family' * (group == 'op')}={kind})"
        for group, spec in sorted(GROUPS.items(), key=lambda item: prefix == f"{item[0]}.")
        for kind, schema in reversed(list(spec.kinds.items()))
        for name in settings_of(schema)
        if name not in valid
    }
    match = nearest(key, [*valid, *elsewhere])
    if match in elsewhere and elsewhere[match].startswith(f"{prefix}{key} "):
        return f"It exists only {elsewhere[match].split('(')[1].rstrip(')')}."
    if match in elsewhere:
        return f"Did you mean {elsewhere[match]}?"
    if match is not None:
        return f"Did you mean {prefix}{match}?"
    if prefix:
        return f"The keys here are: {', '.join(valid)}."
    return "`python -m orchestrator --help` lists every key."
