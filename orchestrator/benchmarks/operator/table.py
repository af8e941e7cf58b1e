"""An operator's variants on the terminal, shape by shape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ...display.tables import WIDTH, Footnotes, Row, table, wrapped
from ...display.text import MISSING, joined, microseconds, number, percent, shortened
from ...results.metrics import SHARE
from ...results.records import KernelTime
from ...settings.case_options import spec_from
from ...settings.parser import changed
from ...settings.shapes import show_shape
from ...workloads.ops.specs import FAMILIES
from ..cases import CaseResults, Cases
from ..columns import failure_lines, metric_columns
from ..profile_table import short_kernel_name
from .plan import timer_of

MAX_KERNELS = 8
_SHOWN_IF_TYPED = (
    "env.", "timer.time_s", "timer.target_error", "timer.pause_ms", "seed", "steps", "warmup",
)  # fmt: skip


def _mib(size_bytes: int | None) -> str:
    if size_bytes is None:
        return MISSING
    return "<0.01" if 0 < size_bytes < 0.01 * 2**20 else _short(size_bytes / 2**20)


def _short(value: float | None) -> str:
    return number(value, 3 if (value or 0) > 1 else 2)


def _percent(share: float | None) -> str:
    return MISSING if share is None else "<1%" if share < 0.005 else f"{share:.0%}"


def _interval(case: CaseResults) -> str:
    """Over launches, or for a lone launch over its samples."""
    s = case.summary
    if len(case.records) > 1:
        return SHARE.text(case.interval)
    if s.step_ms_median_low is None or s.step_ms_median_high is None or not case.time:
        return MISSING
    return percent((s.step_ms_median_high - s.step_ms_median_low) / 2 / case.time)


def _error(case: CaseResults) -> str:
    error = case.first.check.get("error") if case.first.check else None
    return MISSING if error is None else f"{error:.1e}"


# For each name that the setting `metrics` takes: its title, and its cell.
COLUMNS: Mapping[str, tuple[str, Callable[[CaseResults], str]]] = {
    "time": ("{timer}\nus", lambda c: microseconds(c.summary.step_ms_median)),
    "interval": ("±95%\n{launches} proc", _interval),
    "host": ("host\nus", lambda c: microseconds(c.summary.host_ms_median, 3)),
    "end_to_end": ("end to\nend us", lambda c: microseconds(c.summary.end_to_end_ms)),
    "speedup": ("speed\nup", lambda c: c.summary.text("speedup")),
    "bandwidth": ("GB/s", lambda c: number(c.summary.gb_per_s, 3)),
    "flops": ("TFLOP\n/s", lambda c: _short(c.summary.tflops_per_s)),
    "roofline": ("% of\npeak", lambda c: _percent(c.summary.roofline_share)),
    "memory": ("+GPU\nMiB", lambda c: _mib(c.summary.extra_device_bytes)),
    "host_memory": ("+host\nMiB", lambda c: _mib(c.summary.extra_host_bytes)),
    "error": ("rel.\nerror", _error),
    "compile": ("compile\ns", lambda c: number(c.summary.compile_s, 3)),
}
_IN_COLUMNS = ("speedup", "gb_per_s", "tflops_per_s", "compile_s")


def operator_table(cases: Cases, chosen: Sequence[str]) -> list[str]:
    """`cases` differ only in shape, dtype and variant."""
    timer, launches = timer_of(cases[0].case), max(len(case.good) for case in cases)
    hidden = {"kernels", "host" if timer.name == "host" else ""}
    if cases[0].case.device == "cpu":
        # The host does the work there, so its time is the time.
        hidden |= {"host", "end_to_end"}
    names = [*chosen[:1], "interval", *chosen[1:]] if launches > 1 else chosen
    columns = [COLUMNS[name] for name in dict.fromkeys(names) if name not in hidden]
    others, notes, rows = metric_columns(cases, but=_IN_COLUMNS), Footnotes(), []
    variants = shortened((case.case.variant or MISSING for case in cases), 24)
    sizes = [
        joined(c.case.shape and show_shape(c.case.shape), c.case.dtype, by=", ") for c in cases
    ]
    for index, case in enumerate(cases):
        first = case.first
        above = [] if index and sizes[index] == sizes[index - 1] else [sizes[index]]
        row = Row(f"  {joined(variants[index], notes.marks(case.warnings))}", above=above)
        if not case.good:
            row = replace(row, remark=first.status, below=failure_lines(first))
        elif first.interpreted:
            error = _error(case) != MISSING and f"relative error {_error(case)}"
            row = replace(row, remark=joined("correct; not timed", error, by="; "))
        else:
            cells = [cell(case) for _, cell in columns] + [own.text(index) for own in others]
            kernels = first.ranks[0].kernels if "kernels" in chosen else None
            remark = case.status_text if case.failed else ""
            row = replace(row, cells=cells, remark=remark, below=list(_kernels(kernels or [])))
        rows.append(row)
    titles = [title.format(timer=timer.name, launches=launches) for title, _ in columns]
    titles += [column.title for column in others]
    return [*_heading(cases[0], launches), "", *table(titles, rows), *notes.lines()]


def _heading(results: CaseResults, launches: int) -> Iterator[str]:
    case, timer, options = results.case, timer_of(results.case), ""
    if schema := FAMILIES.get(case.workload_args["family"]):
        spec = spec_from(schema, case.workload_args)
        own = changed(spec, but=("family", "flops_per_element", "fused")).items()
        options = ", ".join(f"{key}={value}" for key, value in own if value != case.workload)
    name, tf32 = joined(case.workload, options and f"({options})"), case.precision == "tf32"
    yield from wrapped("operator  ", joined(name, case.phase, tf32 and "TF32", by=", "))
    yield from wrapped("device    ", results.device)
    if "auto" in (timer.name, timer.cache):
        return
    only = f", kernels named *{timer.kernels}*" if timer.kernels else ""
    source = f"means of {launches} processes' medians" if launches > 1 else "medians of one process"
    yield from wrapped("timer     ", f"{timer.name}, {timer.cache} cache{only}; {source}")
    typed = (f"{k}={value}" for k, value in results.typed.items() if k.startswith(_SHOWN_IF_TYPED))
    yield from wrapped("with      ", " ".join(typed))


def _kernels(kernels: Sequence[KernelTime]) -> Iterator[str]:
    for kernel in kernels[:MAX_KERNELS]:
        start = f"{microseconds(kernel['ms']):>14} us {kernel['launches']:>4g} x "
        yield start + short_kernel_name(kernel["name"], WIDTH - len(start))
    if rest := kernels[MAX_KERNELS:]:
        yield f"{microseconds(sum(k['ms'] for k in rest)):>14} us in {len(rest)} more kernels"
