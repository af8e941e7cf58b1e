"""Plain PyTorch, which every other executor is checked against."""

from dataclasses import dataclass

from ..results.case import Case
from .base import ExecutorSpec, Hooks


@dataclass(frozen=True, kw_only=True)
class Eager(ExecutorSpec):
    shares_workers = True
    generates = True

    def hooks(self, case: Case) -> Hooks:
        return Hooks()

    def for_graph_capture(self) -> None:
        return None
