"""FlagGems' kernels in place of torch's, while a case's steps run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import nearest
from ...plan.execschema import FlagGems
from ...workloads.base import WorkloadError
from ...workloads.ops.packages import load
from .base import Executor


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


def registered(options: FlagGems) -> Executor:
    gems, calls = load("flaggems"), _Calls()
    for name in (*(options.include or ()), *(options.exclude or ())):
        if not callable(getattr(gems, name, None)):
            match = nearest(name, dir(gems))
            hint = f". Did you mean {match}?" if match else ""
            raise WorkloadError(f"FlagGems {gems.__version__} has no function {name}{hint}")

    @contextmanager
    def context() -> Iterator[None]:
        with gems.use_gems(include=options.include, exclude=options.exclude):
            calls.start()
            yield

    def warnings() -> list[str]:
        return [] if calls.names else ["No kernel of FlagGems ran, so these are eager figures."]

    return Executor(
        builds_kernels=True,
        context=context,
        after_first_step=calls.stop,
        stats=lambda: {"operators": sorted(calls.names)},
        warnings=warnings,
    )
