"""`--help` and `--cfg job`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ..analysis.table import labelled
from ..errors import RequestError, suggest
from ..plan.compose import compose
from ..plan.groups import GROUPS, WORKLOADS
from ..plan.parse import NOUNS, ROOTS, complete, parse, root_schema
from ..plan.settings import settings_of
from ..plan.sources import options
from .catalogue import show_settings
from .terminal import display

USAGE = """\
Benchmarks a PyTorch model under a parallel strategy, the variants of an
operator against each other, or a collective.

Usage:
  python -m orchestrator +model=gpt2 +strategy=fsdp [key=value ...]
  python -m orchestrator +model=file model.path=mine.py:make [key=value ...]
  python -m orchestrator +op=rms_norm 'shapes=[[4096,4096]]' [key=value ...]
  python -m orchestrator +op=file op.path=mine.py:make [key=value ...]
  python -m orchestrator +collective=all_reduce  or +suite=preflight
  python -m orchestrator +model=gpt2 +strategy=fsdp emulate=true world_size=64
  python -m orchestrator -m +model=gpt2 strategy=ddp,fsdp batch_size=8,16
  python -m orchestrator +suite=smoke            or +suite=FILE.yaml
  python -m orchestrator +model=gpt2 search=best
  python -m orchestrator resume DIR [--retry]    run what is missing
  python -m orchestrator compare BASE NEW [policy=FILE] [format=markdown|json]
  python -m orchestrator compare DIR along=executor [baseline=eager]
  python -m orchestrator paired +model=gpt2 new.KEY=VALUE [budget_s=600]
                                 also base.KEY, new.python=ENV and new.dir=DIR
  python -m orchestrator report DIR... [out=FILE.html]
  python -m orchestrator export DIR FILE [table=cases|ranks|samples]
                                 [format=csv|parquet|json|markdown|github]
  python -m orchestrator list [--json]           everything that can be chosen
  python -m orchestrator describe NAME [--json]  its arguments
  python -m orchestrator doctor                  what this machine can run

Flags:
  --multirun, -m      run every combination of the values between commas
  --retry[=STATUSES]  with resume, also run failed cases again
  --cfg job           print the composed config, resolved, and run nothing
  --package, -p KEY   with --cfg job, print only that part
  --config-dir DIR    also look for configs in DIR
  --config-name NAME  start from NAME.yaml in such a folder
  --version, --help

Exit status: 0 if something ran and nothing failed, 2 for a bad request, else 1.
compare and paired give 1 for a regression.
"""


def show_help(overrides: Sequence[str], config_dirs: Sequence[Path], name: str | None) -> None:
    overrides = [word for word in overrides if not word.lstrip("+").startswith("suite=")]
    composed = compose(overrides, config_dirs, name)
    values = complete(composed)
    print(USAGE)
    print("Config groups (group=option, with or without a leading +):")
    display(
        labelled(
            [(f"  {group}", ", ".join(options(group, config_dirs))) for group in (*GROUPS, "suite")]
        )
    )
    root = root_schema(composed)
    other = "+op=mm" if root is ROOTS["model"] else "+model=gpt2"
    print(f"\nSettings of {NOUNS[root]} (see also `{other} --help`):")
    show_settings(settings_of(root).values(), values)


def show_config(
    overrides: Sequence[str], config_dirs: Sequence[Path], name: str | None, package: str | None
) -> None:
    if any(word.lstrip("+").startswith("suite=") for word in overrides):
        raise RequestError("A suite has many configs. dry_run=true lists its cases.")
    composed = compose(overrides, config_dirs, name)
    tree: Any = complete(composed)
    # As in Hydra, a config can be looked at before it is complete.
    if any(group in tree and "???" not in tree[group].values() for group in WORKLOADS):
        tree = asdict(parse(composed))
    if package not in (None, "_global_"):
        for key in str(package).split("."):
            if not isinstance(tree, dict) or key not in tree:
                hint = suggest(key, tree) if isinstance(tree, dict) else ""
                raise RequestError(f"--package {package} is not in the config. {hint}")
            tree = tree[key]
        print(f"# @package {package}")
    print(OmegaConf.to_yaml(tree).rstrip() if isinstance(tree, dict) else tree)
