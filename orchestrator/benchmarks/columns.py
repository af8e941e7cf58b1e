"""The columns of a table of cases, from the metric table: for the terminal, HTML and Markdown."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from ..display.tables import Footnotes, Row, table, wrapped
from ..display.text import MISSING, amount, duration, joined, percent, plural
from ..launch.blame import stack_rows
from ..results.metrics import MEMORY, METRICS, Summary
from ..results.records import Result
from ..results.stats import grouped
from .cases import CaseResults, Cases
from .labels import labels, without

# What to sort by, and what to show.
Cell = tuple[float, str] | None
_ALWAYS_SHOWN = ("world_size", "batch_size", "seq_len", "precision")
MAX_RANK_ROWS = 16


def ranks_on_device(record: Result) -> str:
    return joined(
        f"{record.case.world_size} on {record.device}",
        record.nodes > 1 and f"over {record.nodes} nodes",
        record.shared_device and "SHARING a GPU",
        by=", ",
    )


def differing_in(cases: Cases, *keys: str) -> Iterable[list[CaseResults]]:
    """The cases, in groups that differ only in these settings."""
    return grouped(cases, lambda case: without(case.settings, keys)).values()


@dataclass(frozen=True)
class Column:
    title: str
    help: str
    cells: Sequence[Cell]

    def text(self, index: int) -> str:
        return (self.cells[index] or (0, MISSING))[1]


def headline_columns(cases: Cases) -> list[Column]:
    def column(title: str, help: str, cell: Callable[[CaseResults], Cell]) -> Column:
        return Column(title, help, [cell(case) if case.good else None for case in cases])

    def interval(case: CaseResults) -> Cell:
        return None if case.interval is None else (case.interval, percent(case.interval))

    columns = (
        column("Time", "A mean step, a median call, or an emulation's compute", _time),
        column("±95%", "Half the interval of the time, over launches", interval),
        column("n", "Launches in fresh processes", lambda c: (len(c.good), str(len(c.good)))),
        column("Memory", "The largest peak of any rank; with +, what a call adds", _memory),
    )
    return [column for column in columns if any(column.cells)]


def metric_columns(cases: Cases, but: Container[str] = ()) -> list[Column]:
    """One for each metric that some case has, unless it only repeats the column before it."""
    columns: list[Column] = []
    for name in shown_metrics(but):
        cells = [_cell(case.summary, name) for case in cases]
        if any(cells) and not (columns and columns[-1].cells == cells):
            columns.append(Column(METRICS[name].label, METRICS[name].help, cells))
    return columns


def burn_in_text(record: Result) -> str:
    found = sum(own.code.startswith("burn_in") for own in record.notices)
    windows = plural(record.summary.burn_in_windows or 0, "window")
    return f"{record.case.duration_s:,g} s in {windows}: {plural(found, 'finding')}"


def shown_metrics(but: Container[str] = ()) -> list[str]:
    names = (name for name, metric in METRICS.items() if metric.has_column and name not in but)
    return sorted(names, key=lambda name: METRICS[name].ranks is not None)


def case_table(cases: Cases, but: Container[str] = ()) -> list[str]:
    """A row for each case, under the settings that all of them share."""
    replicated = any(len(case.good) > 1 for case in cases)
    columns = [column for column in headline_columns(cases) if replicated or column.title != "n"]
    columns += metric_columns(cases, but)
    common, notes = _common_settings(cases), Footnotes()
    names = labels(cases, common)
    rows = [
        Row(
            names[index],
            [column.text(index) for column in columns] if case.good else (),
            joined(
                case.status != "ok" and case.status_text, *case.marks, notes.marks(case.warnings)
            ),
            below=[] if case.good else failure_lines(case.first),
        )
        for index, case in enumerate(cases)
    ]
    lines = wrapped("all     ", " ".join(f"{key}={value}" for key, value in common.items()))
    lines += wrapped("device  ", ", ".join(dict.fromkeys(case.device for case in cases)))
    if replicated:
        lines.append("times   means over n launches, each in fresh processes")
    titles = [column.title.replace(" ", "\n", 1) for column in columns]
    return [*lines, "", *table(titles, rows), *notes.lines()]


def failure_lines(record: Result) -> list[str]:
    lines = wrapped("    ", record.reason or "")
    for ranks, frames in stack_rows(record):
        for number, frame in enumerate(frames.splitlines()[:3]):
            lines += wrapped(f"      {' ' * len(ranks) if number else ranks}  ", frame)
    return lines


def _common_settings(cases: Cases) -> dict[str, str]:
    """Of those that were set, and the sizes. A skipped case has only the sizes it was given."""
    own = [case.typed | case.shown | case.changed for case in cases]
    typed = (key for case in cases for key in (*case.changed, *case.typed) if key[:2] != "--")
    common = {}
    for key in dict.fromkeys((cases[0].kind.group, *typed, *_ALWAYS_SHOWN)):
        pairs = zip(own, cases, strict=True)
        values = {s.get(key) for s, case in pairs if key in s or case.first.status != "skipped"}
        if len(values) == 1 and (value := values.pop()) is not None:
            common[key] = value
    return common


def _cell(summary: Summary, name: str) -> Cell:
    value, unless = summary.value(name), METRICS[name].unless
    hidden = value is None or (unless and summary.value(unless))
    return None if hidden else (value, summary.text(name))


def _time(case: CaseResults) -> Cell:
    name = case.kind.time_name
    return (case.time, joined(duration(case.time), name != "time" and name)) if case.times else None


def _memory(case: CaseResults) -> Cell:
    if case.memory is None:
        return None
    name, text = case.metric(MEMORY.name), amount(case.memory)
    if name == "peak_resident_bytes":
        return case.memory, f"{text} host"
    return case.memory, text if name == "peak_allocated_bytes" else f"+{text}"
