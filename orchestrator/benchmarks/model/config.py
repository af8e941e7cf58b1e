"""The settings of a model benchmark. settings/training.py has those of the step itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ...executors.base import ExecutorSpec
from ...executors.eager import Eager
from ...graphs.config import GraphConfig
from ...parallel.strategies import Single, StrategySpec
from ...results.metrics import MEMORY, METRICS, TIME
from ...settings.network import Network
from ...settings.training import TrainingConfig
from ...workloads.base import REQUIRED, setting

# A search can also go by the step time and by memory, which each stand for several metrics.
OBJECTIVES = (
    *(name for name, m in METRICS.items() if m.better and m.gate not in (TIME, MEMORY)),
    "step_ms",
    "memory",
)


FINAL_LAUNCHES = 3


@dataclass(frozen=True, kw_only=True)
class Search:
    name: str = setting(REQUIRED, "The search.")
    memory_limit_gib: float | None = setting(
        None, "For a rank. null: a GPU, also the network's; on CPU 40% of the host's.", above=0
    )
    memory: Literal["allocated", "reserved"] = setting(
        "allocated", "The peak on a GPU that the limit is for. On CPU it is resident memory."
    )
    max_batch_size: int | None = setting(
        None, "null: 4096; for search=best 512 on a GPU and 32 on CPU.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class LargestBatch(Search):
    pass


@dataclass(frozen=True, kw_only=True)
class Best(Search):
    objective: str = setting("tokens_per_s", "The metric to optimise.", choices=OBJECTIVES)
    trials: int = setting(30, "The most configurations to run.", minimum=1)
    budget_s: float | None = setting(None, "Start no trial that would end after this.", above=0)
    finalists: int = setting(3, "How many of the best are run again to decide.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(GraphConfig, TrainingConfig):
    strategy: StrategySpec = field(default_factory=lambda: Single(name="single"))
    executor: ExecutorSpec = field(default_factory=lambda: Eager(name="eager"))
    network: Network = field(default_factory=Network)
    train_tokens: float | None = setting(None, "Forecast the days that so many take.", above=0)
    gpu_hour_price: float | None = setting(None, "And their cost, at this price.", above=0)
    search: Search | None = None
