"""What the page opens with: the fastest, the leanest, failures and warnings."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..analysis.entries import Entry
from ..analysis.naming import differences, grouped
from ..analysis.units import amount, duration, figure, number, plural
from ..comparison import ratios
from ..records.result import FAILURES
from .shown import Shown, families, short_labels

# How a model is run, as against what it computes.
CONFIGURATION = (
    "strategy.", "executor.", "precision.", "env.", "world_size", "batch_size", "grad_accum",
    "global_batch_size", "checkpointing", "optimizer_impl", "warmup", "steps", "seed", "network",
)  # fmt: skip
_MOST_NAMED, _TIE = 3, 0.02
OF_AN_OPERATOR = ("shape", "op.inputs", "variant")


@dataclass(frozen=True)
class Best:
    title: str
    name: str
    figure: str
    remark: str = ""


@dataclass(frozen=True)
class Contest:
    """Cases that answer the same question."""

    title: str
    bests: Sequence[Best]


@dataclass(frozen=True)
class Trouble:
    text: str
    cases: str


def contests(shown: Shown) -> list[Contest]:
    fitting = [entry for entry in shown.timed("model", "emulation") if not entry.over_limit]
    models = families(fitting, CONFIGURATION)
    operators = families(shown.timed("operator"), OF_AN_OPERATOR)
    sending = [entry for entry in shown.timed("collective") if entry.summary["bus_gb_per_s"]]
    return [
        *(Contest(title, list(_of_models(own))) for title, own in models.items()),
        *(Contest(title, list(_of_variants(own))) for title, own in operators.items()),
        *(
            Contest(title, [_widest(own)])
            for title, own in families(sending, ("size", "warmup", "steps")).items()
        ),
    ]


def failures(shown: Shown) -> list[Trouble]:
    found = [(f"{r['status']}: {r['reason']}", e) for e in shown.entries for r in e.failed]
    return _troubles(shown, found)


def warnings(shown: Shown) -> list[Trouble]:
    good = [entry for entry in shown.entries if entry.good]
    found = [(text, entry) for entry in good for text in entry.whole["warnings"]]
    return _troubles(shown, found)


def caveats(shown: Shown) -> Iterator[str]:
    timed = [entry for entry in shown.entries if entry.figure("time")]
    if lone := sum(len(entry.good) == 1 for entry in timed):
        who = (
            "Every figure comes"
            if lone == len(timed)
            else f"{plural(lone, 'case comes', 'cases come')}"
        )
        yield f"{who} from one launch, and another may differ. replicates=5 gives intervals."
    marks = {mark for entry in shown.entries for mark in entry.marks}
    meanings = {
        "EMULATED": "one device played the job. Its step is a forecast, and not measured.",
        "SHARED GPU": "ranks took turns on one GPU, so these times say nothing about scaling.",
        "OVER THE LIMIT": "a search's trial that needs more memory than it may, and is not ranked.",
        "NOT TIMED": "Triton's interpreter ran the kernels.",
    }  # fmt: skip
    yield from (f"{mark}: {meaning}" for mark, meaning in meanings.items() if mark in marks)
    if len(shown.latest) < len(shown.entries):
        yield "Where several runs have a case on one device, findings and charts use the latest."


def tally(shown: Shown) -> str:
    counts = Counter(entry.whole["status"] for entry in shown.entries)
    order = ("ok", *FAILURES, "skipped")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def rate_field(entries: Sequence[Entry], prefix: str = "", suffix: str = "") -> str | None:
    """The throughput that all of them have."""
    names = (f"{prefix}{unit}_per_s{suffix}" for unit in ("tokens", "samples"))
    return next((name for name in names if all(e.summary[name] for e in entries)), None)


def unit_of(field: str) -> str:
    return "tokens/s" if "tokens" in field else "samples/s"


def _troubles(shown: Shown, found: Sequence[tuple[str, Entry]]) -> list[Trouble]:
    troubles = []
    for text, own in grouped(found, lambda item: item[0]).items():
        several = len(shown.runs) > 1
        names = list(
            dict.fromkeys(shown.label[e] + f" in {shown.run_name[e.run]}" * several for _, e in own)
        )
        more = f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        troubles.append((len(names), Trouble(text, "; ".join(names[:_MOST_NAMED]) + more)))
    return [trouble for _, trouble in sorted(troubles, key=lambda item: -item[0])]


def _of_models(entries: Sequence[Entry]) -> Iterator[Best]:
    name = dict(zip(entries, short_labels(entries), strict=True))
    alone = len(entries) == 1
    if entries[0].kind == "emulation":
        forecast = [entry for entry in entries if entry.summary["forecast_step_ms_low"]]
        if forecast and (low := rate_field(forecast, "forecast_", "_low")):
            ends = {
                e: (e.summary[low], e.summary[low.replace("_low", "_high")] or 0) for e in forecast
            }
            best = max(ends, key=lambda entry: sum(ends[entry]))
            span = f"{' to '.join(map(number, ends[best]))} {unit_of(low)}"
            yield Best(
                "FORECAST" if alone else "Fastest FORECAST", name[best], span, "Not measured."
            )
    else:
        field = rate_field(entries)
        speed = {e: e.summary[field] if field else 1 / e.figure("time") for e in entries}
        best, *others = sorted(entries, key=lambda entry: -speed[entry])
        step = f"{duration(best.figure('time'))} a step"
        shown = f"{number(speed[best])} {unit_of(field)}" if field else step
        remark = f"{step}. " * bool(field)
        if others:
            remark += _lead(best, others[0], speed[best] / speed[others[0]], name[others[0]])
        yield Best("Throughput" if alone else "Fastest", name[best], shown, remark)
    if sized := [entry for entry in entries if entry.figure("memory")]:
        lean = min(sized, key=lambda entry: entry.figure("memory"))
        most = max(entry.figure("memory") for entry in sized)
        where = "host memory" if lean.case["device"] == "cpu" else "GPU memory"
        remark = f"Peak {where} of a rank."
        remark += f" The largest needs {amount(most)}." * (most > lean.figure("memory"))
        yield Best(
            "Memory" if alone else "Leanest", name[lean], amount(lean.figure("memory")), remark
        )


def _lead(best: Entry, second: Entry, factor: float, name: str) -> str:
    times = [[r["summary"]["step_ms_mean"] for r in entry.good] for entry in (second, best)]
    lead = f"{factor - 1:.1%} ahead of {name}"
    if min(map(len, times)) < 2 or not all([*times[0], *times[1]]):
        lead += ", by one launch"
    elif ratios.of_launches(times[0], times[1]).half >= math.log(factor):
        lead += ", which is within the noise"
    other = differences(best.settings, second.settings)
    unequal = [
        key.replace("_size", "").replace("_", " ")
        for key in ("precision", "global_batch_size")
        if key in other
    ]
    return f"{lead}." + f" They differ in {' and '.join(unequal)}." * bool(unequal)


def _of_variants(entries: Sequence[Entry]) -> Iterator[Best]:
    """A variant without a speed-up does other work than the reference, and is not ranked."""
    ranked = [entry for entry in entries if entry.summary["speedup"]] or entries
    reference = ranked[0].summary["reference"]
    for metric in ("time", "memory"):
        sizes = grouped(ranked, lambda e: (e.settings.get("shape"), e.settings.get("op.inputs")))
        shapes = [
            figures
            for own in sizes.values()
            if (
                figures := {
                    e.case["variant"]: f for e in own if (f := e.figure(metric)) is not None
                }
            )
        ]
        if shapes:
            yield _best_variant(metric, shapes, reference)


def _best_variant(
    metric: str, shapes: Sequence[Mapping[str, float]], reference: str | None
) -> Best:
    """By the geometric mean of times, or the sum of memory, which can be zero."""

    def share(one: str, other: str) -> float:
        both = [(own[one], own[other]) for own in shapes if one in own and other in own]
        if metric == "time":
            return ratios.geometric_mean([a / b for a, b in both] or [1.0])
        return (sum(a for a, _ in both) + 1) / (sum(b for _, b in both) + 1)

    counts = Counter(variant for own in shapes for variant in own)
    # One that fails at some shapes cannot be the best of all.
    whole = [variant for variant, count in counts.items() if count == max(counts.values())]
    best, *rest = sorted(whole, key=lambda variant: share(variant, whole[0]))
    figures = [own[best] for own in shapes if best in own]
    plus = "+" * (metric == "memory")
    shown = " to ".join(dict.fromkeys(plus + figure(metric, end(figures)) for end in (min, max)))
    if len(counts) == 1:
        return Best(metric.capitalize(), str(best), shown, "The only variant.")
    remarks = []
    if reference in counts and reference is not None and share(best, reference) < 1 - _TIE:
        part = share(best, reference)
        remarks.append(f"{shown}.")
        shown = f"{number(1 / part, 3)}x {reference}"
        if metric == "memory":
            shown = f"{'<1%' if part < 0.005 else format(part, '.0%')} of {reference}'s"
    if len(shapes) > 1:
        wins = sum(own.get(best) == min(own.values()) for own in shapes)
        how = "geometric mean" if metric == "time" else "sum"
        remarks.append(f"By the {how} over {len(shapes):,} shapes, and best at {wins:,}.")
    if close := [str(variant) for variant in rest if share(variant, best) < 1 + _TIE]:
        remarks.append(f"Within {_TIE:.0%} of it: {', '.join(close)}.")
    return Best("Fastest" if metric == "time" else "Leanest", str(best), shown, " ".join(remarks))


def _widest(entries: Sequence[Entry]) -> Best:
    best = max(entries, key=lambda entry: entry.summary["bus_gb_per_s"])
    shown = f"{number(best.summary['bus_gb_per_s'])} GB/s"
    remark = f"{duration(min(entry.figure('time') for entry in entries))} for the quickest message."
    return Best(
        "Best bus bandwidth", f"at {amount(best.summary['bytes_per_step'] or 0)}", shown, remark
    )
