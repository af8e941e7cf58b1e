"""The settings of a script benchmark, and its case."""

import shlex
from dataclasses import dataclass
from typing import Any, Literal

from ...errors import RequestError
from ...results.case import Case
from ...settings.common import PROFILE, Auto, CommonConfig
from ...settings.parser import show
from ...workloads.base import REQUIRED, setting
from ..base import plain_case


def _as_arguments(value: Any, key: str) -> tuple[str, ...]:
    try:
        items = value if isinstance(value, list | tuple) else shlex.split(show(value))
    except ValueError as error:
        raise RequestError(f"{key} is not a command line: {error}.") from None
    if any(isinstance(item, dict | list) or "\0" in show(item) for item in items):
        raise RequestError(f"{key} takes a flat list of text. Put such an argument in quotes.")
    return tuple(map(show, items))


def _as_values(node: Any, key: str) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise RequestError(f"{key} takes values one by one, for example vars.batch=8.")
    return node


@dataclass(frozen=True, kw_only=True)
class ScriptConfig(CommonConfig):
    script: str = setting(REQUIRED, "Your training script: a Python file, or a module's name.")
    script_args: tuple[str, ...] = setting(
        (), "Its arguments.", parse=_as_arguments, takes="a list, or a command line"
    )
    vars: dict[str, Any] | None = setting(
        None,
        "Values to sweep, which script_args names as ${vars.NAME}.",
        parse=_as_values,
        takes="a value for each name",
    )
    world_size: int | Auto = setting(
        "auto", "Ranks. auto: 1, or all of a job on several nodes.", minimum=1, maximum=2**20
    )
    oversubscribe: bool = setting(True, "Allow more ranks than there are GPUs or cores.")
    warmup: int | Auto = setting("auto", "Steps after the first. auto: 10, on CPU 2.", minimum=0)
    steps: int | Literal["auto", "all"] = setting(
        "auto", "Timed steps. auto: 50, on CPU 10. all: until the script ends.", minimum=1
    )
    tokens_per_step: int | None = setting(
        None, "Of the whole job. null: counted from the model's inputs.", minimum=1
    )
    profile: bool = setting(False, PROFILE)

    def __post_init__(self) -> None:
        if self.profile and self.steps == "all":
            raise RequestError("profile=true needs steps after the timed ones. Give steps=N.")


def is_file(script: str) -> bool:
    return script.endswith(".py") or not all(map(str.isidentifier, script.split(".")))


def script_case(
    config: CommonConfig | None, script: str, arguments: list[str], tokens: int | None, **more: Any
) -> Case:
    own = {"family": "script", "args": arguments, "tokens_per_step": tokens}
    settings = {"workload": script, "workload_args": own, "phase": "train", "precision": "auto"}
    return plain_case("script", config, **settings | more)
