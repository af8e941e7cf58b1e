"""One line of results.jsonl. docs/results.md describes every field.

The nested parts are TypedDicts, because users get them as the dicts in a frame's cells.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NotRequired, TypedDict

from .case import Case
from .graph_report import GraphReport
from .metrics import Amount, Fault, Pause, RankMetrics, Size, Summary
from .stats import grouped
from .timeline import StepTimeline
from .warnings import Warned, WarningCode, warning

SCHEMA = 1
Status = Literal["ok", "skipped", "incorrect", "oom", "error", "crashed", "timeout"]
FAILURES = ("incorrect", "oom", "error", "crashed", "timeout")

NOT_TIMED = warning("interpreted", "Triton's interpreter ran the kernels, so nothing was timed.")
_TRUE_IF_INTERPRETED = (
    "rank", "host", "device", "device_name", "device_uuid", "threads", "cpus", "numa_node",
    "parameters", "blocks", "executor_stats", "graphs", "graph_breaks", "recompiles",
    "warmup_losses", "final_loss",
)  # fmt: skip


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class KernelTime(TypedDict):
    name: str
    launches: float
    ms: float


class ProfileRow(TypedDict):
    name: str
    calls: float
    ms: float
    share: float | None


class Profile(TypedDict):
    of: Literal["kernels", "operators"]
    steps: int
    total_ms: float
    busy_ms: float
    names: int
    top: list[ProfileRow]
    trace: NotRequired[str]
    memory_snapshot: NotRequired[str | None]
    merged_trace: NotRequired[str]


class CollectiveCount(TypedDict):
    """Collectives of one kind and size in a step. `once` marks what no micro-batch owns."""

    kind: str
    ranks: int
    stride: int
    nodes: int | None
    bytes: int
    once: bool
    count: int


class RankResult(RankMetrics, Warned, frozen=True, kw_only=True):
    """What one rank measured. What was not measured is None."""

    rank: int
    host: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    threads: int | None = None
    cpus: str | None = None
    numa_node: int | None = None
    interpreted: bool = False

    step_ms: list[float] = []
    host_ms: list[float] = []
    wait_ms: list[float] | None = None
    data_wait_ms: list[float] | None = None
    step_forward_ms: list[float] | None = None
    step_backward_ms: list[float] | None = None
    step_optimizer_ms: list[float] | None = None
    step_other_ms: list[float] | None = None
    starved_ms: float | None = None
    # Under phase=generate: for each request, for each later token, and the first sample's tokens.
    first_token_ms: list[float] | None = None
    token_ms: list[float] | None = None
    generated: list[int] | None = None
    bytes_per_token: Size = None
    pauses: dict[str, Pause] | None = None
    kernels: list[KernelTime] | None = None
    profile: Profile | None = None
    bytes_per_step: Size = None
    setup_peak_bytes: int | None = None
    compile_cache: str | None = None
    executor_stats: dict[str, Any] | None = None

    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    compute_ms: Amount = None
    collectives: list[CollectiveCount] | None = None

    group: int | None = None
    transports: list[str] | None = None
    gpu_processes: int | None = None
    pair_ms: dict[str, float] | None = None
    wrong_values: bool | None = None
    own_ms: list[float] | None = None
    block_ms: float | None = None
    stage_extra_blocks: float | None = None

    parameters: int | None = None
    blocks: dict[str, int] | None = None
    stage_blocks: list[int] | None = None
    timeline: StepTimeline | None = None
    micro_batches_run: int | None = None
    architecture: str | None = None
    task: str | None = None
    inputs: dict[str, list[int]] | None = None
    # Means, where batches vary. Positions are tokens with their padding.
    samples_per_step: int | float | None = None
    tokens_per_step: int | float | None = None
    positions_per_step: int | float | None = None
    matmul_dtype: str | None = None
    # Stored runs have a float where the user's own formula gave one.
    flops_per_step: int | float | None = None
    # A loss that is not finite is stored as null.
    warmup_losses: list[float | None] | None = None
    final_loss: float | None = None

    sm_clock_mhz: float | None = None
    min_sm_clock_mhz: float | None = None
    max_sm_clock_mhz: float | None = None
    throttle_reasons: list[str] | None = None
    warnings: list[str] = []
    warning_codes: list[WarningCode] = []
    stack: list[str] | None = None

    def as_interpreted(self) -> "RankResult":
        """Without any time or memory, which would be the interpreter's."""
        kept = {name: getattr(self, name) for name in _TRUE_IF_INTERPRETED}
        return RankResult(**kept, interpreted=True).warned(*self.notices, NOT_TIMED)


Ranks = Sequence[RankResult]


class Check(TypedDict, total=False):
    """The tensor that came nearest to its tolerance, with relative errors."""

    against: str
    tensor: str
    error: float | None
    limit: float | None
    errors: dict[str, float | None]
    steps: int


class Topology(TypedDict):
    backend: NotRequired[str | None]
    nodes: NotRequired[int]
    ranks_per_host: NotRequired[dict[str, int] | None]
    gpus: list[dict[str, Any]]


class CodeVersion(TypedDict):
    git_commit: str | None
    git_dirty: bool | None
    code_fingerprint: str


class Environment(CodeVersion):
    versions: dict[str, str | None]
    device: str
    driver: str | None
    host: str
    cpu: str
    cores: int
    memory_bytes: int
    topology: Topology
    variables: dict[str, str]
    hardware_fingerprint: str
    nodes: NotRequired[list[dict[str, Any]]]


class Membership(TypedDict):
    """The planned group's id, and the ids of the cases that turned out to be timed together."""

    id: str
    members: list[str]


class Result(Warned, frozen=True, kw_only=True):
    schema: int = SCHEMA
    id: str
    replicate: int = 0
    status: Status
    reason: str | None = None
    failed_rank: int | None = None
    shared_device: bool
    emulated: bool = False
    interpreted: bool = False
    started_at: str
    arguments: list[str] | None = None
    reused_workers: bool = False
    group: Membership | None = None
    case: Case
    ranks: Ranks
    summary: Summary
    check: Check | None = None
    graph_report: GraphReport | None = None
    warnings: list[str] = []
    warning_codes: list[WarningCode] = []
    environment: Environment

    @property
    def key(self) -> tuple[str, int]:
        """What tells one launch of a run from all others."""
        return self.id, self.replicate

    @property
    def device(self) -> str:
        name = self.environment["device"]
        return f"{name} (CPU)" if self.case.device == "cpu" else name

    @property
    def nodes(self) -> int:
        return self.environment["topology"].get("nodes") or 1


@dataclass(frozen=True)
class Failure:
    """Why a case was not measured. `rank` is None where no single rank is at fault."""

    status: Status
    reason: str
    rank: int | None = None
    # After a hang: each rank's Python frames, innermost first, and the dump for its log.
    stacks: Mapping[int, list[str]] = field(default_factory=dict)
    dumps: Mapping[int, str] = field(default_factory=dict)


class Winner(TypedDict):
    title: str
    id: str
    finding: str
    arguments: list[str]


class SearchResult(TypedDict):
    """What search.json holds. `over_limit` are the ids of trials that need too much memory."""

    winners: list[Winner]
    over_limit: list[str]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run ended."""

    folder: str
    records: Sequence[Result] = ()
    # Those of `records` that are not in results.jsonl, and why.
    unwritten: Sequence[Result] = ()
    write_error: str | None = None
    notes: Sequence[str] = ()
    # The columns that the user chose with `metrics`.
    columns: Sequence[str] | None = None
    search: SearchResult | None = None
    # The Slurm job that has been left to run.
    submitted: str | None = None
    # Why the run is incomplete: cases without a record, or removed files.
    unfinished: str | None = None
    # False in all but one of the processes of a run.
    leads: bool = True

    @property
    def succeeded(self) -> bool:
        """Something ran, and nothing failed. For a search, failed trials are no failure."""
        if self.write_error or self.unfinished:
            return False
        if self.submitted:
            return True
        if self.search is not None:
            return bool(self.search["winners"])
        if any(own.summary.gated for own in self.records) and lasting_faults(self.records):
            return False
        statuses = {record.status for record in self.records}
        return "ok" in statuses and statuses.isdisjoint(FAILURES)


def lasting_faults(records: Sequence[Result]) -> list[Fault]:
    """Wrong values, and what most launches of a case found. One for each test and place."""
    found: dict[tuple[str, ...], Fault] = {}
    for record in (own for own in records if own.status == "incorrect"):
        found |= {("values", *own["hosts"]): own for own in _wrong_values(record)}
    # A launch that crashed has found nothing, and cleared nothing.
    judged = [record for record in records if record.summary.faults is not None]
    for launches in grouped(judged, lambda record: record.id).values():
        name = launches[0].case.workload
        seen = [
            (at, own) for at, record in enumerate(launches) for own in record.summary.faults or ()
        ]
        for hosts, alike in grouped(seen, lambda item: tuple(item[1]["hosts"])).items():
            slowest_first = sorted(alike, key=lambda item: item[1].get("gb_per_s", 0.0))
            failed = list(dict.fromkeys(at for at, _ in slowest_first))
            if 2 * len(failed) > len(launches):
                # The median launch, which makes the majority.
                median = failed[len(launches) // 2]
                text = "; ".join(own["text"] for at, own in alike if at == median)
                if len(launches) > 1:
                    text += f" (in {len(failed)} of {len(launches)} launches)"
                key = name, str(launches[0].case.workload_args.get("span")), *hosts
                found[key] = Fault(hosts=list(hosts), text=text)
    return list(found.values())


def unpaired_hosts(records: Sequence[Result]) -> set[str]:
    """The judged hosts that a test in pairs was asked for and missed. A lone rank has no links."""
    judged = [record.ranks for record in records if record.summary.faults is not None]
    asked = any(record.case.workload_args.get("span") == "pairs" for record in records)
    if not asked or all(len(ranks) == 1 for ranks in judged):
        return set()
    paired = {str(rank.host) for ranks in judged for rank in ranks if rank.pair_ms}
    return {str(rank.host) for ranks in judged for rank in ranks} - paired


def _wrong_values(record: Result) -> Iterator[Fault]:
    """One rank's wrong values reach all of its group, which then shows no single node."""
    wrong = [own for own in record.ranks if own.wrong_values]
    for ranks in grouped(wrong, lambda own: own.group).values():
        hosts = list(dict.fromkeys(str(own.host) for own in ranks))
        spread = f" on {len(hosts)} nodes, any of which may be the cause" if hosts[1:] else ""
        yield Fault(hosts=hosts, text=f"{record.case.workload} gave wrong values{spread}")


def shares_device(ranks: Ranks) -> bool:
    gpus = [rank.device_uuid for rank in ranks if rank.device_uuid]
    return len(set(gpus)) < len(gpus)


def rank_name(ranks: Ranks, rank: int) -> str:
    """Its number, and its host if the ranks are on several."""
    hosts = {own.rank: own.host for own in ranks}
    return f"{rank} on {hosts[rank]}" if len(set(hosts.values())) > 1 else str(rank)
