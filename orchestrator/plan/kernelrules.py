"""Where Triton's kernels can run, and which of an executor's kernels go with a case."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from ..errors import RequestError
from ..records.layout import Layout
from ..records.machine import Machine, asks_for_interpreter
from ..workloads.models.specs import DecoderSpec
from .execschema import Liger, OwnKernel, Triton
from .schema import Config

NO_TRITON_DEVICE = "needs a GPU, or TRITON_INTERPRET=1 to check its results without timing it."


def triton_has_a_device(
    device: str, env: Mapping[str, str] | None, machine: Machine | None
) -> bool:
    """True while the machine is unknown, since its environment may ask for the interpreter."""
    if device in ("cuda", "auto"):
        return True
    if env and "TRITON_INTERPRET" in env:
        return asks_for_interpreter(env)
    return machine is None or machine.interprets_triton


def faults(config: Config, executor: Liger | Triton, layout: Layout) -> Iterator[str]:
    name = executor.name.capitalize()
    if executor.kernels == ():
        raise RequestError("executor.kernels is an empty list.")
    if layout.tensor > 1:
        yield f"{name}'s kernels take whole tensors, so they do not go with strategy.tensor."
    named, misfits = set(executor.kernels or ()), list(_misfits(config))
    fitting = named - {kernel for kernel, _ in misfits}
    turns = ["rope"] if isinstance(config.model, DecoderSpec) else []
    for kernel, needs in (("copies", ["linear", "optimizer"]), ("attention", ["linear", *turns])):
        if kernel in fitting and (absent := [each for each in needs if each not in named]):
            yield f"Add {' and '.join(absent)} to executor.kernels, for the sake of {kernel}."
    for kernel, why in misfits:
        if kernel in named:
            yield f"{name}'s {kernel} {why}. Leave {kernel} out of executor.kernels."


def settled(config: Config) -> Config:
    """With all that fit in place of executor.kernels=null."""
    if not isinstance(config.executor, Triton) or config.executor.kernels is not None:
        return config
    misfits = dict(_misfits(config))
    kernels = tuple(kernel for kernel in get_args(OwnKernel) if kernel not in misfits)
    return replace(config, executor=replace(config.executor, kernels=kernels))


def _misfits(config: Config) -> Iterator[tuple[str, str]]:
    of_products = list(_against_linear_and_loss(config))
    yield from of_products
    if "linear" in dict(of_products):
        yield "attention", "needs linear"
    for why in _against_attention(config):
        yield "attention", why
    for why in _against_the_optimizer(config):
        yield from [("optimizer", why), ("copies", f"come from an optimizer that {why}")]
    if config.precision.name != "bf16-mixed":
        yield "copies", "stand in for the casts of precision=bf16-mixed"
    if config.strategy.name != "single" or config.grad_clip is not None:
        yield "copies", "leave gradients in bfloat16, too coarse for a strategy or grad_clip"


def _against_linear_and_loss(config: Config) -> Iterator[tuple[str, str]]:
    has_loss = getattr(config.model, "part", "whole") in ("whole", "loss")
    if has_loss and config.phase in ("forward", "backward"):
        yield "loss", f"computes its gradients in forward, which would falsify phase={config.phase}"
    if getattr(config.strategy, "wrap", None) == "size":
        unseen = "reads a layer's weights without calling it, so strategy.wrap=size misses them"
        yield from [("linear", unseen), ("loss", unseen)][: 1 + has_loss]
    if config.precision.name == "fp8":
        yield "linear", "would take the place of the layers of precision=fp8"


def _against_attention(config: Config) -> Iterator[str]:
    narrowed = getattr(config.strategy, "param_dtype", None)
    if config.precision.name in ("fp32", "tf32") and not narrowed:
        yield "takes bfloat16 or float16"
    if getattr(config.strategy, "context", 1) not in (1, "auto"):
        yield "takes whole rows, and strategy.context divides them"


def _against_the_optimizer(config: Config) -> Iterator[str]:
    fused = config.optimizer == "adamw" and config.optimizer_impl in ("auto", "fused")
    if config.phase != "train" or not fused:
        yield "stands in for the fused adamw of phase=train"
    if config.precision.name in ("bf16", "fp16-mixed"):
        yield "takes float32 weights, and no loss scale"
    if getattr(config.strategy, "cpu_offload", False):
        yield "does not run on the host, as strategy.cpu_offload needs"
