"""One launch of one script on the terminal."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean

from ...display.tables import Row, labelled, table
from ...display.text import MISSING, count, joined, number, plural, size
from ...launch.blame import stack_rows
from ...results.records import RankResult, Result
from ..columns import MAX_RANK_ROWS, ranks_on_device
from ..model.table import Rows, compile_rows, energy_rows, rate_rows
from .verdict import verdict

# Each part's field in the summary, and its samples in a rank.
PARTS = {
    "input": "data_wait_ms", "forward": "forward_ms", "backward": "backward_ms",
    "optimizer": "optimizer_ms", "comm. wait": "communication_ms", "other": "other_ms",
}  # fmt: skip
_SERIES = (
    "step_ms", "data_wait_ms", "step_forward_ms", "step_backward_ms", "step_optimizer_ms",
    "wait_ms", "step_other_ms",
)  # fmt: skip


def script_table(record: Result) -> list[str]:
    case, s = record.case, record.summary
    command = shlex.join([case.workload, *case.workload_args["args"]])
    about = joined(command, s.parameters and f"{count(s.parameters)} parameters", by=", ")
    rows = [("script", about), ("ranks", ranks_on_device(record)), ("", "")]
    if record.status != "ok":
        return labelled([*rows, (record.status, record.reason or ""), *stack_rows(record)])
    rows += [("verdict", "\n".join(verdict(record))), ("", ""), *rate_rows(record), *_rows(record)]
    lines = [*labelled(rows), "", *_rank_table(record)]
    if record.warnings:
        lines += ["", *labelled(("warning", text) for text in record.warnings)]
    return lines


def _rows(record: Result) -> Rows:
    s = record.summary
    yield from energy_rows(record)
    for kind, pause in (s.pauses or {}).items():
        yield "pauses", f"{pause['count']} x {kind}, {number(pause['seconds'], 3)} s in all"
    if s.peak_allocated_bytes is None:
        yield "peak memory", f"{size(s.peak_resident_bytes)} resident"
    else:
        yield (
            "peak memory",
            f"{size(s.peak_allocated_bytes)} allocated, {size(s.peak_reserved_bytes)} reserved",
        )
    yield (
        "set-up",
        f"{s.construct_s:.2f} s until the first forward, first step {s.first_step_s:.2f} s",
    )
    yield from compile_rows(record)


def _rank_table(record: Result) -> Iterator[str]:
    def mean(values: Sequence[float] | None) -> str:
        return number(fmean(values), 3) if values else MISSING

    def row(rank: RankResult) -> Row:
        times = (mean(getattr(rank, name)) for name in _SERIES)
        return Row("", [str(rank.rank), joined(record.nodes > 1 and rank.host), *times])

    ranks = list(record.ranks)
    if len(ranks) > MAX_RANK_ROWS:
        ranks = sorted(ranks, key=lambda rank: fmean(rank.wait_ms or [0]))[:MAX_RANK_ROWS]
    titles = ["rank", "host", *(f"{name}\nms" for name in ("step", *PARTS))]
    yield from table(titles, list(map(row, ranks)))
    if len(ranks) < len(record.ranks):
        yield f"These are the {len(ranks)} of {plural(len(record.ranks), 'rank')} that wait least."
