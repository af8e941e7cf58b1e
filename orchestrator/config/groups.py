"""The Hydra config groups, as the kinds of benchmark bring them."""

from collections.abc import Mapping

from ..benchmarks.base import ConfigGroup
from ..benchmarks.registry import KINDS
from ..settings.common import Local, Nodes, Slurm

GROUPS: Mapping[str, ConfigGroup] = {
    **{kind.group: kind.groups[kind.group] for kind in KINDS.values()},
    **{name: group for kind in KINDS.values() for name, group in kind.groups.items()},
    "launcher": ConfigGroup("name", {"local": Local, "nodes": Nodes, "slurm": Slurm}),
}
# What a run has one of, however many cases it has.
RUN_KEYS = ("launcher", "search", "replicates", "dry_run", "out")
