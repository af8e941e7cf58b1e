"""The kernels' uses of torch's private interfaces."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

# Takes an operator's name, such as "mm.out", and then its arguments.
Kernels = Callable[..., torch.Tensor]
# The dispatcher converts or unwraps all others. A kernel would take a wrapper for a null pointer.
_PLAIN = {torch.Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str}


class KernelOp:
    """A custom operator where torch traces or intercepts it, and else a plain call.

    The dispatcher's way to Python and back costs the host more than a kernel's launch.
    """

    def __init__(self, name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self._name, self._function, self._apply = f"orchestrator::{name}", function, None
        self._operator = torch.library.custom_op(self._name, function, mutates_args=())

        def announced(*args: Any) -> Any:
            """Left to find out how to call it, Inductor of torch 2.11 spells out all that its
            inputs were computed from, for a log line. That takes hours for a real model."""
            if lowering := sys.modules.get("torch._inductor.lowering"):
                lowering.FALLBACK_ALLOW_LIST.add(self._name)
            return fake(*args)

        self._operator.register_fake(announced)

    def register_autograd(self, backward: Callable[..., Any], remember: Callable[..., Any]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._function(*args)
            remember(ctx, args, output)
            return output

        self._operator.register_autograd(backward, setup_context=remember)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        name = self._name.partition("::")[2].title().replace("_", "")
        self._apply = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or not _are_plain(args):
            return self._operator(*args)
        if self._apply is not None:
            return self._apply(*args)
        # The operator raises if a gradient is asked of it, where the function would give none.
        learns = torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in args)
        return self._operator(*args) if learns else self._function(*args)


def operator(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], KernelOp]:
    """`fake` takes the same arguments, and only allocates the outputs."""
    return lambda function: KernelOp(name, function, fake)


def _are_plain(args: tuple[Any, ...]) -> bool:
    kinds = set(map(type, args))
    if list in kinds:
        args = tuple([own for arg in args for own in (arg if type(arg) is list else (arg,))])
        kinds = set(map(type, args))
    return (
        kinds <= _PLAIN
        and not args[0].is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def shard_of(tensor: Any) -> torch.Tensor:
    """A DTensor's local part, outside autograd and at no cost, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def scaled_mm(
    a: torch.Tensor, b: torch.Tensor, of_a: torch.Tensor, of_b: torch.Tensor, dtype: torch.dtype,
    fast: bool,
) -> torch.Tensor:  # fmt: skip
    """(a * of_a) @ (b * of_b) in FP8. With `fast`, it accumulates with less precision."""
    return torch._scaled_mm(a, b, of_a, of_b, out_dtype=dtype, use_fast_accum=fast)


def has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def saves_plainly() -> bool:
    """Whether autograd keeps what is saved, with no compiler, checkpoint or offload in between."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def take_saved(ctx: Any) -> tuple[Any, ...]:
    """A function's saved tensors. Unless the graph is retained, autograd lets go of them now."""
    saved = ctx.saved_tensors
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
    return saved


def is_compiling() -> bool:
    """Whether this thread is inside torch's compiler, which times matmuls of its own."""
    return torch._guards.TracingContext.try_get() is not None


@contextmanager
def replaced_kernels(names: Sequence[str], key: str, stand_in: Kernels) -> Iterator[None]:
    """`stand_in` takes these ATen operators on one device. It is also given the former kernels."""
    names = [n for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{n}", key)]
    former = {name: torch.library.get_kernel(f"aten::{name}", key) for name in names}
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def as_before(name: str, *args: Any, **named: Any) -> torch.Tensor:
        return former[name].call_boxed(keys, *args, **named)

    library, untraced = torch.library.Library("aten", "IMPL"), torch.compiler.disable(stand_in)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in names:
                library.impl(name, partial(untraced, as_before, name), key, allow_override=True)
        yield
    finally:
        library._destroy()
