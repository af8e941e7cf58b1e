"""FlagGems' kernels in place of torch's, while a case's steps run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import did_you_mean
from ..parallel.strategies import StrategySpec
from ..results.case import Case
from ..results.warnings import warning
from ..settings.parser import refuse_empty
from ..settings.training import TrainingConfig
from ..workloads.base import WorkloadError, setting
from ..workloads.ops.packages import load
from .base import Capturable, Hooks


class _Calls(logging.Handler):
    """Each of FlagGems' operators logs that it runs, which is the only sign of it."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._logger = logging.getLogger("flag_gems")
        self._before = self._logger.level, self._logger.propagate

    def emit(self, record: logging.LogRecord) -> None:
        if "ops" in record.name.split("."):
            self.names.add(record.name.rpartition(".")[2])

    def start(self) -> None:
        self._logger.addHandler(self)
        self._logger.setLevel(logging.DEBUG)
        self._logger.propagate = False

    def stop(self) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._before[0])
        self._logger.propagate = self._before[1]


@dataclass(frozen=True, kw_only=True)
class FlagGems(Capturable):
    include: tuple[str, ...] | None = setting(None, "FlagGems' functions to use. null: all.")
    exclude: tuple[str, ...] | None = setting(None, "FlagGems' functions to leave to torch.")

    requires = ("flaggems",)
    gpu_only = True

    def for_graph_capture(self) -> None:
        return None

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        refuse_empty(self, "include", prefix="executor.")
        if self.include and self.exclude:
            yield "FlagGems would ignore executor.exclude beside executor.include. Set only one."
        if self.tune_matmuls:
            yield "executor.tune_matmuls would take the matmuls away from FlagGems."
        yield from super().conflicts(config, strategy)

    def hooks(self, case: Case) -> Hooks:
        gems, calls = load("flaggems"), _Calls()
        for name in (*(self.include or ()), *(self.exclude or ())):
            if not callable(getattr(gems, name, None)):
                hint = did_you_mean(name, dir(gems))
                raise WorkloadError(f"FlagGems {gems.__version__} has no function {name}.{hint}")

        @contextmanager
        def context() -> Iterator[None]:
            with gems.use_gems(include=self.include, exclude=self.exclude):
                calls.start()
                yield

        idle = warning("executor_idle", "No kernel of FlagGems ran, so this measured eager.")
        return Hooks(
            builds_kernels=True,
            context=context,
            after_first_step=calls.stop,
            stats=lambda: {"operators": sorted(calls.names)},
            warnings=lambda: [] if calls.names else [idle],
        )
