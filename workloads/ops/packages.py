"""The optional packages. Importable without torch."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .base import Managed, Unsupported, Variant


class Package(NamedTuple):
    module: str
    distribution: str
    needs_gpu: bool = True


PACKAGES: Mapping[str, Package] = {
    "triton": Package("triton", "triton"),
    "liger": Package("liger_kernel", "liger-kernel"),
    "flaggems": Package("flag_gems", "flag-gems"),
    "flashinfer": Package("flashinfer", "flashinfer-python"),
    "peft": Package("peft", "peft", needs_gpu=False),
    "nemo": Package("nemo_automodel", "nemo-automodel", needs_gpu=False),
}
# Those that no operator takes by default.
MODEL_PACKAGES: Mapping[str, Package] = {
    "transformers": Package("transformers", "transformers", needs_gpu=False),
    "timm": Package("timm", "timm", needs_gpu=False),
    "litgpt": Package("litgpt", "litgpt", needs_gpu=False),
    "torchbench": Package("torchbenchmark", "torchbench", needs_gpu=False),
    "torchao": Package("torchao", "torchao"),
    "thunder": Package("thunder", "lightning-thunder", needs_gpu=False),
    "cudnn_frontend": Package("cudnn", "nvidia-cudnn-frontend"),
    "nvfuser": Package("nvfuser", "nvfuser"),
    "apex": Package("apex", "apex"),
    "transformer_engine": Package("transformer_engine", "transformer-engine"),
}


def package_of(variant: str) -> str:
    """A package's further variants have a suffix, as triton_fp32 has."""
    return variant.partition("_")[0]


def how_to_install(name: str) -> str:
    sources = {
        "torchbench": "pytorch/benchmark",
        "nvfuser": "NVIDIA/Fuser",
        "apex": "NVIDIA/apex",
        "transformer_engine": "NVIDIA/TransformerEngine",
    }
    if name in sources:
        return f"follow the README of github.com/{sources[name]}"
    return f"pip install {({**PACKAGES, **MODEL_PACKAGES})[name].distribution}"


def load(variant: str, submodule: str = "") -> Any:
    package = {**PACKAGES, **MODEL_PACKAGES}[variant]
    try:
        return importlib.import_module(package.module + submodule)
    except (ImportError, AttributeError) as error:
        raise Unsupported(
            f"the installed {package.distribution} does not import: {error}"
        ) from None


def own_kernels(module: str) -> Any:
    """A module of `workloads/kernels/`, which is imported only for its variant."""
    load("triton")
    return importlib.import_module(f"..kernels.{module}", __package__)


def liger() -> Any:
    return load("liger", ".transformers.functional")


def under_thunder(plain: Variant) -> Variant:
    """Any function can be given to `thunder.jit`, so this variant runs only on request."""
    return replace(plain, function=load("thunder").jit(plain.function))


def under_flaggems(
    function: Callable[..., Any], stem: str, consumes_inputs: bool = False
) -> Managed:
    """`function` while FlagGems stands in for the operator `stem`, its forms and its backward."""
    gems = load("flaggems")
    names = [name for name in dir(gems) if name == stem or name.startswith(f"{stem}_")]
    if not names:
        raise Unsupported(f"FlagGems {gems.__version__} has no {stem}")
    context = partial(gems.use_gems, include=names)
    return Managed(function, consumes_inputs=consumes_inputs, context=context)


def triton_variant(function: Callable[..., Any], dtype: Any, **declared: bool) -> Variant:
    if dtype not in own_kernels("launching").FLOATS:
        raise Unsupported("it takes float32, bfloat16 and float16")
    return Variant(function, **declared)


def flashinfer_variant(function: Callable[..., Any], dtype: Any) -> Managed:
    if dtype.itemsize != 2 or not dtype.is_floating_point:
        raise Unsupported("FlashInfer takes float16 and bfloat16")
    return Managed(function, differentiable=False)
