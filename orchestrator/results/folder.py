"""The folder that holds one run. An earlier run is never overwritten."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ..errors import RequestError
from . import journal
from .case import Case, digest
from .files import locked, save

REQUEST = "request.json"
CONFIG = "config.yaml"
PLAN = "plan.json"
SEARCH = "search.json"
PAIRED = "paired.json"
PAIRED_POLICY = "paired-policy.yaml"
# The folders of a paired run.
SIDES = ("base", "new")
LOGS = "logs"
GRAPHS = "graphs"
BURN_IN = "burn_in"
OWN_JOB = ".job.json"
LOCK = ".lock"
DEFAULT_PARENT = Path("runs")


SUBMITTED = "slurm.json"
OUT_OF_MEMORY = "rank{}.out_of_memory.pickle"
OWN_FILES = (REQUEST, PLAN, CONFIG, SEARCH, PAIRED, SUBMITTED)


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def file_stem(name: str) -> str:
    """Any name as part of a file's. Two names never give the same."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:40]
    return plain if plain == name else f"{plain}_{digest(name)[:4]}"


def stem_of(case: Case) -> str:
    return f"{file_stem(case.workload)}_{case.id[:8]}"


def profile_of(case: Case) -> Path:
    """Inside the run's folder."""
    return Path("profile", stem_of(case))


def check_free(out: str | None) -> None:
    """Refuses an `out` that is a file or already holds a run."""
    if out is None:
        return
    folder = Path(out)
    try:
        if folder.exists() and not folder.is_dir():
            raise RequestError(f"out={out} is a file. Name a folder.")
        for name in (journal.FILE_NAME, REQUEST, CONFIG, PLAN, LOGS, PAIRED):
            if (folder / name).exists():
                resumable = (folder / REQUEST).exists()
                raise RequestError(
                    f"out={out} already holds {name}, and a run never overwrites another. Name a "
                    f"new folder, or {f'go on with `resume {out}`' if resumable else 'remove it'}."
                )
    except OSError as error:
        raise RequestError(f"Cannot use out={out}: {error.strerror}.") from None


@contextmanager
def claim(out: str | None, name: str, text: str) -> Iterator[Path]:
    """Creates and locks the folder of a new run, with its first file. One of two racers gets it."""
    check_free(out)
    with ExitStack() as stack:
        try:
            folder = _new_dated_folder() if out is None else Path(out)
            ours = out is None or not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / LOCK))
            check_free(out)
            save(folder / name, text, exclusive=True)
        except (BlockingIOError, FileExistsError):
            raise RequestError(f"out={out} is in use by another run. Name a new folder.") from None
        except OSError as error:
            cause = f"Cannot create {error.filename or out}: {error.strerror}."
            raise RequestError(f"{cause} Name another folder with out=.") from None
        try:
            yield folder
        except RequestError:
            _abandon(folder, name, ours)
            raise


def claim_for_callables(out: str) -> Path:
    with claim(out, CONFIG, "# Measured in the calling process, without a config.\n") as folder:
        return folder


def _abandon(folder: Path, first_file: str, remove: bool) -> None:
    """Takes back the claim of a request that was refused before anything ran."""
    with suppress(OSError):
        if not any((folder / name).exists() for name in (journal.FILE_NAME, PLAN, LOGS, *SIDES)):
            for name in (first_file, OWN_JOB, LOCK):
                (folder / name).unlink(missing_ok=True)
            if remove:
                folder.rmdir()


def _new_dated_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    folder = first = DEFAULT_PARENT / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(2):
        with suppress(FileExistsError):
            folder.mkdir()
            break
        folder = first.with_name(f"{first.name}_{attempt}")
    return folder
