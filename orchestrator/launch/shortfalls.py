"""Warnings for a run that has fewer nodes, GPUs or CPUs than was asked for."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ..display.text import abridged
from ..results.stats import grouped
from ..results.warnings import Notice, warning
from ..settings.common import Launcher, Slurm
from .context import in_srun_task
from .placement import Allocation, Member


def shortfalls(
    allocation: Allocation, launcher: Launcher, environ: Mapping[str, str], cpu_only: bool
) -> Iterator[Notice]:
    """`launcher` is the request's, which a job that we submitted has as well."""
    nodes = list(grouped(allocation.members, lambda member: member.node).values())
    hosts = Counter(node[0].machine.host for node in nodes)
    if len(hosts) < len(nodes):
        ((host, count),) = hosts.most_common(1)
        text = f"{count} of the {len(nodes)} nodes are the same host, {host}."
        yield warning("shared_host", f"{text} Their traffic crosses no network.", host=host)
    if "SLURM_JOB_ID" not in environ:
        return
    asked = launcher if isinstance(launcher, Slurm) else None
    # The user's own srun or torchrun may take a part of the job on purpose.
    chosen = in_srun_task(environ) or "TORCHELASTIC_RUN_ID" in environ
    job_nodes = (
        asked.nodes if asked else 0 if chosen else _count(environ.get("SLURM_JOB_NUM_NODES"))
    )
    if len(nodes) < job_nodes:
        text = f"The job has {job_nodes} nodes, and the run uses {len(nodes)}."
        advice = "Check launcher.srun_args." if asked else "Start it with srun to use all."
        yield warning("fewer_nodes", f"{text} {advice}", asked=job_nodes, got=len(nodes))

    grants = [node[0].granted or granted(environ) for node in nodes]
    named = _count(asked.gpus_per_node if asked else environ.get("SLURM_GPUS_PER_NODE"))
    gpus = [named or _count(own.get("SLURM_GPUS_ON_NODE")) for own in grants]
    seen = [len({gpu.uuid for member in node for gpu in member.machine.gpus}) for node in nodes]
    if not cpu_only:
        why = allocation.machine.why_no_gpu or "CUDA_VISIBLE_DEVICES or a GPU binding may hide some"
        yield from _fewer("GPU", gpus, seen, nodes, f"The likely cause: {why}.")
        yield from _isolated_gpus(nodes)

    per_task = _count(environ.get("SLURM_CPUS_PER_TASK"))
    # A torchrun is one task, whatever it starts.
    tasks = [1 if "TORCHELASTIC_RUN_ID" in environ else len(node) for node in nodes]
    whole = (_count(own.get("SLURM_CPUS_ON_NODE")) for own in grants)
    cpus = [per_task * n or (own if n == 1 else 0) for n, own in zip(tasks, whole, strict=True)]
    bound = [
        len({cpu for own in node for cpu in own.cpus}) or node[0].machine.cores for node in nodes
    ]
    advice = "A CPU binding is in force. Give srun --cpu-bind=none."
    yield from _fewer("CPU", cpus, bound, nodes, advice)


def granted(environ: Mapping[str, str]) -> dict[str, str]:
    names = ("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE")
    return {name: environ[name] for name in names if name in environ}


def _fewer(
    what: str, asked: Sequence[int], got: Sequence[int], nodes: Sequence[list[Member]], advice: str
) -> Iterator[Notice]:
    hosts = (node[0].machine.host for node in nodes)
    if short := [own for own in zip(hosts, got, asked, strict=True) if own[1] < own[2]]:
        where = abridged([f"{has} of {due} on {host}" for host, has, due in short], 4)
        text = f"The run can use only some of the job's {what}s: {where}. {advice}"
        yield warning(f"fewer_{what.lower()}s", text, hosts=[own[0] for own in short])


def _isolated_gpus(nodes: Sequence[list[Member]]) -> Iterator[Notice]:
    for node in nodes:
        views = {frozenset(gpu.uuid for gpu in member.machine.gpus) for member in node}
        if len(views) > 1:
            yield warning(
                "isolated_gpus",
                f"The tasks on {node[0].machine.host} cannot see each other's GPUs, as under "
                "--gpus-per-task. NCCL then loses NVLink, or fails with 'invalid device ordinal'. "
                "Give srun --gpu-bind=none, or ask for --gpus-per-node.",
            )
            return


def _count(text: str | None) -> int:
    """Of `8`, or of Slurm's `h100:4,a100:4`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text or "")))
