"""Gated activations: gate(a) * b."""

import math
from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Unsupported, Variant
from .inputs import Maker, eager_and_compiled
from .packages import flashinfer_variant, liger, load, own_kernels, triton_variant
from .specs import GluSpec

Pair = Callable[[Tensor, Tensor], Tensor]
FLOPS_PER_ELEMENT = {"silu": 5, "gelu": 9, "relu": 2}


def build(spec: GluSpec, request: OpRequest) -> Operator:
    make, silu = Maker(request), spec.gate == "silu"
    gate = partial(F.gelu, approximate="tanh") if spec.gate == "gelu" else getattr(F, spec.gate)
    *rows, width = make.shape
    shapes = [(*rows, 2 * width)] if spec.packed else [make.shape] * 2
    args = [make.normal(*shape) for shape in shapes]

    def adapted(function: Pair) -> Callable[..., Tensor]:
        return (lambda x: function(*x.chunk(2, dim=-1))) if spec.packed else function

    def by_triton() -> Variant:
        own = own_kernels("activations")
        return triton_variant(own.swiglu if silu else own.geglu, make.dtype)

    def by_liger() -> Variant:
        # Its backward writes the gradients over the inputs.
        function = liger().liger_swiglu if silu else liger().liger_geglu
        return Variant(adapted(function), consumes_inputs=True)

    def by_flaggems() -> Variant:
        gems = load("flaggems")
        return Variant(
            adapted(gems.silu_and_mul if silu else partial(gems.gelu_and_mul, approximate="tanh"))
        )

    def by_flashinfer() -> Variant:
        if not spec.packed or width % 8:
            raise Unsupported("FlashInfer needs op.packed=true and a width that is a multiple of 8")
        api = load("flashinfer")
        return flashinfer_variant(api.silu_and_mul if silu else api.gelu_tanh_and_mul, make.dtype)

    others = {"liger": by_liger, "flaggems": by_flaggems, "flashinfer": by_flashinfer}
    return Operator(
        variants=eager_and_compiled(adapted(lambda a, b: gate(a) * b), triton=by_triton, **others),
        inputs=Batch(tuple(args)),
        flops=Flops(FLOPS_PER_ELEMENT[spec.gate] * math.prod(make.shape), None),
    )
