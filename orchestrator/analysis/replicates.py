"""The launches of one case, taken together. Processes are the samples, and steps are not."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from ..records.case import kind_of
from ..records.result import Summary
from .intervals import mean_interval
from .naming import grouped

Record = Mapping[str, Any]
_FIELDS = frozenset(field.name for field in fields(Summary))
_RATE = re.compile("^(?!peak_).*(_per_s|mfu|roofline_share)")
# With its unit, so that the number of a rank or of a line is none.
_FIGURE = re.compile(r"\b\d[\d.,]*(e[+-]\d+)?(%| (us|ms|s|[KMG]iB|times)\b)")


def time_field(kind: str) -> str:
    """The field of the summary that a case's speed goes by."""
    return {"operator": "step_ms_median", "emulation": "compute_ms"}.get(kind, "step_ms_mean")


def combine(records: Sequence[Record]) -> list[dict[str, Any]]:
    """A record for each case, with the number of `launches` that went well.

    Its peaks are the largest and its other figures the means of those launches. `interval` is half
    the 95% interval of its time, as a share. It is `ok` only if it never was incorrect.
    """
    by_id = grouped(records, lambda record: record["id"])
    return list(map(combined, by_id.values()))


def combined(launches: Sequence[Record]) -> dict[str, Any]:
    good = [record for record in launches if record["status"] == "ok"]
    bad = [record for record in launches if record["status"] != "ok"]
    wrong = [record for record in bad if record["status"] == "incorrect"]
    if wrong or not good:
        return {**(wrong or bad)[0], "launches": 0, "interval": None}
    summary = dict(good[0]["summary"])
    for name, first in summary.items() if len(good) > 1 else ():
        # A field of a later release could be of any type.
        if first is None or name not in _FIELDS:
            continue
        values = [record["summary"].get(name) for record in good]
        if name == "compile_s":
            # A mean over a cold and a warm cache would be true of neither.
            cache = summary.get("compile_cache")
            pairs = zip(values, good, strict=True)
            values = [value for value, r in pairs if r["summary"].get("compile_cache") == cache]
        if None in values:
            summary[name] = None
        elif name.endswith("_bytes"):
            summary[name] = max(values)
        elif isinstance(first, float) and _RATE.search(name) and min(values) > 0:
            # So that a rate is the work over the mean time.
            summary[name] = len(values) / sum(1 / value for value in values)
        elif isinstance(first, float):
            summary[name] = statistics.fmean(values)
    time = time_field(kind_of(good[0]["case"]))
    half = None if summary[time] is None else mean_interval([r["summary"][time] for r in good])
    warnings = warnings_of(good)
    warnings += [
        f"Replicate {r['replicate']} is left out, as it ended as `{r['status']}`: {r['reason']}"
        for r in bad
    ]
    if len({record["replicate"] for record in good}) < len(good):
        warnings.append("Some launches have the same replicate number. Are they all one benchmark?")
    for rank in sorted({r["summary"]["straggler_rank"] for r in good} - {None}):
        count = sum(r["summary"]["straggler_rank"] == rank for r in good)
        often = f" in {count} of {len(good)} launches" if len(good) > 1 else ""
        warnings.append(f"Rank {rank} was a straggler{often}.")
    return {
        **good[0],
        "summary": summary,
        "warnings": list(dict.fromkeys(warnings)),
        "launches": len(good),
        "interval": half / summary[time] if half is not None and summary[time] else None,
    }


def warnings_of(launches: Sequence[Record]) -> list[str]:
    """What several launches say with figures of their own stands once, with the first one's."""
    said = [(at, text) for at, record in enumerate(launches) for text in record["warnings"]]
    found: list[str] = []
    for alike in grouped(said, lambda item: _FIGURE.sub("", item[1])).values():
        texts = list(dict.fromkeys(text for _, text in alike))
        # Two of one launch are about two things.
        if len(texts) > 1 and len({at for at, _ in alike}) == len(alike):
            often = f"{len(alike)} of {len(launches)} launches"
            texts = [f"{texts[0]} This was so in {often}; the figures are the first one's."]
        found += texts
    return found
