"""Reads and merges the Chrome traces that torch's profiler writes."""

import gzip
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..results.records import Profile

Event = dict[str, Any]
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
# All ranks leave a barrier at much the same moment, which stands in for a common clock.
BARRIER = "all ranks are here"
TOP = 30


def parse(data: bytes) -> dict[str, Any]:
    # torch writes names as they are, whatever is in them.
    return json.loads(data.decode(errors="replace"), strict=False)


def top(events: Sequence[Event], steps: int, on_device: bool) -> Profile:
    """For one step: the GPU's kernels, or else operators without the time of those they call."""
    kinds = DEVICE_WORK if on_device else ("cpu_op",)
    start = next((event["ts"] for event in events if event.get("name") == BARRIER), -math.inf)
    spans = [e for e in events if e.get("ph") == "X" and e.get("cat") in kinds]
    # The barrier is no part of a step. It runs no kernel, and the GPU's clock may be a little off.
    spans = spans if on_device else [span for span in spans if span["ts"] >= start]
    calls, times_us = Counter(span["name"] for span in spans), defaultdict[str, float](float)
    for name, us in ((s["name"], s["dur"]) for s in spans) if on_device else _own_times(spans):
        times_us[name] += us
    total_us = sum(times_us.values())
    return {
        "of": "kernels" if on_device else "operators",
        "steps": steps,
        "total_ms": total_us / 1e3 / steps,
        "busy_ms": covered((span["ts"], span["ts"] + span["dur"]) for span in spans) / 1e3 / steps,
        "names": len(calls),
        "top": [
            {
                "name": name,
                "calls": calls[name] / steps,
                "ms": us / 1e3 / steps,
                "share": us / total_us if total_us else None,
            }
            for name, us in sorted(times_us.items(), key=lambda item: -item[1])[:TOP]
        ],
    }


def _own_times(spans: Sequence[Event]) -> Iterator[tuple[str, float]]:
    """Each span's time, and that time again with a minus for the span that it lies in."""
    stacks = defaultdict[Any, list[Event]](list)
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        stack = stacks[span["tid"]]
        # By its middle, since times are rounded.
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= span["ts"] + span["dur"] / 2:
            stack.pop()
        if stack:
            yield stack[-1]["name"], -span["dur"]
        stack.append(span)
        yield span["name"], span["dur"]


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The time that lies between the start and the end of at least one of them."""
    total, until = 0.0, -math.inf
    for start, end in sorted(spans):
        total, until = total + max(0.0, end - max(start, until)), max(until, end)
    return total


def merge(traces: Iterable[tuple[str, Mapping[str, Any]]], path: Path) -> None:
    """Takes each rank's host and trace. Only one trace is in memory at a time."""
    # What is added to a host's clock, in µs. Both are counted from the first trace's base.
    offsets: dict[str, float] = {}
    first_base_ns, first_barrier, processes = 0, 0.0, dict[tuple[int, Any], int]()
    with gzip.open(path, "wt", encoding="utf-8", compresslevel=3) as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for rank, (host, trace) in enumerate(traces):
            events, base_ns = trace["traceEvents"], trace.get("baseTimeNanoseconds", 0)
            barrier = next(event["ts"] for event in events if event.get("name") == BARRIER)
            if rank == 0:
                first_base_ns, first_barrier = base_ns, barrier
            shift = (base_ns - first_base_ns) / 1e3
            shift += offsets.setdefault(host, first_barrier - barrier - shift)
            moved = [_moved(event, rank, shift, processes) for event in events]
            _keep_apart(moved)
            file.write(("," if rank else "") + json.dumps(moved)[1:-1])
        file.write("]}")


def _keep_apart(events: Sequence[Event]) -> None:
    """From Hopper on a kernel may start before the last one ends, and Perfetto then drops it."""
    work = (event for event in events if event.get("cat") in DEVICE_WORK)
    ordered = sorted(work, key=lambda event: (event["pid"], event["tid"], event["ts"]))
    for first, second in itertools.pairwise(ordered):
        if (first["pid"], first["tid"]) == (second["pid"], second["tid"]):
            first["dur"] = max(0, min(first["dur"], round(second["ts"] - first["ts"] - 0.002, 3)))


def _moved(event: Event, rank: int, shift: float, processes: dict[tuple[int, Any], int]) -> Event:
    """Ranks number their GPUs and the arrows between events alike."""
    pid = processes.setdefault((rank, event.get("pid")), len(processes) + 1)
    event = event | {"pid": pid}
    if "ts" in event:
        event["ts"] = round(event["ts"] + shift, 3)
    if event.get("ph") in ("s", "t", "f"):
        event["id"] += rank << 32
    if event.get("ph") == "M" and event["name"] == "process_name":
        event["args"] = {"name": f"rank {rank}: {event['args']['name']}"}
    if event.get("ph") == "M" and event["name"] == "process_sort_index":
        event["args"] = {"sort_index": pid}
    return event
