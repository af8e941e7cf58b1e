"""Hydra's --cfg, --info and --hydra-help."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from ..benchmarks.registry import WORKLOADS
from ..config.compose import compose_with_choices, show_hydra_info
from ..config.hydra_keys import without_hydra_keys
from ..config.parse import complete, parse
from ..errors import RequestError, suggest

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
HYDRA_HELP = """\
Hydra composes the config. Config groups, overrides, interpolation, --config-dir,
--config-name, --multirun, --cfg, --info and --shell-completion work as usual.

What differs from an application with @hydra.main:
  - The leading + of an override is optional, and an unknown key is refused.
  - All cases of a sweep go into one folder: out=, hydra.run.dir or
    hydra.sweep.dir. The working directory never changes.
  - Sweeps run on orchestrator's own scheduler, which reuses workers and can
    resume. hydra/launcher=submitit_slurm and its common keys are translated to
    launcher=slurm. Other hydra.* keys and plugins are refused."""


def print_config_or_info(flags: argparse.Namespace) -> None:
    words = without_hydra_keys(flags.words, flags.multirun)
    if any(word.lstrip("+").startswith("suite=") for word in words):
        raise RequestError("A suite has many configs. dry_run=true lists its cases.")
    for topic in INFO_TOPICS[2:]:
        if flags.info in (topic, "all"):
            show_hydra_info(topic, words, flags.config_dir, flags.config_name)
    if flags.cfg or flags.info in ("config", "all"):
        _print_config(words, flags)


def _print_config(words: Sequence[str], flags: argparse.Namespace) -> None:
    sources = flags.config_dir, flags.config_name
    composed, choices = compose_with_choices(words, *sources, flags.multirun)
    tree: Any = complete(composed)
    # As in Hydra, a config can be looked at before it is complete.
    chosen = (tree[group] for group in WORKLOADS if group in tree)
    if any(not isinstance(own, dict) or "???" not in own.values() for own in chosen):
        tree = asdict(parse(composed))
    # Only the keys of Hydra's that have an effect here.
    hydra = {mode: {"dir": tree["out"]} for mode in ("run", "sweep")}
    hydra |= {"overrides": {"task": flags.words}, "runtime": {"choices": choices}}
    tree = {"hydra": {"hydra": hydra}, "all": {"hydra": hydra} | tree}.get(flags.cfg, tree)
    if flags.package not in (None, "_global_"):
        for key in flags.package.split("."):
            if not isinstance(tree, dict) or key not in tree:
                hint = suggest(key, tree) if isinstance(tree, dict) else ""
                raise RequestError(f"--package {flags.package} is not in the config. {hint}")
            tree = tree[key]
        print(f"# @package {flags.package}")
    print(OmegaConf.to_yaml(tree).rstrip() if isinstance(tree, dict) else tree)
