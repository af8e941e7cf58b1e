"""What the planner needs to know about the machine that will run a case."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


def asks_for_interpreter(environ: Mapping[str, str]) -> bool:
    """Reads TRITON_INTERPRET as Triton does."""
    return environ.get("TRITON_INTERPRET", "").lower() in ("1", "y", "yes", "on", "true")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    pci_bus_id: str | None = None
    nvlinks: int | None = None
    uuid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One node, as a process that has imported torch sees it."""

    host: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...]
    why_no_gpu: str | None
    driver: str | None
    # python, torch, cuda, cudnn, nccl, triton and the optional packages; None for what is absent.
    versions: Mapping[str, str | None]
    cpp_compiler: str | None
    # The names of the devices that torch.accelerator has, of whichever vendor.
    accelerators: tuple[str, ...] = ()
    interprets_triton: bool = False

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Machine":
        gpus = (Gpu(**{**gpu, "capability": tuple(gpu["capability"])}) for gpu in data["gpus"])
        return cls(**{**data, "gpus": tuple(gpus), "accelerators": tuple(data["accelerators"])})
