"""`track`: the records of a script benchmark, from inside a job that the user has launched."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from ... import torch_internals
from ...errors import RequestError
from ...launch import environment
from ...launch.protocol import WorkerSpec
from ...launch.supervisor import CaseReport, Task
from ...measure.heartbeat import Heartbeat
from ...measure.machine import probe_machine
from ...results import folder, journal
from ...results.files import locked, save, to_json
from ...results.plan import CaseGroup, Point
from ...results.records import Environment, Result, now
from ...results.warnings import warning
from ...settings import secrets
from ...workloads.userfiles import user_path
from .config import script_case
from .hooks import attached
from .merge import RankLog, merged
from .rank_store import RankStore
from .summary import script_result
from .tracker import Tracker

MARK = "# Tracked inside a job, without a config.\n"
# The record is saved after a tenth of the time so far, within these limits.
SAVE_EVERY_S = (2.0, 300.0)
# How long rank 0 waits for the others' last steps, at the end and after an exception.
LAST_WAIT_S, INTERRUPTED_WAIT_S = 30.0, 2.0
UNFINISHED = warning("unfinished", "The job was interrupted or is still running.")


@contextmanager
def track(
    out: str | os.PathLike[str] | None = None,
    *,
    warmup: int = 10,
    tokens_per_step: int | None = None,
) -> Iterator[None]:
    """Measures the training steps inside the block, and saves their record in the folder `out`.

    Every rank must enter it. The first step and `warmup` more are not timed. `tokens_per_step`, of
    the whole job, replaces the count from the model's inputs. A folder that an earlier job has
    tracked into gets one more replicate. If measuring fails, the job goes on with a warning.
    """
    if type(warmup) is not int or warmup < 0:
        raise RequestError(f"warmup={warmup} is not a whole number from 0.")
    if tokens_per_step is not None and (type(tokens_per_step) is not int or tokens_per_step < 1):
        raise RequestError(f"tokens_per_step={tokens_per_step} is not a whole number from 1.")
    with ExitStack() as stack:
        with _never_fatal():
            path = None if out is None else str(user_path(out).absolute())
            job = TrackedJob(warmup, tokens_per_step, path, stack.enter_context(ExitStack()))
            stack.push(lambda _, error, __: job.finish(_interrupts(error)))
            stack.enter_context(attached(job.tracker))
        yield


def _interrupts(error: BaseException | None) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


@contextmanager
def _never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A job that turns warnings into errors must go on too.
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.warn(f"orchestrator.track: {error}", RuntimeWarning, stacklevel=1)


class TrackedJob:
    """Each rank's thread publishes its log, and rank 0's saves the record of all."""

    # A script may track several blocks.
    _count = 0

    def __init__(
        self, warmup: int, tokens_per_step: int | None, out: str | None, stack: ExitStack
    ) -> None:
        self._out, self._stack = out, stack
        TrackedJob._count += 1
        self.tracker = Tracker(warmup, None, Heartbeat(), self._on_step)
        self._name, self._tokens = f"orchestrator/track {TrackedJob._count}", tokens_per_step
        self._started_at, self._ending = now(), threading.Event()
        self._store: RankStore | None = None
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)
        self._file, self._earlier, self._records = Path(), "", list[Result]()
        self._environment: Environment | None = None
        self._lock: os.stat_result

    def _claim(self) -> None:
        out, stack = self._out, self._stack
        config = Path(out or "", folder.CONFIG)
        if out is not None and config.is_file() and config.read_text() == MARK:
            path = Path(out)
            stack.enter_context(locked(path / folder.LOCK))
        else:
            path = stack.enter_context(folder.claim(out, folder.CONFIG, MARK))
        self._file = path.absolute() / journal.FILE_NAME
        self._lock = (path / folder.LOCK).stat()
        self._records = journal.gather(path)
        self._earlier = self._file.read_text() if self._records else ""

    def finish(self, interrupted: bool) -> None:
        with _never_fatal():
            self._ending.set()
            tracker, store = self.tracker, self._store
            if store is None:
                raise tracker.fault or RuntimeError(
                    f"No step was timed: there were {tracker.taken}."
                )
            self._saver.join(LAST_WAIT_S)
            if interrupted:
                # The device may hang, or be what failed.
                with suppress(RuntimeError):
                    tracker.read()
            else:
                tracker.settle()
            store.put("log", tracker.log())
            store.put("ended", None)
            deadline = time.monotonic() + (INTERRUPTED_WAIT_S if interrupted else LAST_WAIT_S)
            while tracker.rank == 0 and not store.all_have("ended") and time.monotonic() < deadline:
                time.sleep(0.05)
            whole = not interrupted and tracker.fault is None
            if tracker.rank == 0 and not self._save(whole and store.all_have("ended")):
                raise RuntimeError("No record was saved, as some rank timed no step.")
            if tracker.fault is not None:
                raise tracker.fault

    def _on_step(self) -> None:
        """The script may make its process group inside the block, and without torchrun."""
        tracker = self.tracker
        if tracker.taken == 1 and tracker.fault is None:
            if dist.is_initialized():
                tracker.place(dist.get_rank(), dist.get_world_size())
            if tracker.rank == 0:
                self._claim()
        if tracker.timed == 1 and tracker.fault is None:
            if tracker.size > 1 and not dist.is_initialized():
                raise RuntimeError("The ranks have no process group through which to report.")
            # A connection of its own, as the script's may be blocked in a wait.
            store = (
                torch_internals.default_store().clone() if tracker.size > 1 else dist.HashStore()
            )
            self._store = RankStore(dist.PrefixStore(self._name, store), tracker.rank, tracker.size)
            self._saver.start()

    def _keep_saving(self) -> None:
        assert self._store is not None
        began, (shortest, longest) = time.monotonic(), SAVE_EVERY_S
        while not self._ending.wait(min(longest, max(shortest, (time.monotonic() - began) / 10))):
            with _never_fatal():
                self._store.put("log", self.tracker.log())
                if self.tracker.rank == 0:
                    self._save(finished=False)

    def _save(self, finished: bool) -> bool:
        assert self._store is not None
        there = self._store.all_have("log")
        if not (ranks := merged(self._store.get_all("log", RankLog)) if there else []):
            return False
        case = script_case(
            None,
            sys.argv[0] or "python",
            _without_secrets(sys.argv[1:]),
            self._tokens,
            device=self.tracker.device.type,
            world_size=len(ranks),
            warmup=self.tracker.warmup,
        )
        group, replicate = CaseGroup(case), sum(record.id == case.id for record in self._records)
        spec = WorkerSpec(module=__name__, device=case.device, world_size=len(ranks))
        if self._environment is None:
            code = environment.describe_code(case)
            self._environment = environment.describe(case, probe_machine(), ranks, code, None)
            self._environment["topology"]["nodes"] = len({rank.host for rank in ranks})
        report = CaseReport(
            task=Task(Point(groups=(group,)), group, spec),
            started_at=self._started_at,
            environment=self._environment,
            ranks=ranks,
        )
        result = script_result(report).replace(replicate=replicate)
        line = to_json(result if finished else result.warned(UNFINISHED))
        try:
            self._restore()
            save(self._file, f"{self._earlier}{line}\n")
        except OSError as error:
            if self._ending.is_set():
                print(line, flush=True)
                raise OSError(f"{error}. The record has been printed instead.") from None
            raise
        return True

    def _restore(self) -> None:
        """Claims the folder again if it was removed, unless another run has taken it."""
        lock = self._file.with_name(folder.LOCK)
        if not lock.exists() or not os.path.samestat(lock.stat(), self._lock):
            try:
                self._stack.enter_context(folder.claim(str(lock.parent), folder.CONFIG, MARK))
            except RequestError:
                raise OSError(f"{lock.parent} was removed, and cannot be claimed again") from None
            self._lock = lock.stat()


def _without_secrets(arguments: Sequence[str]) -> list[str]:
    """The job's command line is saved with the record."""
    known = secrets.shell_secrets(os.environ)
    words = [secrets.with_references(word, known) for word in arguments]
    return secrets.without_secret_arguments(words, lambda *_: secrets.HIDDEN)
