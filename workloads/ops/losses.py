"""Losses."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Variant
from .inputs import Maker, eager_and_compiled, matmul_flops
from .packages import liger, load, own_kernels, triton_variant, under_flaggems
from .specs import LossSpec


def build(spec: LossSpec, request: OpRequest) -> Operator:
    builders = {
        "cross_entropy": _cross_entropy,
        "linear_cross_entropy": _linear_cross_entropy,
        "margin_ranking_loss": _margin_ranking,
    }
    return builders[spec.kind](Maker(request))


def _cross_entropy(make: Maker) -> Operator:
    tokens, vocabulary = make.shape
    # Flat logits have much the same loss whatever they are, which a constant would pass for.
    logits, targets = make.normal(tokens, vocabulary, std=3.0), make.indices(tokens, vocabulary)
    if not make.meta:
        logits[::2].scatter_(1, targets[::2, None], 10)

    def by_triton(early: bool) -> Variant:
        loss = partial(own_kernels("entropy").cross_entropy, gradient_in_forward=early)
        return triton_variant(loss, make.dtype, gradients_in_forward=early)

    return Operator(
        variants=eager_and_compiled(F.cross_entropy)
        | {
            "triton": partial(by_triton, early=True),
            "triton_late": partial(by_triton, early=False),
            "liger": lambda: Variant(
                liger().liger_cross_entropy, consumes_inputs=True, gradients_in_forward=True
            ),
            "flaggems": lambda: Variant(load("flaggems").cross_entropy_loss),
        },
        inputs=Batch((logits, targets)),
        flops=Flops(4 * tokens * vocabulary, None),
    )


def _linear_cross_entropy(make: Maker) -> Operator:
    tokens, width, vocabulary = make.shape

    def loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), targets)

    def by_triton(**options: bool) -> Variant:
        fused = partial(own_kernels("linear_entropy").linear_cross_entropy, **options)
        return triton_variant(fused, make.dtype, gradients_in_forward=True)

    def by_liger() -> Variant:
        return Variant(liger().liger_fused_linear_cross_entropy, gradients_in_forward=True)

    x, weight = make.normal(tokens, width, std=3.0), make.weight(vocabulary, width)
    by_fp32 = partial(by_triton, fp32_accumulation=True)
    return Operator(
        variants=eager_and_compiled(loss, triton=by_triton, triton_fp32=by_fp32, liger=by_liger),
        inputs=Batch((x, weight, make.indices(tokens, vocabulary))),
        flops=matmul_flops(2 * tokens * width * vocabulary),
        matrix_dtype=make.dtype_name,
    )


def _margin_ranking(make: Maker) -> Operator:
    first, second = make.normal(*make.shape), make.normal(*make.shape)
    signs = torch.sign(make.normal(*make.shape))
    loss = F.margin_ranking_loss

    def by_flaggems() -> Variant:
        return replace(under_flaggems(loss, "margin_ranking_loss"), differentiable=False)

    return Operator(
        variants=eager_and_compiled(loss, flaggems=by_flaggems),
        inputs=Batch((first, second, signs)),
        differentiable=(0, 1),
        fixed=(2,),
        flops=Flops(4 * first.numel(), None),
    )
