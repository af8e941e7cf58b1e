"""The main command: runs a case and reports it."""

from collections.abc import Sequence
from pathlib import Path

from ..analysis.table import printable, render
from ..execute import execute, read_request, torchrun_rank
from ..launch.beacon import Stage
from ..plan.render import one_line
from ..records import folder, journal
from ..records.files import to_json
from .progress import Progress
from .terminal import complain, display


def run(overrides: Sequence[str], config_dirs: Sequence[Path], config_name: str | None) -> int:
    config = read_request(overrides, config_dirs, config_name)
    speaks = torchrun_rank() in (None, 0)
    if torchrun_rank() is None:
        folder.check_free(config.out)
    if config.dry_run:
        if speaks:
            print(printable(one_line(config)))
        return 0

    progress = Progress()
    try:
        if speaks:
            progress.show(Stage.START_UP.label)
        outcome = execute(config, progress.follow)
    finally:
        progress.clear()
    if not speaks:
        # torchrun ends every rank as soon as one fails, which would cut off rank 0's report.
        return 0

    record, path = outcome.record, Path(outcome.folder)
    print()
    display(render(record))
    print()
    if record["status"] != "ok":
        rank = record["failed_rank"]
        log = path / folder.LOGS if rank is None else folder.rank_log(path, rank)
        print(printable(f"Log: {log}"))
    if outcome.write_error:
        complain(f"error: {outcome.write_error} The record follows, so that it is not lost.")
        print(to_json(record))
        return 1
    print(printable(f"Results: {path / journal.FILE_NAME}"))
    return int(record["status"] != "ok")
