"""Collectives on the terminal, with a row for each size, and in the HTML report."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

from ...display.charts import (
    Chart,
    Styles,
    Trace,
    View,
    axis,
    batches,
    chart,
    literal,
    log_axis,
    points,
)
from ...display.tables import Row, table, wrapped
from ...display.text import amount, duration, joined, microseconds, number, plural
from ...results.metrics import SHARE
from ...results.stats import grouped
from ...workloads.collectives.specs import DEVICE_TESTS
from ..cases import CaseResults, Cases
from ..columns import MAX_RANK_ROWS, burn_in_text, failure_lines, metric_columns, ranks_on_device
from ..ranking import Headline, Ranking, ReportCases, contenders, error_bars_of, families
from .plan import size_bytes
from .verdict import pair_gb_per_s, pair_times

_SPANS = {"node": "within each node", "across": "between nodes", "pairs": "in pairs: the slowest"}
_OVER_SIZES = ("size", "warmup", "steps")
_NOT_IN_THE_HEADER = ("collective.rounds", "warmup", "steps", "duration_s", "seed")
_MOST_LINES, _MOST_WRITTEN = 8, 8


def collective_table(cases: Cases, run: Cases) -> list[str]:
    """`cases` differ only in size and dtype. `run` has those of the other tables too."""
    first, case = cases[0].first, cases[0].case
    own = case.workload_args
    title = joined(case.workload, _SPANS.get(own["span"]))
    if first.status == "skipped":
        return wrapped("", f"{title} was skipped: {first.reason}")
    used = {name for each in cases for rank in each.first.ranks for name in rank.transports or ()}
    ranks = joined(
        ranks_on_device(first),
        1 < own["ranks"] < case.world_size and f"in groups of {own['ranks']}",
        used and f"through {' and '.join(sorted(used))}",
        by=", ",
    )
    lines = [*wrapped("test    ", title), *wrapped("ranks   ", ranks)]
    lines += wrapped("env     ", " ".join(f"{k}={v}" for k, v in (case.env or {}).items()))
    alike = [each.settings for each in run if each.case.workload == case.workload]
    alike = [each for each in alike if each["collective.span"] == own["span"]]
    swept = (key for key in _NOT_IN_THE_HEADER if len({each.get(key) for each in alike}) > 1)
    lines += wrapped("with    ", " ".join(f"{k}={cases[0].settings.get(k, 'null')}" for k in swept))
    for each in (own for own in cases if own.first.summary.burn_in_windows):
        which = len(cases) > 1 and f"{amount(size_bytes(each.case))} {each.case.dtype}"
        lines += wrapped("burn-in ", joined(which, burn_in_text(each.first), by=", "))
    lines += ["", *(_devices if own["kind"] in DEVICE_TESTS else _sizes)(cases)]
    for text in dict.fromkeys(text for each in cases for text in each.warnings):
        lines += wrapped("warning: ", text)
    return lines


def _sizes(cases: Cases) -> list[str]:
    others, rows = metric_columns(cases, but=("gb_per_s", "bus_gb_per_s")), []
    for index, case in enumerate(cases):
        label, s = f"{amount(size_bytes(case.case)):>10} {case.case.dtype}", case.summary
        if not case.good:
            rows.append(Row(label, remark=case.first.status, below=failure_lines(case.first)))
            continue
        cells = [microseconds(s.step_ms_mean), microseconds(s.step_ms_median)]
        cells += [number(s.gb_per_s, 3), number(s.bus_gb_per_s, 3), SHARE.text(case.interval)]
        cells += [str(len(case.good)) if len(case.records) > 1 else ""]
        cells += [column.text(index) for column in others]
        rows.append(Row(label, cells, case.status_text if case.failed else ""))
    titles = ["mean\nus", "median\nus", "algorithm\nGB/s", "bus\nGB/s", "±95%", "n"]
    return table(titles + [column.title for column in others], rows)


def _devices(cases: Cases) -> Iterator[str]:
    for each in cases:
        case, s = each.case, each.summary
        matmul, side = case.workload_args["kind"] == "matmul", math.isqrt((case.shape or [0])[0])
        title = f"{side} x {side}" if matmul else amount(size_bytes(case))
        yield joined(title, case.dtype, len(each.good) > 1 and "over all launches", by=", ")
        if not each.good:
            yield from wrapped("  ", f"{each.first.status}: {each.first.reason}")
            continue
        work = (s.flops_per_step or 0) / 1e9 if matmul else (s.bytes_per_step or 0) / 1e6
        unit, peak = ("TFLOP/s", s.peak_tflops) if matmul else ("GB/s", s.peak_gb_per_s)
        ranks = {rank.rank: rank for rank in each.first.ranks}
        calls = {at: [ms for own in each.good for ms in own.ranks[at].step_ms] for at in ranks}
        rates = {at: work / statistics.median(times) for at, times in calls.items()}
        marks = Counter(at for own in each.good for at in own.summary.slow_ranks or ())
        rows = [
            Row(
                f"  rank {at}",
                [number(rates[at]), SHARE.text(peak and rates[at] / peak)],
                joined(ranks[at].host, ranks[at].device, 2 * marks[at] > len(each.good) and "SLOW"),
            )
            for at in sorted(sorted(rates, key=rates.__getitem__)[:MAX_RANK_ROWS])
        ]
        yield from table((unit, "of peak"), rows)
        if rest := len(rates) - len(rows):
            yield f"  and {plural(rest, 'faster rank')}, up to {number(max(rates.values()))} {unit}"


def best_bandwidths(cases: Cases) -> Iterator[Ranking]:
    for title, family in families(_sending(cases), _OVER_SIZES).items():
        sound, caveats = contenders(family)
        if not sound:
            continue
        best = max(sound, key=lambda case: case.summary.bus_gb_per_s or 0)
        remark = f"{duration(min(case.time for case in sound))} for the quickest message."
        where = f"at {amount(best.summary.bytes_per_step or 0)}"
        value, what = f"{number(best.summary.bus_gb_per_s)} GB/s", "Peak bus bandwidth"
        yield Ranking(title, [Headline(what, where, value, remark, [best])], [best], caveats)


def bus_bandwidth(cases: Cases) -> Chart:
    caption = "As nccl-tests counts it. Between nodes it is not the speed of one link."
    return chart("bandwidth", "Bus bandwidth against size", caption, _views(cases, Styles()))


def link_matrix(cases: Cases, page: ReportCases) -> Chart:
    caption = "Bus GB/s of each pair. Between nodes, that of their slowest pair of GPUs."
    paired = (case for case in cases if case.good and case.good[0].ranks[0].pair_ms is not None)
    # The largest message comes first, since a small one shows latency and not bandwidth.
    ordered = sorted(paired, key=lambda case: -size_bytes(case.case))
    views = (view for case in ordered for view in _matrices(page.full(case), case))
    return chart("links", "Links", caption, views)


def _matrices(title: str, case: CaseResults) -> Iterator[View]:
    """One of the nodes, and one of the GPUs of the node with the slowest pair of its own."""
    launches, hosts = (
        [pair_times(r.ranks) for r in case.good],
        [str(r.host) for r in case.first.ranks],
    )
    times = {
        pair: statistics.median(own.get(pair, ms) for own in launches)
        for pair, ms in launches[0].items()
    }
    within = {pair: ms for pair, ms in times.items() if hosts[pair[0]] == hosts[pair[1]]}
    worst = hosts[max(within, key=within.__getitem__)[0]] if within else None
    cells: dict[str, dict[tuple[str, str], float]] = {"between nodes": {}, f"within {worst}": {}}
    for pair, ms in sorted(times.items()):
        if pair not in within:
            own, ends = cells["between nodes"], (hosts[pair[0]], hosts[pair[1]])
        elif hosts[pair[0]] == worst:
            own, ends = cells[f"within {worst}"], (f"rank {pair[0]}", f"rank {pair[1]}")
        else:
            continue
        own[ends] = own[ends[::-1]] = min(pair_gb_per_s(case.case, ms), own.get(ends, math.inf))
    for where, own in cells.items():
        if own:
            yield _matrix(f"{title}, {where}", own)


def _matrix(title: str, rates: Mapping[tuple[str, str], float]) -> View:
    names = list(dict.fromkeys(one for one, _ in rates))
    shown, slowest = list(map(literal, names)), min(rates, key=rates.__getitem__)
    trace = {
        "type": "heatmap",
        "x": shown,
        "y": shown,
        "z": [[(rate := rates.get((y, x))) and float(f"{rate:.4g}") for x in names] for y in names],
        "zmin": 0,
        "zmax": max(rates.values()),
        "colorscale": "Viridis",
        "colorbar": {"title": {"text": "GB/s"}, "thickness": 14},
        "hoverongaps": False,
        "hovertemplate": "%{y} and %{x}: %{z} GB/s<extra></extra>",
    }
    if len(names) <= _MOST_WRITTEN:
        texts = [[number(rates[y, x], 3) if (y, x) in rates else "" for x in names] for y in names]
        trace |= {"text": texts, "texttemplate": "%{text}", "xgap": 2, "ygap": 2}
    plain = {"type": "category", "showgrid": False}
    layout = {
        "height": min(640, 160 + 40 * len(names)),
        "widest": 280 + 80 * len(names),
        "xaxis": plain,
        "yaxis": plain | {"autorange": "reversed"},
    }
    caption = (
        f"The slowest is between {' and '.join(slowest)}, at {number(rates[slowest], 3)} GB/s. "
        f"The median is {number(statistics.median(rates.values()), 3)}."
    )
    return View(title, [trace], layout, caption)


def _sending(cases: Cases) -> list[CaseResults]:
    return [case for case in cases if case.summary.bus_gb_per_s and case.summary.bytes_per_step]


def _views(cases: Cases, styles: Styles) -> Iterator[View]:
    for (device, marks), family in grouped(_sending(cases), lambda c: (c.device, c.marks)).items():
        for more, lines in batches(list(families(family, _OVER_SIZES).items()), _MOST_LINES):
            traces = [_line(*line, styles) for line in lines]
            powers = [math.log2(size) for trace in traces for size in trace["x"]]
            low, high = round(min(powers)), round(max(powers))
            ticks = [2**power for power in range(low, high + 1, math.ceil((high - low + 1) / 6))]
            ticks = ticks if high > low else traces[0]["x"][:1]
            layout = {
                "xaxis": log_axis("Buffer", tickvals=ticks, ticktext=list(map(amount, ticks))),
                "yaxis": axis("Bus GB/s", rangemode="tozero"),
            }
            yield View(joined(device, *marks) + more, traces, layout)


def _line(name: str, cases: Cases, styles: Styles) -> Trace:
    own = sorted(cases, key=lambda case: case.summary.bytes_per_step or 0)
    x, y = ([case.summary.value(key) for case in own] for key in ("bytes_per_step", "bus_gb_per_s"))
    hover = (
        [name, f"{amount(size)} in {duration(case.time)}", f"{number(rate)} GB/s"]
        for case, size, rate in zip(own, x, y, strict=True)
    )
    return points(x, y, hover, **styles.of(name), **error_bars_of(own, y))
