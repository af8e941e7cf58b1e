"""What network.results names, as curves: our own results of collectives, or logs of nccl-tests."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import RequestError
from ...results import journal
from ...results.files import read_text
from ...workloads.userfiles import user_path
from .links import Curve
from .nccl_logs import tables_in

RANKS_PER_NODE = 8
MOST_FILES, MOST_BYTES = 1000, 256 * 2**20
MOST_SPREAD = 1.5
UNKNOWN_GPU = "NVIDIA"


class _Sample(NamedTuple):
    shape: tuple[str, int, int]
    size_bytes: Any
    ms: Any
    per_node: int
    device: str
    gpu: str | None = None


@dataclass(frozen=True)
class Measured:
    curves: tuple[Curve, ...] = ()
    per_node: int | None = None
    # As a case's `device`, and the name of its GPUs if a log gives it.
    device: str | None = None
    gpu: str | None = None


def measured(results: str | Sequence[str], device: str, per_node: int | None) -> Measured:
    """Of several devices' results, those of `device` if there are any."""
    samples = [
        own
        for name in ([results] if isinstance(results, str) else results)
        for own in _samples(name, device, per_node or RANKS_PER_NODE)
    ]
    times: dict[tuple[str, int, int], dict[Any, list[Any]]] = defaultdict(dict)
    try:
        for own in samples:
            times[own.shape].setdefault(own.size_bytes, []).append(own.ms)
        curves = tuple(
            Curve(*key, tuple(sorted(own)), tuple(statistics.fmean(own[s]) for s in sorted(own)))
            for key, own in sorted(times.items())
        )
    except TypeError as error:
        raise RequestError(f"network.results={results} has a damaged record: {error!r}.") from None
    gpus = {own.gpu for own in samples if own.gpu}
    logged = {own.shape for own in samples if own.gpu}
    for (kind, ranks, nodes), sizes in times.items():
        # At the largest size that several have.
        ends = sizes[max(sizes, key=lambda size: (len(sizes[size]) > 1, size))]
        if (kind, ranks, nodes) in logged and max(ends) > MOST_SPREAD * min(ends):
            raise RequestError(
                f"network.results has logs of {kind} on {ranks} ranks that differ by "
                f"{max(ends) / min(ends):.1f} times. Name only those of one cluster."
            )
    if len(named := gpus - {UNKNOWN_GPU}) > 1:
        raise RequestError(
            f"network.results has logs of {' and '.join(sorted(named))}. Keep one's."
        )
    gpu = max(gpus, key=len, default=None)
    return Measured(curves, max(own.per_node for own in samples), samples[0].device, gpu)


def _samples(name: str, device: str, per_node: int) -> list[_Sample]:
    path = user_path(name)
    if path.suffix == ".jsonl" or not path.exists() or (path.is_dir() and journal.is_in(path)):
        return _of_our_own(name, device)
    found = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
    files = sorted(islice(found, MOST_FILES + 1))
    if len(files) > MOST_FILES or sum(own.stat().st_size for own in files) > MOST_BYTES:
        raise RequestError(
            f"network.results={name} has over {MOST_FILES:,} files or {MOST_BYTES >> 20} MiB. "
            "Name only the logs of nccl-tests."
        )
    if samples := [s for own in files for s in _of_a_log(own, own.stat().st_mtime_ns, per_node)]:
        return samples
    if path.is_file() and read_text(path).lstrip().startswith("{"):
        return _of_our_own(name, device)
    raise RequestError(
        f"network.results={name} has no {journal.FILE_NAME} and no table of nccl-tests."
    )


@lru_cache(MOST_FILES)
def _of_a_log(file: Path, changed_ns: int, per_node: int) -> tuple[_Sample, ...]:
    """A search plans hundreds of cases with the same logs."""

    def samples() -> Iterator[_Sample]:
        for table in tables_in(read_text(file)):
            shape = _, ranks, nodes = table.shape(str(file), per_node)
            gpu = table.gpu or UNKNOWN_GPU
            for size, ms in table.ms.items() if ranks > 1 else ():
                yield _Sample(shape, size, ms, -(-ranks // nodes), "cuda", gpu)

    try:
        return tuple(samples())
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.") from None


def _of_our_own(results: str, device: str) -> list[_Sample]:
    records = journal.read(user_path(results))
    records = [r for r in records if r.status == "ok" and r.summary.bus_gb_per_s is not None]
    # Those give the slowest of many links.
    records = [r for r in records if r.case.workload_args.get("span") != "pairs"]
    if not (usable := [record for record in records if not record.shared_device]):
        why = "has only ranks that shared a GPU" if records else "has no collective that ran"
        raise RequestError(f"network.results={results} {why}, so it describes no network.")
    usable = [record for record in usable if device in ("auto", record.case.device)] or usable
    if len({repr(record.case.env) for record in usable}) > 1:
        raise RequestError(f"network.results={results} mixes runs with different `env`. Keep one.")
    try:
        return [
            _Sample(
                tuple(record.case.workload_args[key] for key in ("kind", "ranks", "nodes")),
                record.summary.bytes_per_step,
                record.summary.step_ms_mean,
                record.case.world_size // record.nodes,
                record.case.device,
            )
            for record in usable
        ]
    except LookupError as error:
        raise RequestError(f"network.results={results} has a damaged record: {error!r}.") from None
