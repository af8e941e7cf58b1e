"""The settings of each executor, and what it needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..workloads.base import REQUIRED, setting

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
LigerKernel = Literal["norm", "activation", "rope", "loss"]
OwnKernel = Literal[
    "norm", "activation", "rope", "loss", "linear", "attention", "optimizer", "copies"
]
ThunderPart = Literal[
    "sdpa", "cudnn", "cudnn_layernorm", "nvfuser", "apex", "transformer_engine", "torch_compile",
    "torch_compile_cat", "torch_compile_cross_entropy", "triton_cross_entropy",
]  # fmt: skip
_PACKAGE_OF_PART = {
    "cudnn": "cudnn_frontend", "cudnn_layernorm": "cudnn_frontend", "nvfuser": "nvfuser",
    "apex": "apex", "transformer_engine": "transformer_engine",
}  # fmt: skip
_NAME = "The executor."


@dataclass(frozen=True, kw_only=True)
class ExecutorSpec:
    name: str = setting("", _NAME)
    tune_matmuls: bool = setting(False, "Time cuBLAS's algorithms for each large matrix product.")

    @property
    def captures_step(self) -> bool:
        return False

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.captures_step

    @property
    def needs_gpu(self) -> bool:
        return self.captures_step

    @property
    def packages(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class Eager(ExecutorSpec):
    name: Literal["eager"] = setting("eager", _NAME)


@dataclass(frozen=True, kw_only=True)
class CudaGraphs(ExecutorSpec):
    name: Literal["cudagraphs"] = setting("cudagraphs", _NAME)

    @property
    def captures_step(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Capturable(ExecutorSpec):
    cudagraphs: bool = setting(False, "Capture the whole step as a CUDA graph, and replay it.")

    @property
    def captures_step(self) -> bool:
        return bool(self.cudagraphs)


@dataclass(frozen=True, kw_only=True)
class Compile(Capturable):
    name: Literal["compile"] = setting("compile", _NAME)
    scope: Literal["model", "block"] = setting("model", "Compile the model, or only its blocks.")
    mode: CompileMode = setting("default", "Inductor's mode.")
    backend: str = setting("inductor", "Any back end that torch.compile knows.")
    fullgraph: bool = setting(False, "Fail at a graph break.")
    cache: Literal["warm", "cold"] = setting(
        "warm", "Use this node's compiler cache, or start from an empty one."
    )

    @property
    def has_own_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune") or self.backend == "cudagraphs"

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.captures_step or self.has_own_cuda_graphs


@dataclass(frozen=True, kw_only=True)
class Triton(Capturable):
    name: Literal["triton"] = setting("triton", _NAME)
    kernels: tuple[OwnKernel, ...] | None = setting(
        None, "What to replace, where the model has it. null: all that go with the case."
    )
    compile: bool = setting(False, "Apply torch.compile to the patched model.")

    @property
    def packages(self) -> tuple[str, ...]:
        return ("triton",)


@dataclass(frozen=True, kw_only=True)
class Liger(Capturable):
    name: Literal["liger"] = setting("liger", _NAME)
    kernels: tuple[LigerKernel, ...] = setting(
        ("norm", "activation", "rope", "loss"), "What Liger replaces, where the model has it."
    )
    compile: bool = setting(False, "Apply torch.compile to the patched model.")

    @property
    def needs_gpu(self) -> bool:
        return True

    @property
    def packages(self) -> tuple[str, ...]:
        return ("liger",)


@dataclass(frozen=True, kw_only=True)
class FlagGems(Capturable):
    name: Literal["flaggems"] = setting("flaggems", _NAME)
    include: tuple[str, ...] | None = setting(None, "Its functions to use. null: all of them.")
    exclude: tuple[str, ...] | None = setting(None, "Its functions to leave to torch.")

    @property
    def needs_gpu(self) -> bool:
        return True

    @property
    def packages(self) -> tuple[str, ...]:
        return ("flaggems",)


@dataclass(frozen=True, kw_only=True)
class ThunderFx(Capturable):
    name: str = setting("thunderfx", _NAME)
    executors: tuple[ThunderPart, ...] | None = setting(
        None, "Thunder's own executors, by priority. null: its defaults."
    )
    cache_mode: Literal["constant_values", "same_input", "symbolic_values", "no_caching"] = setting(
        "constant_values", "When Thunder may use a trace again."
    )

    @property
    def needs_gpu(self) -> bool:
        on_any_device = ("torch_compile", "torch_compile_cat", "torch_compile_cross_entropy")
        return self.captures_step or any(part not in on_any_device for part in self.executors or ())

    @property
    def packages(self) -> tuple[str, ...]:
        return ("thunder", *filter(None, map(_PACKAGE_OF_PART.get, self.executors or ())))


@dataclass(frozen=True, kw_only=True)
class Thunder(ThunderFx):
    name: str = setting("thunder", _NAME)
    bucketing: Literal["none", "layer", "block"] = setting(
        "none", "What shares one collective under strategy=fsdp."
    )


@dataclass(frozen=True, kw_only=True)
class FileExecutor(Capturable):
    name: Literal["file"] = setting("file", _NAME)
    path: str = setting(
        REQUIRED,
        "FILE.py:FUNCTION, which takes the module. It changes it, or returns one to run instead.",
    )
