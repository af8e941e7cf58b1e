"""Layer, RMS, batch and group norm, each with its affine weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..base import Batch, Flops
from .base import Operator, OpRequest, Variant
from .inputs import Maker, eager_and_compiled
from .packages import flashinfer_variant, liger, load, under_flaggems
from .specs import NormSpec


def build(spec: NormSpec, request: OpRequest) -> Operator:
    make, kind, eps, groups = Maker(request), spec.kind, spec.eps, spec.groups
    width = make.shape[-1] if kind in ("layer_norm", "rms_norm") else make.shape[1]
    args = [make.normal(*make.shape), make.normal(width, mean=1.0, std=0.25)]
    if kind != "rms_norm":
        args.append(make.normal(width, std=0.25))
    # BatchNorm's running statistics: written by each call, and of no effect on its result.
    dtypes = (make.dtype, torch.float32, torch.float64) if kind == "batch_norm" else ()
    running = {d: [torch.ones(width, dtype=d, device=make.device) for _ in "mv"] for d in dtypes}
    functions: dict[str, Callable[..., Any]] = {
        "layer_norm": lambda x, w, b: F.layer_norm(x, (width,), w, b, eps),
        "rms_norm": lambda x, w: F.rms_norm(x, (width,), w, eps),
        "batch_norm": lambda x, w, b: F.batch_norm(
            x, running[x.dtype][0], running[x.dtype][1], w, b, True, eps=eps
        ),
        "group_norm": lambda x, w, b: F.group_norm(x, groups, w, b, eps),
    }

    def by_liger() -> Variant:
        api = liger()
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

    return Operator(
        variants=eager_and_compiled(functions[kind])
        | {"liger": by_liger, "flaggems": by_flaggems, "flashinfer": by_flashinfer},
        inputs=Batch(tuple(args)),
        flops=Flops((4 if kind == "rms_norm" else 7) * args[0].numel(), None),
    )
