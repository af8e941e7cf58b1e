"""The path that the command line and the Python interface share."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .errors import RequestError
from .launch.run import Outcome
from .launch.supervisor import Observer, supervise
from .plan import rules
from .plan.compose import compose
from .plan.parse import parse
from .plan.schema import Config
from .workloads.userfiles import user_path


def read_request(
    overrides: Sequence[str], config_dirs: Sequence[Path], config_name: str | None = None
) -> Config:
    """The checked config, with `auto` still in it."""
    config = parse(compose(overrides, config_dirs, config_name))
    rules.check(config)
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


def execute(config: Config, observer: Observer) -> Outcome:
    if torchrun_rank() is None:
        return supervise(config, observer)
    from .guest import take_part

    return take_part(config, observer)
