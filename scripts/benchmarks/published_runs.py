"""Holds forecasts against the throughput that others have published of their training runs.

    python scripts/benchmarks/published_runs.py TABLE.csv FOLDER [--series mpt-13b-2023-10 ...]

Each row of the table, or of the given series, is emulated once on this GPU, into FOLDER. A row that
is there is only forecast again, so the script can be stopped, and a bare `--series` needs no GPU.
Others ran other kernels, so the fair test is the throughput relative to a series' smallest run.
Exit status 1 means that a target was missed.
"""

import argparse
import csv
import itertools
import json
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orchestrator
from orchestrator.benchmarks.emulation.again import forecast_again
from orchestrator.benchmarks.emulation.collective_model import Shape, collective_ms
from orchestrator.benchmarks.emulation.links import links_of
from orchestrator.benchmarks.emulation.network import describe
from orchestrator.config.overrides import split, value_of
from orchestrator.results import journal
from orchestrator.results.records import Result
from orchestrator.results.stats import grouped
from orchestrator.settings.network import NETWORKS, Network
from orchestrator.workloads.formulas import bus_factor

Run = dict[str, str]
CANNOT = "async tensor parallelism cannot be emulated"
PER_NODE, PROBE_BYTES, DIFFERENT = 8, 2**30, 1.1
FEWEST, MEDIAN, WORST, RANKED, TENSOR_PARALLEL = 25, 0.05, 0.15, 0.9, 0.25


class Compared(NamedTuple):
    """Tokens/s for each GPU."""

    run: Run
    real: float
    forecast: float


def words_for(run: Run) -> list[str]:
    """The nearest that the product has to what the run did."""
    sizes = {"layers": "layers", "width": "width", "heads": "heads", "vocab_size": "vocab"}
    words = ["model=gpt2"]
    if not run["model"].startswith("MPT"):
        sizes |= {"kv_heads": "kv_heads", "mlp_width": "ffn"}
        words = ["model=llama3-8b", f"model.tied={run['tied'] == 'yes'}"]
    words += [f"model.{key}={run[column]}" for key, column in sizes.items()]
    words += [f"model.max_seq_len={run['seq_len']}", f"seq_len={run['seq_len']}", "grad_clip=1"]
    words += [f"batch_size={run['micro_batch']}", f"grad_accum={run['accumulation']}"]
    degrees = {"replicate": "replicate", "shard": "shard", "tensor": "tp", "pipeline": "pp"}
    words += ["strategy=mesh", f"strategy.context={run['cp']}", "strategy.balance=cost"]
    words += [f"strategy.{key}={run[column]}" for key, column in degrees.items()]
    whole = run["zero_fsdp_mode"] == "ZeRO-0"
    if whole or run["zero_fsdp_mode"] == "SHARD_GRAD_OP":
        words += [
            "strategy.reshard_after_forward=false",
            f"strategy.sync_each_micro_batch={not whole}",
        ]
    if run["fp8"] != "no":
        words += ["precision=fp8", "strategy.param_dtype=bfloat16", "strategy.reduce_dtype=float32"]
        words += [f"precision.recipe={run['fp8'].split()[0].rstrip(',')}"]
        words += [f"precision.all_gather={'8 all-gather' in run['fp8']}"]
    else:
        alone = run["replicate"] == run["shard"] == run["cp"] == "1"
        words += [f"precision={'bf16-master' if alone else 'bf16-fsdp'}"]
    if run["compile"] != "no":
        words += ["executor=compile", "executor.scope=block"]
    elif run["framework"] == "nanotron":
        # It has fused norms and RoPE, and joins the projections that share an input.
        words += ["executor=triton", "executor.kernels=[norm,rope,linear,activation]"]
    kind = run["checkpointing"].split()[0].replace("selective", "per_op")
    return [*words, f"checkpointing={kind}", f"world_size={run['gpus']}", "emulate=true"]


def network_for(run: Run) -> Network:
    """A run that measured a 1 GiB all-reduce gets the NICs with which the model gives that."""
    ranks, probe = int(run["gpus"]), run["probe_allreduce_busbw_gb_s"]
    if not probe or ranks <= PER_NODE:
        return NETWORKS["h200_ib400" if "H200" in run["hardware"] else "h100_ib400"]()
    shape, ms = Shape("all_reduce", ranks, ranks // PER_NODE), PROBE_BYTES / float(probe) / 1e6
    ms *= bus_factor("all_reduce", ranks)

    def miss(network: Network) -> float:
        return abs(
            collective_ms(shape, PROBE_BYTES, links_of(describe(network, "cuda", ranks))) - ms
        )

    return min((NETWORKS["h100_efa"](inter_gb_per_s=n / 4) for n in range(1, 260)), key=miss)


def seed_of(run: Run) -> int:
    """It tells a row's record from the others."""
    return zlib.crc32(run["id"].encode()) >> 1


def stored(folder: Path) -> dict[int, Result]:
    files = sorted(folder.glob(f"*/{journal.FILE_NAME}"))
    return {own.case.seed: own for file in files for own in journal.read(file.parent)}


def emulate(runs: Sequence[Run], folder: Path) -> None:
    """As one suite, so that the rows share workers."""
    common = {"device": "cuda", "warmup": 1, "steps": 3}
    points = [
        {key: value_of(key, text) for key, text in map(split, words_for(run))}
        | {"seed": seed_of(run)}
        for run in runs
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as suite:
        json.dump({"settings": common, "include": points}, suite)
        suite.flush()
        orchestrator.run([f"suite={suite.name}", f"out={folder / time.strftime('%Y%m%d-%H%M%S')}"])


def compare(run: Run, record: Result | None) -> Compared | str:
    """Or why the run is left out."""
    if record is None:
        return CANNOT if run["id"].endswith("async") else "it has not been emulated"
    if record.status != "ok":
        return f"its emulation ended as {record.status}: {record.reason}"
    rate = forecast_again(record, network_for(run)).summary.forecast_tokens_per_s or 0.0
    return Compared(run, float(run["tokens_per_s_per_gpu"]), rate / int(run["gpus"]))


def relative_errors(rows: Sequence[Compared]) -> dict[str, float]:
    """Of each run but the smallest of its series."""
    errors: dict[str, float] = {}
    for series in grouped(rows, lambda row: row.run["series"]).values():
        base, *others = sorted(
            series, key=lambda row: (int(row.run["gpus"]), int(row.run["seq_len"]))
        )
        errors |= {
            own.run["id"]: own.forecast / base.forecast / (own.real / base.real) - 1
            for own in others
        }
    return errors


def ranked_rightly(rows: Sequence[Compared]) -> Iterator[bool]:
    """For each pair of one series that really differs by over 10%."""
    for one, other in itertools.permutations(rows, 2):
        if one.run["series"] == other.run["series"] and one.real > DIFFERENT * other.real:
            yield one.forecast > other.forecast


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--series", nargs="*")
    options = parser.parse_args()
    runs, records = (
        list(csv.DictReader(options.table.read_text().splitlines())),
        stored(options.folder),
    )
    by_series = grouped(runs, lambda run: run["series"])
    names = by_series if options.series is None else options.series
    chosen = [run for name in names for run in by_series[name]]
    if due := [
        own for own in chosen if seed_of(own) not in records and not own["id"].endswith("async")
    ]:
        emulate(due, options.folder)
        records = stored(options.folder)
    found = {run["id"]: compare(run, records.get(seed_of(run))) for run in runs}
    rows = [own for own in found.values() if isinstance(own, Compared)]
    relative, ranked = relative_errors(rows), list(ranked_rightly(rows))
    print("| Run | Real | Forecast | Error | Relative to its series |\n|---|---|---|---|---|")
    for run, real, forecast in rows:
        cell = f"{relative[run['id']]:+.1%}" if run["id"] in relative else ""
        print(
            f"| {run['id']} | {real:,.0f} | {forecast:,.0f} | {forecast / real - 1:+.1%} | {cell} |"
        )
    print(*(f"Left out {n}: {why}" for n, why in found.items() if isinstance(why, str)), sep="\n")
    if not (sizes := list(map(abs, relative.values()))):
        return 1
    tensor = [abs(own.forecast / own.real - 1) for own in rows if own.run["tp"] != "1"]
    print(
        f"{len(rows)} runs. Relative error: median {statistics.median(sizes):.1%}, worst "
        f"{max(sizes):.1%}. Ranked rightly: {sum(ranked)} of {len(ranked)} pairs. Worst error of "
        f"{len(tensor)} tensor-parallel runs: {max(tensor, default=0):.1%}."
    )
    met = (
        len(rows) >= FEWEST and statistics.median(sizes) <= MEDIAN and max(sizes) <= WORST,
        sum(ranked) >= RANKED * len(ranked) and max(tensor, default=0) <= TENSOR_PARALLEL,
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
