"""Times torch.compile, and notices when it did less than was asked."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import torch_internals
from ..results.warnings import Notice, warning
from .heartbeat import Heartbeat


def cache_label(hits: int, misses: int) -> str | None:
    if not hits:
        return "cold" if misses else None
    return "partial" if misses else "warm"


class CompileWatch:
    """Also tells the supervisor when a compile is under way, so that it is not taken for a hang."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.seconds = 0.0
        self._heartbeat, self._began, self._unseen = heartbeat, 0.0, False
        torch_internals.on_compilation(self._start, self._end)

    def reset(self) -> None:
        torch_internals.reset_compiler()
        torch_internals.on_compilation(self._start, self._end)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around a step in which a compiler works that torch does not tell of."""
        self._unseen = True
        self._heartbeat.set_compiling(True)
        yield
        self._unseen = False
        self._heartbeat.set_compiling(False)

    def metrics(self, asked: bool | None) -> dict[str, Any]:
        """Fields of a RankResult; none if nothing was compiled or asked to be."""
        counts = torch_internals.compiler_counts()
        if not asked and not counts.graphs:
            return {}
        return {
            "compile_s": self.seconds,
            "compile_cache": cache_label(counts.cache_hits, counts.cache_misses),
            "graphs": counts.graphs,
            "graph_breaks": counts.graph_breaks,
            "recompiles": counts.recompiles,
        }

    def warnings(self, asked: bool | None, seconds_before_timing: float) -> Iterator[Notice]:
        """`asked` is None for an executor that may or may not call torch.compile."""
        counts = torch_internals.compiler_counts()
        if asked and not counts.graphs:
            yield warning("no_graph", "torch.compile captured no graph, so the model ran eagerly.")
        if counts.graphs and asked is False:
            text = "The model calls torch.compile itself, so this did not measure eager."
            yield warning("model_compiles", text)
        if counts.recompile_limit_hits:
            yield warning(
                "recompile_limit",
                "torch.compile hit its recompile limit, so part of the model ran eagerly. "
                "TORCH_LOGS=recompiles puts the causes in the log.",
            )
        if counts.cuda_graph_skips:
            text = "Inductor ran part of the model without CUDA graphs. The log says why."
            yield warning("cuda_graphs_skipped", text)
        if (late_s := self.seconds - seconds_before_timing) > 0:
            yield warning(
                "compiled_while_timed",
                f"{late_s:.2g} s of compilation fell into the timed steps. Raise warmup, or find "
                "the recompiles with TORCH_LOGS=recompiles.",
                compile_s=late_s,
            )

    def _start(self) -> None:
        self._heartbeat.set_compiling(True)
        self._began = time.perf_counter()

    def _end(self) -> None:
        self.seconds += time.perf_counter() - self._began
        self._heartbeat.set_compiling(self._unseen)
