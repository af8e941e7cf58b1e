"""Turns a composed Hydra config into a typed Config, or says what is wrong with it."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import RequestError, nearest, suggest
from .schema import GROUPS, Config
from .settings import settings_of, show

NO_MODEL = "Choose a workload, for example +model=gpt2. `python -m orchestrator list` shows all."


def parse(composed: Mapping[Any, Any]) -> Config:
    """The Config for `composed`, a plain tree whose interpolations are still unresolved."""
    if "model" not in composed:
        _check_keys(composed, Config, "")
        raise RequestError(NO_MODEL)
    tree = complete(composed)
    groups = {}
    for group in GROUPS:
        if group in tree:
            schema = schema_for(group, tree[group])
            groups[group] = schema(**_converted(tree[group], schema, f"{group}."))
    return Config(**groups, **_converted(tree, Config, ""))


def complete(composed: Mapping[Any, Any]) -> dict[str, Any]:
    """`composed` with its keys checked, defaults filled in and interpolations resolved."""
    _check_keys(composed, Config, "")
    tree: dict[str, Any] = {}
    for group in GROUPS:
        if group in composed:
            schema = schema_for(group, composed[group])
            _check_keys(composed[group], schema, f"{group}.")
            tree[group] = _defaults(schema) | composed[group]
    tree |= _defaults(Config) | {key: composed[key] for key in composed if key not in GROUPS}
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
        if group == "model" and not any(key != "name" for key in node):
            raise RequestError(NO_MODEL)
        raise RequestError(
            f"The {group} has settings but no `{tag}`. Choose one with +{group}=NAME, or start "
            f"your file from a built-in one with `defaults: [{next(iter(kinds))}]`."
        )
    kind = show(node[tag]).lower()
    if kind not in kinds:
        raise RequestError(f"{group}.{tag}={show(node[tag])} is unknown. {suggest(kind, kinds)}")
    return kinds[kind]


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
            raise RequestError(f"Unknown key {prefix}{key}. {_hint(str(key), valid, prefix)}")


def _hint(key: str, valid: list[str], prefix: str) -> str:
    """Where the key belongs if it exists elsewhere, and otherwise the nearest one."""
    if prefix and key in settings_of(Config):
        return f"Did you mean {key}, without `{prefix}`?"
    elsewhere = {
        name: f"{group}.{name} (with {group}={kind})"
        for group, spec in GROUPS.items()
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
