"""The settings of graphs=true."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from ..errors import Infeasible, RequestError, suggest
from ..executors.base import ExecutorSpec
from ..settings.parser import changed, refuse_empty, settings_of
from ..settings.user_code import check_defined
from ..workloads.base import setting

NAMED_EXECUTORS = ("eager", "compile", "max-autotune", "aot_eager", "thunder", "thunderfx")


@dataclass(frozen=True, kw_only=True)
class GraphConfig:
    graphs: bool = setting(False, "Capture, benchmark and write out each graph of torch.compile.")
    graph_executors: tuple[str, ...] | None = setting(
        None, "Back ends to compare with eager on each graph. null: the executor's own compiler."
    )
    graph_inputs: Literal["random", "saved"] = setting(
        "random", "Scripts draw random inputs in the real range, or load the real tensors."
    )
    graph_format: Literal["script", "pytest"] = setting("script", "How graphs are written.")
    graph_keep: Literal["all", "flagged"] = setting(
        "all", "flagged: only the files of graphs that an executor fails or makes worse."
    )

    def check_graph_options(self, executor: ExecutorSpec) -> None:
        idle = [key for key in changed(self) if key in settings_of(GraphConfig)]
        if idle and not self.graphs:
            raise RequestError(f"{idle[0]} has no effect without graphs=true.")
        refuse_empty(self, "graph_executors")
        for name in self.graph_executors or ():
            check_executor(name)
        if self.graphs and not executor.has_graphs:
            raise Infeasible(
                f"executor={executor.name} makes no torch.compile graphs. Use executor=thunderfx."
            )

    def graph_options(self, executor: ExecutorSpec) -> dict[str, Any] | None:
        if not self.graphs:
            return None
        own = executor.graph_executor
        names = list(dict.fromkeys(["eager", *(self.graph_executors or [own or "compile"])]))
        return {
            "executors": names,
            "inputs": self.graph_inputs,
            "format": self.graph_format,
            "keep": self.graph_keep,
            "as_in_the_step": own if own in names else "eager",
        }


def check_executor(name: str) -> None:
    if ".py" in name:
        check_defined(name)
    elif name not in NAMED_EXECUTORS:
        raise RequestError(
            f"A graph's executor is FILE.py:FUNCTION or a known one, and {name} is neither. "
            + suggest(name, NAMED_EXECUTORS)
        )
