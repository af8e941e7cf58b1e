"""Runs a model of any size without its weights, to see which operators it calls on which shapes.

Weights, and all that is computed from them, are fake tensors on the CPU. Tokens, positions and
masks stay real. Where a model decides by value, as a router does, it decides on random numbers.
"""

import copy
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import torch_internals
from ...torch_internals import FakeTensor, tree_leaves, tree_map_only

# A scan that is a Python loop over positions could take many minutes.
LIMIT_S = 60
# Their integer outputs are only for their own backward.
_BOOKKEEPING = re.compile("pool|dropout|attention|batch_norm|embedding_bag")
# These take no more than a shape from their input.
_FACTORY = re.compile("(zeros|ones|full)_like|new_(zeros|ones|full)")


@contextmanager
def hollowed(module: nn.Module) -> Iterator[nn.Module]:
    """A copy of `module`, whose parameters may be on the meta device, to call inside the block."""
    faking = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)
    with faking:
        fakes = {
            id(weight): nn.Parameter(
                torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad
            )
            for weight in module.parameters()
        }
    twin = copy.deepcopy(module, fakes)
    for part in twin.modules():
        # Some routers cast themselves in forward, which a fake parameter does not allow.
        vars(part)["to"] = lambda *_, part=part, **__: part
    with _RandomDecisions(), _AttendedKeys():
        yield twin


def attended_share(mask: Tensor) -> float:
    """The most keys that one query attends to, over those that any does.

    It is 1 for a causal mask and for padding, and less for a sliding window.
    """
    first = mask[(0,) * (mask.ndim - 2)]
    kept = first if first.dtype == torch.bool else first > torch.finfo(first.dtype).min / 2
    most, used = int(kept.count_nonzero(-1).max()), int(kept.any(0).count_nonzero())
    return most / used if used else 1.0


class _RandomDecisions(torch_internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator, self._deadline = torch.Generator(), time.monotonic() + LIMIT_S

    def _random_like(self, fake: Tensor) -> Tensor:
        real = torch.zeros(fake.shape, dtype=fake.dtype)
        return real.uniform_(generator=self._generator) if fake.is_floating_point() else real

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"the model calls more operators than fit in {LIMIT_S} s")
        if func.namespace == "prim" or not any(map(_is_fake, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if name == "_grouped_mm":
            # Only its real kernels take other dtypes.
            output = func(
                args[0].bfloat16().contiguous(), args[1].bfloat16().contiguous(), *args[2:]
            )
            return output.to(args[0].dtype)
        try:
            output = func(*args, **kwargs)
        except torch_internals.NEEDS_VALUES:
            pass
        else:
            fakes = filter(_is_fake, tree_leaves(output))
            decides = any(not (own.is_floating_point() or own.is_complex()) for own in fakes)
            if not _FACTORY.match(name) and (not decides or _BOOKKEEPING.search(name)):
                return output
        args, kwargs = tree_map_only(FakeTensor, self._random_like, (args, kwargs))
        return func(*args, **kwargs)


class _AttendedKeys(TorchFunctionMode):
    """Attention under a mask runs without it, on as many keys as a query attends to."""

    def __init__(self) -> None:
        super().__init__()
        # With each mask, which keeps its id from being used again.
        self._shares: dict[int, tuple[Tensor, float]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        named = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        if (mask := named.get("attn_mask")) is None or _is_fake(mask):
            return func(*args, **kwargs)
        if id(mask) not in self._shares:
            self._shares[id(mask)] = mask, attended_share(mask)
        keys = round(named["key"].shape[-2] * self._shares[id(mask)][1])
        key, value = (named[name][..., :keys, :] for name in ("key", "value"))
        return func(named["query"], key, value, enable_gqa=named.get("enable_gqa", False))


def _is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)
