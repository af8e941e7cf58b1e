"""Environment variables: those that workers are given, and those that results record."""

import getpass
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from ..plan.seating import Seat
from .scratch import Job, Scratch
from .storage import is_local, local_temp

FORK = "ORCHESTRATOR_FORK"
RECORDED_PREFIXES = (
    "CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "NCCL_", "GLOO_", "FI_", "UCX_", "PYTORCH_",
    "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "OMP_", "MKL_", "KMP_", "MALLOC_",
    "LD_PRELOAD", FORK,
)  # fmt: skip
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|CREDENTIAL|AUTH|KEY|PRIVATE|COOKIE|SIGNATURE", re.I)
# A URL can hold a password or a signed query, whatever the variable is called.
_SECRET_VALUE = re.compile(r"://.*[@?]")


def recorded(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that can change a figure, without any that may hold a secret."""
    return {
        name: value
        for name, value in sorted(environ.items())
        if name.startswith(RECORDED_PREFIXES)
        and not _SECRET_NAME.search(name)
        and not _SECRET_VALUE.search(value)
    }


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


def at_start(job: Job, seat: Seat) -> dict[str, str]:
    """What must be set before a worker's process starts, as LD_PRELOAD must."""
    added = {"OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS") or str(seat.threads)}
    if job.need.device == "cpu":
        added["CUDA_VISIBLE_DEVICES"] = ""
    return added | dict(job.need.env)


def allow_forking(job: Job, seat: Seat) -> bool:
    """Whether the user asks for it, and an agent without GPUs has the variables of this job."""
    if os.getenv(FORK) != "1" or job.need.cold or job.need.env:
        return False
    return at_start(job, seat).items() <= for_child(cpu_only=True).items()


def for_worker(job: Job, scratch: Scratch, environ: Mapping[str, str]) -> dict[str, str]:
    """What a worker adds to the environment that torchrun gave it, before it imports torch."""
    added = _compiler_cache(job, scratch, environ)
    if environ["LOCAL_WORLD_SIZE"] == environ["WORLD_SIZE"]:
        added["GLOO_SOCKET_IFNAME"] = "lo"
        if job.need.device != "cpu":
            # NCCL's monitoring service would take one fixed port for every run on the machine.
            added |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    if job.need.kind == "collective" and job.need.device == "cuda":
        # Only NCCL's log says what it sends through.
        added |= {"NCCL_DEBUG": "INFO"} if environ.get("NCCL_DEBUG") != "TRACE" else {}
    if job.shared_device:
        # NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own.
        added |= {"NCCL_HOSTID": f"orchestrator-{environ['RANK']}", "NCCL_IB_DISABLE": "1"}
    return added | dict(job.need.env)


def _compiler_cache(job: Job, scratch: Scratch, environ: Mapping[str, str]) -> dict[str, str]:
    if job.need.cold:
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
