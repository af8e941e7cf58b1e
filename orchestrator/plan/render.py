"""A config as text."""

import shlex
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from ..records.case import Case
from .groups import groups_of
from .schema import Config, Shared
from .settings import settings_of, show

_ALWAYS_SHOWN = ("device", "world_size", "batch_size", "seq_len", "phase", "steps")
_NEVER_SHOWN = ("name", "dry_run", "out")


def to_yaml(config: Shared) -> str:
    """YAML that, as a primary config, gives the same case again."""
    return OmegaConf.to_yaml(OmegaConf.create(_escaped(asdict(config) | {"out": None})))


def one_line(config: Config) -> str:
    """The case that `config` asks for. `auto` stays, as only the target machine can settle it."""
    words = [f"{group}={getattr(config, group).name}" for group in groups_of(Config)]
    for prefix, node in (
        ("", config),
        *((f"{group}.", getattr(config, group)) for group in groups_of(Config)),
    ):
        for name, item in settings_of(type(node)).items():
            value = getattr(node, name)
            if name in _ALWAYS_SHOWN or (value != item.default and name not in _NEVER_SHOWN):
                words.append(f"{prefix}{name}={shlex.quote(show(value))}")
    return " ".join(words)


def case_line(case: Case) -> str:
    """One planned case of an operator."""
    fields = {
        "op": case.workload, "shape": case.shape, "dtype": case.dtype,
        "variant": case.variant or "auto", "phase": case.phase, "device": case.device,
        "timer": (case.timer or {})["name"],
    }  # fmt: skip
    return " ".join(f"{key}={show(value)}" for key, value in fields.items())


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value
