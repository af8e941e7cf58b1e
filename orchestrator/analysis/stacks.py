"""Who waited for whom: the Python stacks of a hang, with ranks that stand alike together."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .units import ranges

MAX_PLACES, MAX_FRAMES = 6, 5
_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\S+) in (?P<function>.*)')
# Every module call passes through these, and they say nothing.
_PLUMBING = ("_call_impl", "_wrapped_call_impl", "inner", "wrapper", "decorate_context")


def stack_rows(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The ranks, and their innermost frames. The rank at fault comes first."""
    places: dict[tuple[str, ...], list[int]] = {}
    for rank in record["ranks"]:
        if rank.get("stack") is not None:
            places.setdefault(tuple(rank["stack"]), []).append(rank["rank"])
    ordered = sorted(places.items(), key=lambda p: (record["failed_rank"] not in p[1], len(p[1])))
    for stack, ranks in ordered[:MAX_PLACES]:
        frames = [m for m in map(_FRAME.match, stack) if m and m["function"] not in _PLUMBING]
        lines = [
            f"{'/'.join(m['file'].split('/')[-2:])}:{m['line']} in {m['function']}"
            for m in frames[:MAX_FRAMES]
        ]
        label = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranges(ranks)}"
        label = label if len(label) <= 24 else f"{len(ranks)} ranks"
        yield label, "\n".join(lines) or "gave no stack"
    if rest := ordered[MAX_PLACES:]:
        yield "others", f"{sum(len(ranks) for _, ranks in rest)} more ranks; see their logs"
