"""Machines, cases and samples for tests that start no process."""

from orchestrator.benchmarks.registry import kind_for, kind_of
from orchestrator.launch.placement import Allocation
from orchestrator.plan.request import read_config
from orchestrator.results.machine import Gpu, Machine
from orchestrator.results.records import RankResult


def machine(gpus=0, gpu_gib=80, capability=(9, 0), **changes):
    fields = {
        "host": "node", "cpu": "a CPU", "cores": 8, "memory_bytes": 2**37, "driver": None,
        "gpus": (Gpu("NVIDIA H200", gpu_gib * 2**30, capability),) * gpus,
        "why_no_gpu": None if gpus else "no NVIDIA driver is loaded",
        "versions": {"triton": "3.6.0"}, "cpp_compiler": "g++",
    }  # fmt: skip
    return Machine(**fields | changes)


def plan_config(config, on=None):
    """The config without `auto`, and its planned point."""
    return kind_for(config).plan(config, Allocation.of(on or machine()))


def plan(words, on=None):
    return plan_config(read_config(words.split(), []), on)[1]


def workers_of(case):
    return kind_of(case).worker_spec(case, replicate=0)


def gpu_ranks(*step_ms, **fields):
    """A rank on an H200 of its own for each list of step times."""
    return [
        RankResult(
            **{
                "rank": rank, "host": "node", "device": f"cuda:{rank}", "step_ms": times,
                "host_ms": times, "device_name": "NVIDIA H200", "device_uuid": f"uuid{rank}",
            } | fields
        )
        for rank, times in enumerate(step_ms)
    ]  # fmt: skip
