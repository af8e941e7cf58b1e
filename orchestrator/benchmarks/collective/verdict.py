"""Which nodes pass: the faults that one test finds, and the verdict over a run's tests."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from ...display.tables import labelled, wrapped
from ...display.text import joined, named_ranks, number, plural
from ...results.case import Case
from ...results.metrics import Fault, Summary
from ...results.records import Ranks, Result, lasting_faults, shares_device, unpaired_hosts
from ...results.stats import grouped
from ...results.warnings import Notice, warning
from ...workloads.collectives.specs import DEVICE_TESTS
from ...workloads.formulas import bus_factor
from .pairs import Culprit, Pair, culprits
from .plan import LATENCY_BYTES, size_bytes
from .summary import is_weak, slow_bar

# Of the network's bandwidth. Two healthy H100s reach 70% of the bus bandwidth of eight.
EXPECTED_SHARE = 0.6
MOST_LISTED = 32
_UNTESTED = "INCOMPLETE: its links were not tested in pairs"
_NO_VERDICT = (
    "gate=true judged no node, since no test here can point to one. Use +suite=preflight or "
    "collective.span=pairs."
)


def pair_times(ranks: Ranks) -> dict[Pair, float]:
    """For each pair, the time of its slower end."""
    times: dict[Pair, float] = {}
    for rank in ranks:
        for other, ms in (rank.pair_ms or {}).items():
            pair = min(rank.rank, int(other)), max(rank.rank, int(other))
            times[pair] = max(ms, times.get(pair, 0.0))
    return times


def pair_gb_per_s(case: Case, ms: float) -> float:
    return size_bytes(case) * bus_factor(case.workload_args["kind"], 2) / ms / 1e6


def find_faults(
    case: Case, ranks: Ranks, summary: Summary, expected: Mapping[str, float]
) -> list[Fault] | None:
    """None for a test that cannot point to a node. `expected` has GB/s for `intra` and `inter`."""
    own = case.workload_args
    if own["span"] == "pairs":
        return list(_of_pairs(case, ranks, expected))
    if own["kind"] not in DEVICE_TESTS and (own["span"] != "node" or summary.slow_ranks is None):
        return None
    # A busy host slows some calls, and a bad device all of them.
    usual = statistics.median_low(min(rank.step_ms) for rank in ranks) * (1 + slow_bar(case, ranks))
    slow = [r for r in ranks if r.rank in (summary.slow_ranks or ()) and min(r.step_ms) > usual]
    weak = [rank for rank in ranks if rank not in slow and is_weak(case, ranks, summary, rank)]
    return [
        Fault(
            hosts=[str(host)],
            text=f"{case.workload} on {named_ranks([r.rank for r in on])} is {how}",
        )
        for found, how in ((slow, "slower than the rest"), (weak, "far below the data sheet"))
        for host, on in grouped(found, lambda rank: rank.host).items()
    ]


def _why_not_compared(case: Case, ranks: Ranks) -> str | None:
    """With the expected bandwidth."""
    if shares_device(ranks):
        return "ranks share a GPU"
    return "sizes is below 16MiB" if size_bytes(case) < LATENCY_BYTES else None


def comparison_warnings(
    case: Case, ranks: Ranks, expected: Mapping[str, float]
) -> Iterator[Notice]:
    """For pairs that pass without the comparison that `network` asks for."""
    if (
        expected
        and case.workload_args["span"] == "pairs"
        and (why := _why_not_compared(case, ranks))
    ):
        text = f"The pairs were not compared with the expected bandwidth, since {why}."
        yield warning("bandwidth_not_compared", text)


def _of_pairs(case: Case, ranks: Ranks, expected: Mapping[str, float]) -> Iterator[Fault]:
    bar, hosts = slow_bar(case, ranks), [str(rank.host) for rank in ranks]
    if _why_not_compared(case, ranks):
        expected = {}

    def lacking(ms: float, between: bool) -> float | None:
        wanted = expected.get("inter" if between else "intra")
        return wanted if wanted and pair_gb_per_s(case, ms) < EXPECTED_SHARE * wanted else None

    def is_slow(ms: float, usual: float, between: bool) -> bool:
        return ms > (1 + bar) * usual or lacking(ms, between) is not None

    for own in culprits(pair_times(ranks), hosts, is_slow):
        wanted, rate = lacking(own.ms, own.between_nodes), pair_gb_per_s(case, own.ms)
        against = f"where {wanted:.4g} are expected" if wanted else "less than the rest"
        on = list(dict.fromkeys(hosts[rank] for rank in own.ranks))
        yield Fault(
            hosts=on, text=f"{_what(own, on)} {number(rate, 3)} GB/s, {against}", gb_per_s=rate
        )


def _what(own: Culprit, hosts: Sequence[str]) -> str:
    if own.scope == "link":
        return f"the link of {named_ranks(own.ranks)}, on {' and '.join(hosts)}, carries"
    where = "to other nodes" if own.between_nodes else "within the node"
    whose = "its links" if own.scope == "node" else f"the links of {named_ranks(own.ranks)}"
    return f"{whose} {where} carry"


def verdict_lines(records: Sequence[Result]) -> list[str]:
    """No verdict unless some test can point to a node."""
    judged = [record for record in records if record.summary.faults is not None]
    hosts = list(dict.fromkeys(str(rank.host) for record in judged for rank in record.ranks))
    faults = lasting_faults(records)
    if not hosts:
        gated = any(record.summary.gated for record in records)
        return wrapped("note: ", _NO_VERDICT) if gated else []
    of_nodes = grouped(
        [own for own in faults if len(own["hosts"]) == 1], lambda own: own["hosts"][0]
    )
    hosts += [host for host in of_nodes if host not in hosts]
    shown = hosts if len(hosts) <= MOST_LISTED else [host for host in hosts if host in of_nodes]
    untested = unpaired_hosts(records) - of_nodes.keys()
    rows = []
    for host in shown:
        failures = "\n".join(f"FAIL: {own['text']}" for own in of_nodes.get(host, ()))
        rows.append((host, failures or (_UNTESTED if host in untested else "PASS")))
    links = [own for own in faults if len(own["hosts"]) > 1]
    rows += [("fabric", f"FAIL: {own['text']}") for own in links]
    unfinished = sum(record.status not in ("ok", "skipped", "incorrect") for record in records)
    ending = joined(
        f"{len(hosts) - len(of_nodes) - len(untested)} of {plural(len(hosts), 'node')} passed.",
        untested and f"The links of {plural(len(untested), 'node')} were not tested.",
        links and "The fabric between the nodes failed.",
        unfinished and f"{plural(unfinished, 'test')} did not finish, and judged none.",
    )
    # Never folded, so that it can be copied.
    exclude = [f"  sbatch --exclude={','.join(_bare(host) for host in of_nodes)}"] * bool(of_nodes)
    return [*labelled(rows), "", *wrapped("", ending), *exclude]


def _bare(host: str) -> str:
    """Slurm names a node without its domain."""
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]
