"""The report of profile=true on the terminal. It fits 80 columns."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .optable import WIDTH, wrapped
from .plaintext import one_line, printable
from .units import MISSING, number

SHOWN = 12


def render_profile(record: Mapping[str, Any], root: str) -> str:
    """Of the rank that set the pace."""
    rank = record["ranks"][record["summary"]["pace_rank"] or 0]
    profile, unit = rank["profile"], "call" if record["case"]["variant"] else "step"
    whose = f"rank {rank['rank']}'s" if len(record["ranks"]) > 1 else "the"
    text = f"{whose} {profile['of']} add up to {number(profile['total_ms'])} ms a {unit}"
    if rank["step_ms"] and (measured_ms := statistics.fmean(rank["step_ms"])) and unit == "step":
        text += (
            f", {profile['total_ms'] / measured_ms:.1%} of the measured {number(measured_ms)} ms"
        )
    if profile["of"] == "operators":
        text += ", with the profiler's own cost"
    if profile["busy_ms"] < 0.98 * profile["total_ms"]:
        text += f". They overlap, and cover {number(profile['busy_ms'])} ms"
    lines = [*wrapped("profile: ", text + "."), f"{'share':>7}{'ms':>10}{'calls':>7}"]
    for row in profile["top"][:SHOWN]:
        share = MISSING if row["share"] is None else f"{row['share']:.1%}"
        start = f"{share:>7}{number(row['ms'], 3):>10}{row['calls']:>7.4g}  "
        lines.append(start + _short(row["name"])[: WIDTH - len(start)])
    paths = (profile.get("merged_trace") or profile["trace"], profile["memory_snapshot"])
    return "\n".join([*lines, *(printable(f"  {Path(root, path)}") for path in paths if path)])


def _short(name: str) -> str:
    """A C++ kernel's name tells least at its start."""
    noise = r"^void |\(anonymous namespace\)::|\b(at|native|std|c10|cuda)::|_generated_fort_native"
    name = re.sub(noise, "", name)
    return one_line(re.sub(r"^\w*elementwise_kernel<(\d+, )*(gpu_kernel_impl\w*<)?", "", name))
