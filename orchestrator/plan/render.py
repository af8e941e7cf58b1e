"""A config as text."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from ..records.case import Case
from ..records.point import Task
from .collschema import CollectiveConfig
from .groups import RUN_KEYS, groups_of
from .schema import Config, Shared
from .settings import settings_of, show

_ALWAYS_SHOWN = ("device", "world_size", "batch_size", "seq_len", "phase", "steps")
_NEVER_SHOWN = ("name", "env", *RUN_KEYS)


def to_yaml(config: Shared) -> str:
    """YAML that, as a primary config, gives the same case again."""
    tree = to_tree(config) | {"out": None}
    kept = {key: node for key, node in tree.items() if key not in ("launcher", "search")}
    return OmegaConf.to_yaml(OmegaConf.create(kept))


def to_tree(config: Shared) -> dict[str, Any]:
    """What `parse` turns into the same config again."""
    return _escaped(asdict(config))


def without_flags(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("--")]


def with_arguments(arguments: Sequence[str], **values: Any) -> tuple[str, ...]:
    """A command's arguments with some keys set anew. A key that is set to None is left out."""
    kept = (word for word in arguments if word.partition("=")[0] not in values)
    return (*kept, *(f"{key}={show(value)}" for key, value in values.items() if value is not None))


def one_line(config: Config) -> str:
    """The case that `config` asks for. `auto` stays, as only the target machine can settle it."""
    groups = {group: getattr(config, group) for group in groups_of(Config) if group not in RUN_KEYS}
    words = [f"{group}={node.name}" for group, node in groups.items() if group != "network"]
    for prefix, node in (("", config), *((f"{group}.", node) for group, node in groups.items())):
        for name, item in settings_of(type(node)).items():
            value = getattr(node, name)
            if name in _ALWAYS_SHOWN or (value != item.default and name not in _NEVER_SHOWN):
                words.append(f"{prefix}{name}={shlex.quote(show(value))}")
    return " ".join([*words, *_variables(config.env)])


def case_line(case: Case) -> str:
    """One planned case of an operator."""
    fields = {
        "op": case.workload, "shape": case.shape, "dtype": case.dtype,
        "variant": case.variant or "auto", "phase": case.phase, "device": case.device,
        "timer": (case.timer or {})["name"],
    }  # fmt: skip
    words = (f"{key}={show(value)}" for key, value in fields.items())
    return " ".join([*words, *_variables(case.env)])


def collective_line(config: CollectiveConfig, case: Case) -> str:
    """One planned size. A default that depends on the device is shown as on a GPU."""
    fields = {
        "collective": case.workload, "collective.span": config.collective.span,
        "bytes": case.size_bytes, "dtype": case.dtype, "device": config.device,
        "world_size": config.world_size,
    }  # fmt: skip
    return " ".join([*(f"{key}={value}" for key, value in fields.items()), *_variables(case.env)])


def arguments_of(task: Task) -> tuple[str, ...]:
    """Those of a command that runs this task alone, and not the rest of its point."""
    case, arguments = task.case, task.point.arguments
    dtypes = None if case.dtype == "auto" else [case.dtype]
    if case.kind == "operator" and case.shape is not None:
        return with_arguments(arguments, shapes=[case.shape], shapes_file=None, dtypes=dtypes)
    if case.kind == "collective" and case.shape is not None:
        return with_arguments(arguments, sizes=[case.size_bytes], dtypes=dtypes)
    return arguments


def _variables(env: Mapping[str, str] | None) -> list[str]:
    return [f"env.{name}={shlex.quote(value)}" for name, value in (env or {}).items()]


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
