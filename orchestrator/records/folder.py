"""The folder that holds one run. An earlier run is never overwritten."""

import itertools
from datetime import datetime
from pathlib import Path

from ..errors import RequestError
from . import journal

CONFIG = "config.yaml"
PLAN = "plan.json"
LOGS = "logs"


def rank_log(folder: Path, rank: int) -> Path:
    return folder / LOGS / f"rank{rank}.log"


def check_free(out: str | None) -> None:
    """Refuses an `out` that is a file or already holds a run."""
    if out is None:
        return
    folder = Path(out)
    try:
        if folder.exists() and not folder.is_dir():
            raise RequestError(f"out={out} is a file. Name a folder.")
        for name in (journal.FILE_NAME, CONFIG, PLAN, LOGS):
            if (folder / name).exists():
                raise RequestError(
                    f"out={out} already holds {name}, and a run never overwrites another. "
                    "Name a new folder, or remove that one."
                )
    except OSError as error:
        raise RequestError(f"Cannot use out={out}: {error.strerror}.") from None


def claim(out: str | None, config_yaml: str | None) -> Path:
    """Creates the folder of a new run with its config. Of two runs that race, only one gets it."""
    check_free(out)
    try:
        folder = _new_dated_folder() if out is None else Path(out)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            file.write(config_yaml or "# Measured in the calling process, without a config.\n")
        (folder / LOGS).mkdir()
    except OSError as error:
        raise RequestError(
            f"Cannot create {error.filename or out}: {error.strerror}. "
            "Name another folder with out=."
        ) from None
    return folder


def _new_dated_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError("unreachable")
