"""A config as text."""

from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from .schema import GROUPS, Config
from .settings import show


def to_yaml(config: Config) -> str:
    """YAML that, as a primary config, gives the same case again."""
    return OmegaConf.to_yaml(OmegaConf.create(_escaped(asdict(config) | {"out": None})))


def one_line(config: Config) -> str:
    """The case that `config` asks for. `auto` stays, as only the target machine can settle it."""
    names = [f"{group}={getattr(config, group).name}" for group in GROUPS]
    keys = (
        "phase", "device", "world_size", "batch_size", "seq_len", "grad_accum",
        "global_batch_size", "checkpointing", "optimizer", "warmup", "steps",
    )  # fmt: skip
    values = {key: getattr(config, key) for key in keys}
    return " ".join([*names, *(f"{k}={show(v)}" for k, v in values.items() if v is not None)])


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value
