"""Takes hold of an existing run's folder, or of one part of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import RequestError
from ..records import folder, journal
from ..records.locks import locked

# A requeued job can start while its last run is still being killed.
JOB_WAIT_S = 120.0


@dataclass(frozen=True)
class Part:
    """One of the jobs that a run is divided into."""

    number: int = 0
    of: int = 1

    def journal(self, path: Path) -> Path:
        if self.of == 1:
            return path / journal.FILE_NAME
        return path / journal.SHARDS / f"{self.number}.jsonl"

    def logs(self, path: Path) -> Path:
        return path / folder.LOGS / ("" if self.of == 1 else f"job{self.number}")


@contextmanager
def held(path: Path, part: Part, wait_s: float, warn: Callable[[str], None]) -> Iterator[None]:
    """Locks the folder, or one part of it, and makes its journal fit for appending."""
    path, whole = path.absolute(), part.of == 1
    file = part.journal(path)
    with ExitStack() as stack:
        try:
            safe = stack.enter_context(locked(path / folder.LOCK, shared=not whole, wait_s=wait_s))
            if not whole:
                file.parent.mkdir(exist_ok=True)
                stack.enter_context(locked(file.with_name(f".{part.number}.lock"), wait_s=wait_s))
        except BlockingIOError:
            raise RequestError(f"Another run is still working in {path}.") from None
        except OSError as error:
            raise RequestError(f"Cannot write to {path}: {error.strerror}.") from None
        if not safe:
            warn(f"{path} has no file locks, so another run in it would go unnoticed.")
        if whole:
            journal.merge(path)
        else:
            journal.mend(file)
        yield
        # Without locks or without room the shard stays, where `load` and `resume` find it.
        if safe and not whole:
            with suppress(OSError), locked(file.with_name(".merge.lock"), wait_s=JOB_WAIT_S):
                journal.merge(path, [file])
