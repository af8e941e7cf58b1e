"""An operator from the user's own file, or from callables in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch

from ..base import Batch, Flops, WorkloadError
from ..usercalls import as_batch, call_with_named, placed, seed_everything, tensors_in
from ..userfiles import load_function, locate
from .base import Operator, OpRequest, Shape, Variant
from .inputs import compiled
from .specs import FileOpSpec

DECLARED = ("flops", "bytes", "fixed", "compute_dtype")


def build(spec: FileOpSpec, request: OpRequest) -> Operator:
    name, make = locate(spec.path)[1], load_function(spec.path)
    seed_everything(request.seed)
    offered = {"device": request.device, "dtype": request.dtype, "shape": request.shape}
    made, named = call_with_named(make, offered)
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        raise WorkloadError(f"{name}() must return (function, args), not {type(made).__name__}")
    work = made[2] if len(made) == 3 else {}
    if not isinstance(work, Mapping) or not work.keys() <= set(DECLARED):
        raise WorkloadError(f"The third result of {name}() is a dict of {', '.join(DECLARED)}")
    # A function that takes `dtype` has made its own choices.
    dtype = None if "dtype" in named else request.dtype
    inputs = placed(as_batch(made[1], name), request.device, dtype)
    computed = work.get("compute_dtype")
    if computed not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise WorkloadError("compute_dtype is torch.bfloat16, torch.float16 or torch.float32")
    declared = work.get("flops"), work.get("bytes"), work.get("fixed", ())
    return replace(from_callables(made[0], inputs, *declared), compute_dtype=computed)


def from_callables(
    functions: Any, inputs: Batch, flops: int | None, moved: int | None, fixed: Sequence[int] = ()
) -> Operator:
    """`flops` and `moved` are those of forward. `compile` is the reference, compiled."""
    named = functions if isinstance(functions, Mapping) else {"eager": functions}
    variants = {
        str(name): function if isinstance(function, Variant) else Variant(function)
        for name, function in named.items()
    }
    if not variants or not all(callable(variant.function) for variant in variants.values()):
        raise WorkloadError("An operator is a function, or a dict of names and functions")
    if len({name.lower() for name in variants}) < len(variants):
        raise WorkloadError(f"Two variants differ only in letter case: {', '.join(variants)}")
    if not all(n is None or (isinstance(n, int | float) and 0 < n < inf) for n in (flops, moved)):
        raise WorkloadError("flops and bytes are numbers above 0")
    return Operator(
        variants={name: partial(variants.__getitem__, name) for name in variants},
        inputs=inputs,
        flops=None if flops is None else Flops(int(flops), None),
        # The highest peak that the FLOPs could be compared with.
        matrix_dtype="auto",
        forward_bytes=None if moved is None else int(moved),
        bytes_known=moved is not None,
        fixed=tuple(fixed),
        from_user=True,
        on_request={"compile": lambda: compiled(next(iter(variants.values())))},
    )


def describe_inputs(inputs: Batch) -> tuple[Shape | None, str]:
    """The shape and dtype of the first floating tensor, or else of the first tensor."""
    first = min(tensors_in(inputs), key=lambda tensor: not tensor.is_floating_point(), default=None)
    if first is None:
        return None, "none"
    return tuple(first.shape), str(first.dtype).removeprefix("torch.")
