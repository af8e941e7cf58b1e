"""Composes the config that a command line asks for, with Hydra."""

import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import RequestError, suggest
from .execschema import ExecutorSpec
from .groups import GROUPS, WORKLOADS
from .overrides import for_hydra, quoted, several, split, unreadable
from .settings import settings_of
from .sources import HYDRA_KEYS_UNUSED, SUFFIXES, config_loader, options

# Not called config, which would hide a user's config.yaml and the one that a run saves.
PRIMARY = "orchestrator"


def compose(
    overrides: Sequence[str], config_dirs: Sequence[Path] = (), config_name: str | None = None
) -> dict[Any, Any]:
    """The composed config as a plain tree, not yet checked and with interpolations unresolved."""
    loader = config_loader(config_dirs)
    primary = config_name or PRIMARY
    try:
        # Our own primary config has every group in its defaults list.
        chosen: Container[str] = GROUPS
        if config_name is not None:
            defaults = loader.compute_defaults_list(primary, [], RunMode.MULTIRUN)
            chosen = defaults.overrides.known_choices
        groups = {*GROUPS, *(name for name in loader.list_groups("") if name != "hydra")}
        rewritten = [_rewrite(text, groups, chosen, config_dirs) for text in overrides]
        added = [text[1:].partition("=")[0] for text in rewritten if re.match(r"\+\w", text)]
        _refuse_merging(loader.repository.load_config(primary), added, primary)
        config = loader.load_configuration(primary, rewritten, RunMode.RUN)
    except RecursionError:
        raise RequestError("A config file includes itself through its defaults list.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _refusal(error) from None
    choices = dict(config.hydra.runtime.choices)
    tree = OmegaConf.to_container(config, resolve=False)
    assert isinstance(tree, dict)
    del tree["hydra"]
    for group in sorted(groups - GROUPS.keys()):
        if group in tree:
            raise RequestError(
                f"The {group} config needs `# @package _global_` as its first line, so that its "
                "keys are top-level ones."
            )
    for group in WORKLOADS:
        if isinstance(tree.get(group), dict) and choices.get(group):
            tree[group].setdefault("name", choices[group])
    if choices.get("strategy") in ("ddp_compile", "fsdp_compile"):
        _check_preset(choices["strategy"], tree.get("executor"))
    return tree


def choose(group: str, value: str, config_dirs: Sequence[Path]) -> str:
    """The option of `group` that `value` names, in any letter case."""
    names = options(group, config_dirs)
    value = value.strip().strip("'\"")
    if "," in value:
        raise RequestError(f"{group}={value} names several options. Add -m for a sweep.")
    for suffix in SUFFIXES:
        value = value.removesuffix(suffix)
    matches = [name for name in names if name.lower() == value.lower()]
    if not matches:
        other = f" For any function of torch: +op=torch op.function={value}" * (group == "op")
        raise RequestError(f"Unknown {group} '{value}'. {suggest(value, names)}{other}")
    return value if value in matches else matches[0]


def _rewrite(
    text: str, groups: Container[str], chosen: Container[str], config_dirs: Sequence[Path]
) -> str:
    """The override that Hydra needs, whether or not the user wrote a `+`.

    Values are force-added, so that the typed parser alone decides which keys exist. Left to
    Hydra, a misspelt key would be accepted as soon as it has a `+`.
    """
    if text.startswith("~"):
        return text
    key, value = split(text)
    if key.split(".")[0].split("/")[0] == "hydra":
        raise RequestError(f"{key} {HYDRA_KEYS_UNUSED}")
    if key in groups and key not in GROUPS and value.startswith("["):
        return f"{'' if key in chosen else '+'}{key}={value}"
    if key in groups:
        if "/" not in value:
            value = choose(key, value, config_dirs)
        return f"{'' if key in chosen else '+'}{key}={quoted(value)}"
    return f"++{key}={for_hydra(key, value)}"


def _refuse_merging(loaded: ConfigResult | None, added: Sequence[str], primary: str) -> None:
    """Hydra would merge an option into one that the primary config spells out."""
    tree: Any = OmegaConf.to_container(loaded.config) if loaded else {}
    for group in added:
        node = tree.get(group)
        if group not in GROUPS or not isinstance(node, dict) or GROUPS[group].tag not in node:
            continue
        # What every executor has may carry over.
        shared = settings_of(ExecutorSpec) if group == "executor" else ()
        if node.keys() - {GROUPS[group].tag, *shared}:
            raise RequestError(
                f"{primary} spells out its own {group}, which {group}= cannot replace. "
                f"Change single keys with {group}.KEY=, or leave out --config-name."
            )


def _check_preset(preset: str, executor: Any) -> None:
    name = executor.get("name") if isinstance(executor, dict) else executor
    if name != "compile":
        raise RequestError(
            f"strategy={preset} compiles, which contradicts executor={name}. "
            f"Use strategy={preset.removesuffix('_compile')}."
        )


def _refusal(error: Exception) -> RequestError:
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, RequestError):
        if str(cause) and not isinstance(cause.__cause__, RequestError):
            break
        cause = cause.__cause__
    if isinstance(cause, RequestError):
        return cause
    if isinstance(error, OverrideParseException):
        return unreadable(error.override.removeprefix("++"))
    message = str(cause).split("\nConfig search path")[0].split("\nSearch path")[0]
    if "Ambiguous value" in message or "requires --multirun" in message:
        return several(message.split("'")[1].removeprefix("++"))
    if isinstance(error, MissingConfigException) and error.options:
        missing = Path(error.missing_cfg_file or "").name
        message = f"{message.splitlines()[0]}. {suggest(missing, error.options)}"
    return RequestError(" ".join(message.replace("'++", "'").split()))
