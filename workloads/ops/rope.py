"""Rotary position embedding of queries and keys, in Llama's half-split form."""

import torch
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Variant
from .inputs import Maker, eager_and_compiled
from .packages import flashinfer_variant, liger, load, own_kernels, triton_variant
from .specs import RopeSpec

THETA = 10_000.0


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    return rotated(q), rotated(k)


def build(spec: RopeSpec, request: OpRequest) -> Operator:
    make = Maker(request)
    rows, heads, length, size = make.shape
    # As a projection leaves them: tokens first in memory, heads first in the shape.
    q, k = (
        make.normal(rows, length, n, size).transpose(1, 2) for n in (heads, spec.kv_heads or heads)
    )
    positions = torch.arange(length, device=make.device)
    speeds = THETA ** -(torch.arange(0, size, 2, device=make.device) / size)
    angles = torch.outer(positions, speeds).repeat(1, 2)

    def by_triton() -> Variant:
        return triton_variant(own_kernels("rotary").rope, make.dtype)

    def by_liger() -> Variant:
        rope = liger().liger_rope
        return Variant(lambda q, k, c, s: rope(q, k, c[None], s[None]), consumes_inputs=True)

    def by_flashinfer() -> Variant:
        rope, ids = load("flashinfer").apply_rope_pos_ids, positions.repeat(rows).int()

        def call(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
            flat = (x.transpose(1, 2).flatten(0, 1) for x in (q, k))
            rotated = rope(*flat, ids, rope_theta=THETA)
            return tuple(x.unflatten(0, (rows, length)).transpose(1, 2) for x in rotated)

        return flashinfer_variant(call, make.dtype)

    return Operator(
        variants=eager_and_compiled(rotate)
        | {"triton": by_triton, "liger": by_liger, "flashinfer": by_flashinfer},
        inputs=Batch((q, k, angles.cos().to(make.dtype), angles.sin().to(make.dtype))),
        differentiable=(0, 1),
        fixed=(2, 3),
        flops=Flops(3 * (q.numel() + k.numel()), 3 * (q.numel() + k.numel())),
    )
