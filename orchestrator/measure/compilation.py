"""Times torch.compile, and notices when it did less than was asked."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..launch.beacon import Beacon
from ..runtime import internals


def cache_label(hits: int, misses: int) -> str | None:
    if not hits:
        return "cold" if misses else None
    return "partial" if misses else "warm"


class CompileWatch:
    """Also tells the supervisor when a compile is under way, so that it is not taken for a hang."""

    def __init__(self, beacon: Beacon) -> None:
        self.seconds = 0.0
        self._beacon, self._began, self._unseen = beacon, 0.0, False
        internals.on_compilation(self._start, self._end)

    def reset(self) -> None:
        internals.reset_compiler()
        internals.on_compilation(self._start, self._end)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around a step in which a compiler works that torch does not tell of."""
        self._unseen = True
        self._beacon.set_compiling(True)
        yield
        self._unseen = False
        self._beacon.set_compiling(False)

    def figures(self, asked: bool) -> dict[str, Any]:
        """Fields of a RankResult; none if nothing was compiled or asked to be."""
        counts = internals.compiler_counts()
        if not asked and not counts.graphs:
            return {}
        return {
            "compile_s": self.seconds,
            "compile_cache": cache_label(counts.cache_hits, counts.cache_misses),
            "graphs": counts.graphs,
            "graph_breaks": counts.graph_breaks,
            "recompiles": counts.recompiles,
        }

    def warnings(
        self, asked: bool, seconds_before_timing: float, executor: str = ""
    ) -> Iterator[str]:
        counts = internals.compiler_counts()
        if asked and not counts.graphs:
            yield "torch.compile captured no graph, so the model ran eagerly."
        if counts.graphs and not asked and executor not in ("thunder", "file"):
            yield "The model calls torch.compile itself, so these are not eager figures."
        if counts.recompile_limit_hits:
            yield (
                "torch.compile hit its recompile limit, so part of the model ran eagerly. "
                "TORCH_LOGS=recompiles puts the causes in the log."
            )
        if counts.cuda_graph_skips:
            yield "Inductor ran part of the model without CUDA graphs. The log says why."
        if self.seconds > seconds_before_timing:
            yield (
                f"{self.seconds - seconds_before_timing:.2g} s of compilation fell into the timed "
                "steps. Raise warmup, or find the recompiles with TORCH_LOGS=recompiles."
            )

    def _start(self) -> None:
        self._beacon.set_compiling(True)
        self._began = time.perf_counter()

    def _end(self) -> None:
        self.seconds += time.perf_counter() - self._began
        self._beacon.set_compiling(self._unseen)
