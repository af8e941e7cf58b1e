"""What a worker does between a script's steps: it reports, counts FLOPs, profiles, and stops it."""

import gzip
import socket
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.distributed.algorithms.join import Join
from torch.profiler import record_function

from ...launch.protocol import Channel, RanksMeasured
from ...measure import traces
from ...measure.heartbeat import Stage
from ...measure.profiler import STEPS, Profiler, tracing, unwritten
from ...results.case import Case
from ...results.warnings import warning
from ...workloads.base import WorkloadError
from .hooks import attached
from .merge import RankLog, merged
from .rank_store import RankStore
from .tracker import Tracker

NO_STEP = (
    "ended without a training step. A step is found by a torch.optim.Optimizer's step(), "
    "called outside a captured CUDA graph."
)

UNEVEN = "Under Join, ranks take different numbers of steps. Measure the script with steps=all."


class ScriptSession:
    def __init__(self, channel: Channel, case: Case, stop: type[BaseException]) -> None:
        self._channel, self._case, self._stop = channel, case, stop
        self.tracker = Tracker(case.warmup or 0, case.steps, channel.heartbeat, self._on_step)
        self._store = RankStore(channel.open_store(), channel.rank, case.world_size)
        self._log: RankLog | None = None
        self._later = self._after_timing()

    @contextmanager
    def attached(self) -> Iterator[None]:
        def refuse(_: Join) -> None:
            raise WorkloadError(UNEVEN)

        # A rank that has its steps waits for the others, which would wait for it in a collective.
        uneven = mock.patch.object(Join, "__enter__", refuse) if self._case.steps else nullcontext()
        with attached(self.tracker), uneven:
            yield

    def finish(self) -> None:
        """When the script has ended or has been stopped."""
        tracker, script = self.tracker, self._case.workload
        self._later.close()
        if tracker.fault is not None:
            raise tracker.fault
        if tracker.taken == 0:
            raise WorkloadError(f"{script} {NO_STEP}")
        if tracker.timed < 1:
            raise WorkloadError(
                f"{script} ended after {tracker.taken} steps, and the first one and "
                f"warmup={tracker.warmup} are not timed. Lower warmup, or let it train longer."
            )
        if self._log is None:
            tracker.settle()
            self._log = tracker.log()
            if self._case.steps:
                text = f"The script ended after {tracker.timed} of steps={self._case.steps}."
                self._log.result = self._log.result.warned(warning("ended_early", text))
            self._report("timed")

    def _on_step(self) -> None:
        steps = self._case.steps
        if self.tracker.fault is not None:
            raise self._stop
        # It raises at each later step too, for a script that catches every exception.
        if steps and self.tracker.timed >= steps and next(self._later, "done") == "done":
            raise self._stop

    def _after_timing(self) -> Generator[None, None, None]:
        """Each `yield` lets the script take one more step."""
        tracker, store, heartbeat = self.tracker, self._store, self._channel.heartbeat
        self._log = log = tracker.log()
        uncounted = self._report("timed")
        if uncounted:
            heartbeat.enter(Stage.BREAKDOWN)
            tracker.count_next_step()
            with torch.compiler.set_stance("force_eager"):
                yield
            log.counted = tracker.counted
            self._report("counted")
        profiler = Profiler(self._case, self._channel.job.files, store.rank, tracker.device)
        if profiler.active:
            heartbeat.enter(Stage.PROFILE)
            profiler.record_memory(True)
            yield
            memory = profiler.take_memory()
            with tracing(tracker.device) as data:
                tracker.settle()
                store.barrier("tracing")
                with record_function(traces.BARRIER):
                    pass
                for _ in range(STEPS):
                    yield
                tracker.settle()
            store.put("trace", (socket.gethostname(), gzip.compress(data[0], 3), memory))
            shape = tuple[str, bytes, bytes | None]
            try:
                ranks = store.get_all("trace", shape) if store.rank == 0 else None
                profile = profiler.of_ranks(data[0], memory, ranks, heartbeat)
                log.result = log.result.replace(profile=profile)
            except OSError as error:
                log.result = log.result.warned(unwritten(error))
            self._report("profiled")

    def _report(self, name: str) -> bool:
        """Returns once rank 0 has reported all ranks, and says whether any lacks its FLOPs."""
        store = self._store
        self._channel.heartbeat.enter(Stage.GATHERING)
        store.put(name, self._log)
        if store.rank == 0:
            logs = store.get_all(name, RankLog)
            self._channel.send(RanksMeasured(merged(logs)))
            store.put(f"{name}, reported", not all(log.counted for log in logs))
        return store.get(f"{name}, reported", 0, bool)
