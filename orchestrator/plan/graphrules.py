"""The settings of graphs=true, and what that and profile=true do not go with."""

from collections.abc import Iterator
from typing import Any

from ..errors import RequestError, suggest
from .schema import Config
from .settings import settings_of
from .userfile import check_defined

NAMED_EXECUTORS = ("eager", "compile", "max-autotune", "aot_eager", "thunder", "thunderfx")
_KEYS = ("executors", "inputs", "format", "keep")


def check_executor(name: str) -> None:
    if name in NAMED_EXECUTORS:
        return
    if ".py" not in name:
        raise RequestError(
            f"A graph's executor is FILE.py:FUNCTION or a known one, and {name} is neither. "
            + suggest(name, NAMED_EXECUTORS)
        )
    check_defined(name)


def faults(config: Config) -> Iterator[str]:
    for key in (f"graph_{key}" for key in _KEYS):
        if not config.graphs and getattr(config, key) != settings_of(Config)[key].default:
            raise RequestError(f"{key} has no effect without graphs=true.")
    if config.graph_executors == ():
        raise RequestError("graph_executors is an empty list.")
    for name in config.graph_executors or ():
        check_executor(name)
    if config.emulate and (config.profile or config.graphs):
        yield "profile=true and graphs=true look into real ranks. Leave out emulate=true."
    if config.graphs and config.executor.name == "thunder":
        yield "executor=thunder makes no graphs of torch.compile. Use executor=thunderfx."


def options_of(config: Config) -> dict[str, Any] | None:
    if not config.graphs:
        return None
    options = {key: getattr(config, f"graph_{key}") for key in _KEYS}
    own = _own_executor(config)
    names = list(dict.fromkeys(["eager", *(config.graph_executors or [own or "compile"])]))
    return options | {"executors": names, "as_in_the_step": own if own in names else "eager"}


def _own_executor(config: Config) -> str | None:
    """The one that does to a graph what the case's executor does, if any."""
    executor = config.executor
    if executor.name == "thunderfx":
        return "thunderfx"
    if getattr(executor, "backend", None) == "aot_eager":
        return "aot_eager"
    if getattr(executor, "mode", "").startswith("max-autotune"):
        return "max-autotune"
    compiles = getattr(executor, "backend", None) == "inductor" or getattr(executor, "compile", 0)
    return "compile" if compiles else None
