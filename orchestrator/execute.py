"""The path that the command line and the Python interface share."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .errors import RequestError
from .launch.queue import OnGroups, supervise_operator
from .launch.run import Outcome
from .launch.supervisor import Observer, supervise
from .plan import rules
from .plan.compose import compose
from .plan.opplan import plan_operator
from .plan.opschema import OpConfig
from .plan.parse import parse
from .plan.render import case_line, one_line
from .plan.schema import Config
from .workloads.userfiles import user_path


def read_request(
    overrides: Sequence[str], config_dirs: Sequence[Path], config_name: str | None = None
) -> Config | OpConfig:
    """The checked config, with `auto` still in it."""
    config = parse(compose(overrides, config_dirs, config_name))
    if isinstance(config, Config):
        rules.check(config)
    else:
        plan_operator(config)
    if config.out is None:
        return config
    out = str(user_path(config.out)) if config.out.startswith("~") else config.out
    if out.startswith("~"):
        raise RequestError(f"out={out} starts with the home of an unknown user. Did you mean ~/?")
    return replace(config, out=out)


def torchrun_rank() -> int | None:
    """This process's rank, if the user's own torchrun started it."""
    names = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_WORLD_SIZE")
    return int(os.environ["RANK"]) if all(name in os.environ for name in names) else None


def dry_run(config: Config | OpConfig) -> tuple[str, Sequence[str]]:
    """A line for each planned case, and the planner's notes."""
    if isinstance(config, Config):
        return one_line(config), ()
    plan = plan_operator(config)
    return "\n".join(map(case_line, plan.cases())), plan.notes


def execute(
    config: Config | OpConfig,
    observer: Observer = lambda case: lambda states: None,
    on_groups: OnGroups = lambda done, total, compiling: None,
) -> Outcome:
    if isinstance(config, OpConfig):
        if torchrun_rank() is not None:
            raise RequestError("An operator runs on one device. Start it without torchrun.")
        return supervise_operator(config, on_groups)
    if torchrun_rank() is None:
        return supervise(config, observer)
    from .guest import take_part

    return take_part(config, observer)
