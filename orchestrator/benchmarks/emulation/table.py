"""One launch of one emulation on the terminal."""

from ...display.text import MISSING, joined, number, plural, size
from ...results.records import Result
from ..model.ranking import unit_of
from ..model.table import Rows, breakdown_rows, energy_rows, peak_of, training_rows
from .links import links_of

LEGEND = "F forward, B backward, O optimizer, - exposed, . bubble"
_FITS = {"yes": "which fits", "tight": "which only just fits", "no": "which does NOT fit"}
MOST_STRIPS = 8


def emulation_rows(record: Result) -> Rows:
    s, emulation = record.summary, record.case.emulation or {}
    ran = record.ranks[0].micro_batches_run
    how = joined(
        plural(record.case.steps or 0, "step"),
        ran and f"of {ran} micro-batches, scaled to {record.case.grad_accum}",
    )
    yield "compute", f"{number(s.compute_ms)} ms per step without communication ({how})"
    yield from energy_rows(record)
    yield from breakdown_rows(record)
    if emulation["network"] is None:
        needs = "needs a preset such as network=h100_ib400, or network.results=DIR"
        yield "FORECAST", f"{MISSING} ({needs})"
        return
    yield "", ""
    yield from _forecast_rows(record)
    yield from training_rows(record)
    links = links_of(emulation)
    speeds = (
        f"{number(link.gb_per_s, 3)} GB/s {where}, {number(link.latency_us, 2)} us per hop"
        for link, where in ((links.intra, "within a node"), (links.inter, "per rank between nodes"))
        if link
    )
    measured = links.curves and f"fitted to {plural(len(links.curves), 'measured collective')}"
    per_node = f"{emulation['ranks_per_node']} ranks per node"
    yield "network", joined(per_node, *speeds, measured, by="\n")


def _forecast_rows(record: Result) -> Rows:
    s = record.summary
    end = "" if s.forecast_step_ms else "_low"
    rate = f"forecast_{'tokens' if s.forecast_tokens_per_s_low else 'samples'}_per_s{end}"
    lines = (
        s.forecast_step_ms and f"{s.text('forecast_step_ms')} per step",
        f"{s.text('forecast_step_ms_low')} from full overlap to none",
        s.value(rate) and f"{s.text(rate)} {unit_of(rate)}",
        s.forecast_mfu_low and f"MFU {s.text(f'forecast_mfu{end}')} of {peak_of(record)}",
        f"{number(s.forecast_communication_ms)} ms of communication",
        s.forecast_memory_bytes
        and joined(
            f"{size(s.forecast_memory_bytes)} with CUDA's context and NCCL",
            _FITS.get(s.forecast_fit or ""),
            by=", ",
        ),
    )
    yield "FORECAST", joined(*lines, by="\n")
    if s.forecast_lost_ms:
        yield (
            "lost to",
            "\n".join(f"{number(ms, 3)} ms: {why}" for why, ms in s.forecast_lost_ms.items()),
        )
    if strips := list((s.forecast_timeline or {}).items()):
        shown = strips if len(strips) <= MOST_STRIPS else [*strips[: MOST_STRIPS - 1], strips[-1]]
        yield from ((f"stage {n}" if len(strips) > 1 else "timeline", own) for n, own in shown)
        yield "", LEGEND
