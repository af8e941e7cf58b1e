"""The `env` setting, and the variables that are recorded with a result."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import RequestError
from .secrets import is_secret, shell_secrets, with_references

_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_OF_THE_LAUNCH = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR",
    "MASTER_PORT",
)  # fmt: skip
_IN_THE_SHELL = {
    "CUDA_VISIBLE_DEVICES": "would hide GPUs that the plan counts on. Set it in the shell.",
    "PYTHONPATH": "could give the workers another torch than is recorded. Set it in the shell.",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "would falsify the precision. Use precision=tf32.",
}
FORK, NUMA_BINDING = "ORCHESTRATOR_FORK", "ORCHESTRATOR_NUMA_BINDING"
RECORDED_PREFIXES = (
    "CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "NCCL_", "GLOO_", "FI_", "UCX_", "PYTORCH_",
    "TORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_", "OMP_", "MKL_", "KMP_", "MALLOC_",
    "OFI_NCCL_", "SHARP_", "HIP_", "HSA_", "RCCL_", "LD_PRELOAD", FORK, NUMA_BINDING,
)  # fmt: skip


def as_variables(node: Any, key: str = "env") -> dict[str, str] | None:
    """Names with their values as text. A null leaves the variable as the shell has it."""
    if not isinstance(node, dict):
        raise RequestError(f"{key} takes variables one by one, for example env.NCCL_ALGO=Ring.")
    found = {}
    for name, value in sorted((str(name), value) for name, value in node.items()):
        if not _NAME.fullmatch(name):
            raise RequestError(f"env.{name} is not the name of a variable.")
        if isinstance(value, dict | list) or "\0" in str(value):
            raise RequestError(f"env.{name} takes text. Put its value in quotes.")
        if name in _OF_THE_LAUNCH or name.startswith(("PET_", "TORCHELASTIC_")):
            raise RequestError(f"env.{name} is set by the launch. Use world_size and launcher.")
        if name in _IN_THE_SHELL:
            raise RequestError(f"env.{name} {_IN_THE_SHELL[name]}")
        if value is not None:
            found[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return found or None


def recorded_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that can change a measurement, without any that may hold a secret."""
    known = shell_secrets(environ)
    return {
        name: with_references(value, known)
        for name, value in sorted(environ.items())
        if name.startswith(RECORDED_PREFIXES) and not is_secret(name, value)
    }


@contextmanager
def exported(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables, or with None unsets them, for this process and all that the block starts."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.getenv(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
