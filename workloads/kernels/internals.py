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


def register_fake(operator: Any, fake: Callable[..., Any]) -> None:
    """Also tells Inductor, once it is at work, to call the operator as it is.

    Left to find that out, torch 2.11 spells out all that the operator's inputs were computed from,
    for a log line. That takes twice as long with every layer, and so hours for a real model.
    """

    def announced(*args: Any) -> Any:
        if lowering := sys.modules.get("torch._inductor.lowering"):
            lowering.FALLBACK_ALLOW_LIST.add(operator._qualname)
        return fake(*args)

    operator.register_fake(announced)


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
