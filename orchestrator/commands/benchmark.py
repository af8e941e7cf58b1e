"""The main command: runs what was asked for and reports it."""

from collections.abc import Sequence
from pathlib import Path

from ..analysis.optable import render_operators
from ..analysis.table import printable, render
from ..execute import dry_run, execute, read_request, torchrun_rank
from ..launch.beacon import Stage
from ..plan.opschema import OpConfig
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
            lines, notes = dry_run(config)
            print(printable(lines))
            for note in notes:
                complain(f"note: {note}")
        return 0

    progress = Progress()
    try:
        if speaks:
            progress.show(Stage.START_UP.label)
        outcome = execute(config, progress.follow, progress.count)
    finally:
        progress.clear()
    if not speaks:
        # torchrun ends every rank as soon as one fails, which would cut off rank 0's report.
        return 0

    records, path = outcome.records, Path(outcome.folder)
    print()
    if isinstance(config, OpConfig):
        print(render_operators(records, config.metrics, outcome.notes))
    else:
        display(render(records[0]))
    print()
    if failed := [r for r in records if r["status"] not in ("ok", "skipped", "incorrect")]:
        rank = failed[0]["failed_rank"]
        log = path / folder.LOGS if rank is None else folder.rank_log(path, rank)
        print(printable(f"Log: {log}"))
    if outcome.write_error:
        complain(f"error: {outcome.write_error} The records follow, so that they are not lost.")
        print(*map(to_json, records[-outcome.unwritten :]), sep="\n")
    else:
        print(printable(f"Results: {path / journal.FILE_NAME}"))
    return int(not outcome.succeeded)
