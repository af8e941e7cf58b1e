"""Composes the config that a command line asks for, with Hydra."""

import copy
import functools
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..benchmarks.registry import GROUPS, WORKLOADS
from ..errors import RequestError, SeveralValues, suggest
from ..executors.base import ExecutorSpec
from ..settings.parser import settings_of
from .hydra_keys import with_job_name
from .overrides import for_hydra, quoted, several, split, stored_key, unreadable, value_of
from .sources import (
    HYDRA_KEYS_UNUSED,
    SUFFIXES,
    Dirs,
    config_loader,
    group_names,
    options,
    print_info,
)

# Not called config, which would hide a user's config.yaml and the one that a run saves.
PRIMARY = "orchestrator"
# Hydra's own, which are not ours.
_DEFAULT_FOLDERS = [top + "/${now:%Y-%m-%d}/${now:%H-%M-%S}" for top in ("outputs", "multirun")]


def compose(
    overrides: Sequence[str],
    config_dirs: Dirs = (),
    name: str | None = None,
    multirun: bool = False,
) -> dict[Any, Any]:
    """The composed config as a plain tree, not yet checked and with interpolations unresolved."""
    return compose_with_choices(overrides, config_dirs, name, multirun)[0]


def compose_with_choices(
    overrides: Sequence[str], config_dirs: Dirs, config_name: str | None, multirun: bool
) -> tuple[dict[Any, Any], dict[str, str | None]]:
    """Also the option that each group ended up with."""
    with _loading(overrides, config_dirs, config_name) as (loader, primary, words):
        config = loader.load_configuration(primary, words, RunMode.RUN)
    tree: Any = OmegaConf.to_container(config, resolve=False)
    hydra = tree.pop("hydra")
    choices = {k: v for k, v in hydra["runtime"]["choices"].items() if not k.startswith("hydra/")}
    folders = [hydra[mode]["dir"] for mode in (("sweep", "run") if multirun else ("run", "sweep"))]
    if named := [folder for folder in folders if folder not in _DEFAULT_FOLDERS]:
        tree["out"] = tree.get("out") or with_job_name(str(named[0]))
    if own := sorted(tree.keys() & group_names(config_dirs) - GROUPS.keys() - {"suite"}):
        raise RequestError(
            f"The {own[0]} config needs `# @package _global_` as its first line, so that its keys "
            "are top-level ones."
        )
    for group in WORKLOADS:
        if isinstance(tree.get(group), dict) and choices.get(group):
            tree[group].setdefault("name", choices[group])
    if choices.get("strategy") in ("ddp_compile", "fsdp_compile"):
        _check_preset(choices["strategy"], tree.get("executor"))
    return tree, choices


def show_hydra_info(
    topic: str, overrides: Sequence[str], config_dirs: Dirs, config_name: str | None
) -> None:
    with _loading(overrides, config_dirs, config_name) as (loader, primary, words):
        print_info(loader, topic, primary, words)


@contextmanager
def _loading(
    overrides: Sequence[str], config_dirs: Dirs, config_name: str | None
) -> Iterator[tuple[Any, str, list[str]]]:
    """Hydra's loader, the primary config and the overrides for it. Its errors become ours."""
    loader, primary = config_loader(config_dirs), config_name or PRIMARY
    try:
        loaded = loader.repository.load_config(primary)
        if config_name is None:
            assert loaded is not None and loaded.defaults_list is not None
            chosen: Container[str] = {getattr(item, "group", "") for item in loaded.defaults_list}
        else:
            defaults = loader.compute_defaults_list(primary, [], RunMode.MULTIRUN)
            chosen = defaults.overrides.known_choices
        groups = {*GROUPS, *(name for name in loader.list_groups("") if name != "hydra")}
        words = [_rewrite(text, groups, chosen, config_dirs) for text in overrides]
        added = [text[1:].partition("=")[0] for text in words if re.match(r"\+\w", text)]
        _refuse_merging(loaded, added, primary)
        yield loader, primary, words
    except RecursionError:
        raise RequestError("A config file includes itself through its defaults list.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _refusal(error) from None


def choose(group: str, value: str, config_dirs: Dirs) -> str:
    """The option of `group` that `value` names, in any letter case."""
    names = options(group, config_dirs)
    value = value.strip().strip("'\"")
    if "," in value:
        raise SeveralValues(f"{group}={value} names several options.")
    for suffix in SUFFIXES:
        value = value.removesuffix(suffix)
    matches = [name for name in names if name.lower() == value.lower()]
    if not matches:
        other = f"Add a folder of your own {group} configs with --config-dir."
        if group == "op":
            other = f"For any function of torch: +op=torch op.function={value}"
        raise RequestError(f"Unknown {group} '{value}'. {suggest(value, names)} {other}")
    return value if value in matches else matches[0]


def _rewrite(text: str, groups: Container[str], chosen: Container[str], config_dirs: Dirs) -> str:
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
    return f"++{stored_key(key)}={for_hydra(key, value)}"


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


# `name` and `family` decide what a group is, and numbers index lists.
_PLAIN_KEY = re.compile(r"(?!hydra\b)([A-Za-z_]\w*\.)*(?!(name|family)$)[A-Za-z_]\w*")


class Composer:
    """Hydra composes each choice of groups once. Plain values are then set on a copy."""

    def __init__(self, config_dirs: Dirs, config_name: str | None, multirun: bool = False) -> None:
        self._config_dirs, self._config_name, self._multirun = config_dirs, config_name, multirun
        self._groups = {*GROUPS, *group_names(config_dirs)}
        self._trees: dict[tuple[str, ...], dict[Any, Any]] = {}

    def compose(self, words: Sequence[str]) -> dict[Any, Any]:
        choices, values = [], []
        for word in words:
            key, text = ("", "") if word.startswith("~") else split(word)
            if key in self._groups:
                choices.append(word)
            elif _PLAIN_KEY.fullmatch(key) and not text.startswith("{"):
                values.append((stored_key(key), value_of(key, text)))
            else:
                return self._by_hydra(words)
        tree = self._by_hydra(choices)
        return tree if all(put(tree, *item) for item in values) else self._by_hydra(words)

    def _by_hydra(self, words: Sequence[str]) -> dict[Any, Any]:
        key = tuple(words)
        if not self._config_dirs and self._config_name is None:
            return copy.deepcopy(_from_built_in(key))
        if key not in self._trees:
            self._trees[key] = compose(words, self._config_dirs, self._config_name, self._multirun)
        return copy.deepcopy(self._trees[key])


@functools.lru_cache(maxsize=1024)
def _from_built_in(words: tuple[str, ...]) -> dict[Any, Any]:
    """The package's own files do not change between the runs of a script, as a user's may."""
    return compose(words)


def put(tree: dict[Any, Any], key: str, value: Any) -> bool:
    """Sets a dotted key, unless something other than a mapping is in the way."""
    *parents, last = key.split(".")
    for name in parents:
        if tree.get(name) is None:
            tree[name] = {}
        tree = tree[name]
        if not isinstance(tree, dict):
            return False
    tree[last] = value
    return True
