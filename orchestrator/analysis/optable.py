"""The report of an operator benchmark on the terminal."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..plan.groups import GROUPS
from ..plan.settings import settings_of, show
from ..plan.shapes import show_shape
from .plaintext import one_line, printable, shortened
from .stacks import stack_rows
from .units import MISSING, number

Record = Mapping[str, Any]
WIDTH = 80
MAX_KERNELS = 8


def _us(milliseconds: float | None, digits: int = 4) -> str:
    return number(None if milliseconds is None else milliseconds * 1e3, digits)


def _mib(amount: int | None) -> str:
    if amount is None:
        return MISSING
    return "<0.01" if 0 < amount < 0.01 * 2**20 else _short(amount / 2**20)


def _short(value: float | None) -> str:
    return number(value, 3 if (value or 0) > 1 else 2)


def _percent(share: float | None) -> str:
    return MISSING if share is None else "<1%" if share < 0.005 else f"{share:.0%}"


def _times(factor: float | None) -> str:
    return (
        MISSING
        if factor is None
        else f"{factor:.2f}x"
        if 0.1 <= factor < 100
        else f"{number(factor, 2)}x"
    )


def _interval(s: Record) -> str:
    if s["replicated"]:
        return MISSING if s["interval"] is None else f"{s['interval']:.1%}"
    if s["step_ms_median_low"] is None or not s["step_ms_median"]:
        return MISSING
    return f"{(s['step_ms_median_high'] - s['step_ms_median_low']) / 2 / s['step_ms_median']:.1%}"


# For each metric: the two lines of its title, and its cell.
COLUMNS: Mapping[str, tuple[str, str, Callable[[Record], str]]] = {
    "time": ("time", "us", lambda s: _us(s["step_ms_median"])),
    "interval": ("+-95%", "1 proc", _interval),
    "host": ("host", "us", lambda s: _us(s["host_ms_median"], 3)),
    "end_to_end": ("end-end", "us", lambda s: _us(s["end_to_end_ms"])),
    "speedup": ("speed", "-up", lambda s: _times(s["speedup"])),
    "bandwidth": ("", "GB/s", lambda s: number(s["gb_per_s"], 3)),
    "flops": ("TFLOP", "/s", lambda s: _short(s["tflops_per_s"])),
    "roofline": ("roof", "line", lambda s: _percent(s["roofline_share"])),
    "memory": ("+GPU", "MiB", lambda s: _mib(s["extra_device_bytes"])),
    "host_memory": ("+host", "MiB", lambda s: _mib(s["extra_host_bytes"])),
    "error": ("rel.", "error", lambda s: MISSING if s["error"] is None else f"{s['error']:.1e}"),
    "compile": ("compile", "s", lambda s: number(s["compile_s"], 3)),
}  # fmt: skip


def render_operators(records: Sequence[Record], metrics: Sequence[str]) -> str:
    """Columns that do not fit 80 characters go into a second table."""
    case = records[0]["case"]
    timer = case["timer"]
    warnings = list(dict.fromkeys(text for record in records for text in record["warnings"]))
    launches = max(record.get("launches", 1) for record in records)
    lines = [*_heading(records[0], launches), ""]
    if launches > 1:
        metrics = [*metrics[:1], "interval", *metrics[1:]]
    # On the CPU the host does the work, so its time is the time.
    hidden = {"kernels", *(("host", "end_to_end") if case["device"] == "cpu" else ())}
    hidden |= {"host"} if timer["name"] == "host" else set()
    columns = []
    for metric in dict.fromkeys(metric for metric in metrics if metric not in hidden):
        top, unit, cell = COLUMNS[metric]
        unit = f"{launches} proc" if metric == "interval" and launches > 1 else unit
        figures = (
            r["summary"]
            | {"error": (r.get("check") or {}).get("error"), "interval": r.get("interval")}
            | {"replicated": launches > 1}
            for r in records
        )
        cells = [
            cell(s) if r["status"] == "ok" and not r.get("interpreted") else ""
            for r, s in zip(records, figures, strict=True)
        ]
        if set(cells) - {MISSING, ""}:
            columns.append([timer["name"] if metric == "time" else top, unit, *cells])
    names = shortened((record["case"]["variant"] or MISSING for record in records), 24)
    labels = [
        name + "".join(f" [{warnings.index(text) + 1}]" for text in record["warnings"])
        for name, record in zip(names, records, strict=True)
    ]
    for number_, page in enumerate(_pages(columns, WIDTH - 2 - max(map(len, labels)))):
        lines += _table(records, labels, page, first=number_ == 0, kernels="kernels" in metrics)
        lines.append("")
    for index, text in enumerate(warnings, start=1):
        lines += wrapped(f"[{index}] ", text)
    return "\n".join(line.rstrip() for line in lines).rstrip()


def _heading(record: Record, launches: int) -> Iterator[str]:
    case, timer = record["case"], record["case"]["timer"]
    arguments = case["workload_args"]
    spec = GROUPS["op"].kinds.get(arguments["family"])
    defaults = settings_of(spec) if spec else {}
    changed = [
        f"{key}={show(value)}"
        for key, value in arguments.items()
        if key in defaults and key not in ("family", "flops_per_element", "fused")
        and show(value) not in (show(defaults[key].default), case["workload"])
    ]  # fmt: skip
    options = f" ({', '.join(changed)})" if changed else ""
    tf32 = ", TF32" if case["precision"] == "tf32" else ""
    yield from wrapped("operator  ", f"{case['workload']}{options}, {case['phase']}{tf32}")
    yield from wrapped(
        "device    ", record["environment"]["device"] + " (CPU)" * (case["device"] == "cpu")
    )
    if timer["name"] == "auto" or timer["cache"] == "auto":
        return
    only = f", kernels named *{timer['kernels']}*" if timer["kernels"] else ""
    source = f"means of {launches} processes' medians" if launches > 1 else "medians of one process"
    yield from wrapped("timer     ", f"{timer['name']}, {timer['cache']} cache{only}; {source}")
    words = (word.partition("=") for word in record.get("arguments") or ())
    shown = (
        "env.",
        "timer.time_s",
        "timer.target_error",
        "timer.pause_ms",
        "seed",
        "steps",
        "warmup",
    )
    if others := [f"{key}={value}" for key, _, value in words if key.startswith(shown)]:
        yield from wrapped("with      ", " ".join(others))


def _pages(columns: list[list[str]], room: int) -> list[list[list[str]]]:
    pages, used = [list[list[str]]()], 0
    for column in columns:
        width = max(map(len, column)) + 2
        if used + width > room and pages[-1]:
            pages.append([])
            used = 0
        pages[-1].append([cell.rjust(width) for cell in column])
        used += width
    return pages


def _table(
    records: Sequence[Record],
    labels: list[str],
    columns: list[list[str]],
    first: bool,
    kernels: bool,
) -> Iterator[str]:
    width = max(map(len, labels)) + 2
    for line in range(2 if columns else 0):
        yield " " * width + "".join(column[line] for column in columns)
    rows = enumerate(records)
    for (shape, dtype), group in itertools.groupby(
        rows, lambda row: (row[1]["case"]["shape"], row[1]["case"]["dtype"])
    ):
        yield f"{show_shape(shape)}, {dtype}" if shape else dtype
        for index, record in group:
            label = f"  {labels[index]}".ljust(width)
            if record["status"] == "ok" and record.get("interpreted"):
                yield from [f"{label}  correct; not timed{_error(record)}"] if first else ()
            elif record["status"] == "ok":
                yield label + "".join(column[index + 2] for column in columns)
                yield from (
                    _kernels(record["ranks"][0]["kernels"] or []) if kernels and first else ()
                )
            elif first:
                yield from wrapped(f"{label}  ", f"{record['status']}: {record['reason']}")
                for _, frames in stack_rows(record):
                    yield from (
                        line
                        for f in frames.splitlines()[:3]
                        for line in wrapped(" " * (width + 4), f)
                    )


def _error(record: Record) -> str:
    error = (record.get("check") or {}).get("error")
    return "" if error is None else f"; relative error {error:.1e}"


def _kernels(kernels: Sequence[Record]) -> Iterator[str]:
    for kernel in kernels[:MAX_KERNELS]:
        name = one_line(kernel["name"]).removeprefix("void ").replace("at::native::", "")
        name = name.replace("(anonymous namespace)::", "")
        line = f"{_us(kernel['ms']):>14} us {kernel['launches']:>4g} x {name}"
        yield line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."
    if rest := kernels[MAX_KERNELS:]:
        yield f"{_us(sum(kernel['ms'] for kernel in rest)):>14} us in {len(rest)} more kernels"


def wrapped(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=label, subsequent_indent=" " * len(label)
    )
