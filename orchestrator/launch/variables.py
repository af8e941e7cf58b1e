"""Environment variables that workers are given."""

import getpass
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from ..settings.env import FORK
from ..settings.secrets import REFERENCE, revealed
from .addresses import interface_towards
from .placement import RankPlacement
from .protocol import Scratch, WorkerJob
from .storage import is_local, local_temp


def module_command(module: str, *arguments: object) -> list[str]:
    """Runs one of this package's modules, with the working directory kept off the path."""
    return [sys.executable, "-P", "-u", "-m", f"orchestrator.{module}", *map(str, arguments)]


def uninstalled_root() -> str | None:
    """The folder that holds this package, unless Python finds it there anyway."""
    root = Path(__file__).parents[2]
    return None if root.resolve() == Path(sysconfig.get_path("purelib")).resolve() else str(root)


def for_child(cpu_only: bool = False) -> dict[str, str]:
    """The environment in which `module_command` finds this very copy of the package."""
    environ = dict(os.environ)
    if root := uninstalled_root():
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.getenv("PYTHONPATH")]))
    if cpu_only:
        environ["CUDA_VISIBLE_DEVICES"] = ""
    # It would turn precision=fp32 into tf32 without a word. NVIDIA's containers set it.
    environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    return environ


def at_start(job: WorkerJob, placement: RankPlacement) -> dict[str, str]:
    """What must be set before a worker's process starts, as LD_PRELOAD must."""
    added = {"OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS") or str(placement.threads)}
    if job.spec.runs_script and not os.getenv("OMP_NUM_THREADS"):
        added = {"OMP_NUM_THREADS": "1"} if placement.local_ranks > 1 else {}
    if job.spec.device == "cpu":
        added["CUDA_VISIBLE_DEVICES"] = ""
    return added | revealed(dict(job.spec.env))


def allow_forking(job: WorkerJob, placement: RankPlacement) -> bool:
    """Whether the user asks for it, and an agent without GPUs has the variables of this job."""
    if os.getenv(FORK) != "1" or job.spec.cold_cache or job.spec.env:
        return False
    return at_start(job, placement).items() <= for_child(cpu_only=True).items()


def for_worker(
    job: WorkerJob, rank: int, scratch: Scratch, environ: Mapping[str, str]
) -> dict[str, str]:
    """What a worker adds to the environment that torchrun gave it, before it imports torch."""
    own = {placement.rank: placement for placement in job.placements}[rank]
    # Under a launcher that starts one process for each rank, a node has several torchruns.
    added = {"LOCAL_RANK": str(own.local_rank), "LOCAL_WORLD_SIZE": str(own.local_ranks)}
    added |= {"GROUP_RANK": str(own.node)} | _compiler_cache(job, scratch, environ)
    if own.local_ranks == job.spec.world_size:
        added["GLOO_SOCKET_IFNAME"] = "lo"
        if job.spec.device != "cpu":
            # NCCL's monitoring service would take one fixed port for every run on the machine.
            added |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    elif job.rendezvous and (interface := interface_towards(job.rendezvous.address)):
        # Left alone, gloo goes by the host's name, which often resolves to loopback.
        added["GLOO_SOCKET_IFNAME"] = environ.get("GLOO_SOCKET_IFNAME", interface)
    if job.spec.logs_nccl and environ.get("NCCL_DEBUG") != "TRACE":
        added["NCCL_DEBUG"] = "INFO"
    if own.shared_device:
        # NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own.
        added |= {"NCCL_HOSTID": f"orchestrator-{rank}", "NCCL_IB_DISABLE": "1"}
    # `at_start` has filled in the secrets.
    return added | {n: environ[n] if REFERENCE.search(own) else own for n, own in job.spec.env}


def _compiler_cache(job: WorkerJob, scratch: Scratch, environ: Mapping[str, str]) -> dict[str, str]:
    if job.spec.cold_cache:
        cold = scratch.root / "cold"
        cold.mkdir(exist_ok=True)
        return {
            "TORCHINDUCTOR_CACHE_DIR": str(cold / "inductor"),
            "TRITON_CACHE_DIR": str(cold / "triton"),
            # Inductor keeps precompiled headers under the temporary folder, outside its cache.
            "TMPDIR": str(cold),
        }

    def local_or(name: str, fallback: Path) -> str:
        own = environ.get(name)
        return own if own and is_local(Path(own)) else str(fallback)

    inductor = local_or("TORCHINDUCTOR_CACHE_DIR", local_temp() / f"torchinductor_{_user()}")
    triton = local_or("TRITON_CACHE_DIR", Path(inductor, "triton"))
    return {"TORCHINDUCTOR_CACHE_DIR": inductor, "TRITON_CACHE_DIR": triton}


def _user() -> str:
    try:
        return re.sub(r"\W", "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
