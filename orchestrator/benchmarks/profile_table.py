"""What profile=true found, on the terminal."""

import re
import statistics
from pathlib import Path

from ..display.tables import Row, table, wrapped
from ..display.text import number, one_line, printable
from ..results.metrics import SHARE
from ..results.records import Result

SHOWN = 12
# A C++ kernel's name tells least at its start.
_NOISE = r"^void |\(anonymous namespace\)::|\b(at|native|std|c10|cuda)::|_generated_fort_native"
_ELEMENTWISE = r"^\w*elementwise_kernel<(\d+, )*(gpu_kernel_impl\w*<)?"


def profile_lines(record: Result, root: str, step_name: str) -> list[str]:
    """Of the rank that set the pace."""
    rank = record.ranks[record.summary.pace_rank or 0]
    if (profile := rank.profile) is None:
        return []
    whose, total_ms = f"rank {rank.rank}'s" if len(record.ranks) > 1 else "the", profile["total_ms"]
    text = f"{whose} {profile['of']} add up to {number(total_ms)} ms per {step_name}"
    if step_name == "step" and rank.step_ms and (measured_ms := statistics.fmean(rank.step_ms)):
        text += f", {total_ms / measured_ms:.1%} of the measured {number(measured_ms)} ms"
    if profile["of"] == "operators":
        text += ", with the profiler's own cost"
    if profile["busy_ms"] < 0.98 * total_ms:
        text += f". They overlap, and cover {number(profile['busy_ms'])} ms"
    rows = []
    for own in profile["top"][:SHOWN]:
        cells = [SHARE.text(own["share"]), number(own["ms"], 3), f"{own['calls']:.4g}"]
        rows.append(Row("", cells, short_kernel_name(own["name"], 52)))
    paths = (profile.get("merged_trace") or profile.get("trace"), profile.get("memory_snapshot"))
    return [
        *wrapped("profile: ", text + "."),
        *table(("share", "ms", "calls"), rows),
        *(printable(f"  {Path(root, path)}") for path in paths if path),
    ]


def short_kernel_name(name: str, width: int) -> str:
    name = one_line(re.sub(_ELEMENTWISE, "", re.sub(_NOISE, "", name)))
    return name if len(name) <= width else name[: width - 3] + "..."
