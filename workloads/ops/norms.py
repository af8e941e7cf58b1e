"""Layer, RMS, batch and group norm, each with its affine weights, and the first two of a sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Unsupported, Variant
from .inputs import Maker, eager_and_compiled
from .packages import flashinfer_variant, liger, load, own_kernels, triton_variant, under_flaggems
from .specs import NormSpec


def build(spec: NormSpec, request: OpRequest) -> Operator:
    make, kind, eps, groups = Maker(request), spec.kind, spec.eps, spec.groups
    width = make.shape[1] if kind in ("batch_norm", "group_norm") else make.shape[-1]
    added, centred = kind.startswith("add_"), not kind.endswith("rms_norm")
    args = [make.normal(*make.shape) for _ in range(1 + added)]
    args.append(make.normal(width, mean=1.0, std=0.25))
    if centred:
        args.append(make.normal(width, std=0.25))
    # BatchNorm's running statistics: written by each call, and of no effect on its result.
    dtypes = (make.dtype, torch.float32, torch.float64) if kind == "batch_norm" else ()
    ones = partial(torch.ones, width, device=make.device)
    running = {dtype: (ones(dtype=dtype), ones(dtype=dtype)) for dtype in dtypes}
    functions: dict[str, Callable[..., Any]] = {
        "layer_norm": lambda x, w, b: F.layer_norm(x, (width,), w, b, eps),
        "rms_norm": lambda x, w: F.rms_norm(x, (width,), w, eps),
        "batch_norm": lambda x, w, b: F.batch_norm(x, *running[x.dtype], w, b, True, eps=eps),
        "group_norm": lambda x, w, b: F.group_norm(x, groups, w, b, eps),
    }

    def of_sum(x: Tensor, residual: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functions[kind.removeprefix("add_")](total, *weights), total

    def by_triton() -> Variant:
        own = own_kernels("norms")
        if width > own.MAX_WIDTH:
            raise Unsupported(f"it takes widths up to {own.MAX_WIDTH}")
        return triton_variant(partial(getattr(own, kind), eps=eps), make.dtype)

    def by_liger() -> Variant:
        api = liger()
        if kind == "add_rms_norm":
            return Variant(partial(api.liger_fused_add_rms_norm, eps=eps, in_place=False))
        if kind == "rms_norm":
            return Variant(lambda x, w: api.liger_rms_norm(x, w, eps, in_place=False))
        if kind == "layer_norm":
            return Variant(lambda x, w, b: api.liger_layer_norm(x, w, b, eps))
        return Variant(lambda x, w, b: api.liger_group_norm(x, w, b, width, groups, eps))

    def by_flaggems() -> Variant:
        if kind != "rms_norm":
            return under_flaggems(functions[kind], kind)
        rms_norm = load("flaggems").rms_norm
        return Variant(lambda x, w: rms_norm(x, (width,), w, eps))

    def by_flashinfer() -> Variant:
        rmsnorm = load("flashinfer").rmsnorm
        return flashinfer_variant(
            lambda x, w: rmsnorm(x.view(-1, width), w, eps).view(x.shape), make.dtype
        )

    others = {"liger": by_liger, "flaggems": by_flaggems, "flashinfer": by_flashinfer}
    return Operator(
        variants=eager_and_compiled(
            of_sum if added else functions[kind], triton=by_triton, **others
        ),
        inputs=Batch(tuple(args)),
        flops=Flops((4 + 3 * centred + added) * args[0].numel(), None),
    )
