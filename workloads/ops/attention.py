"""Scaled dot-product attention, on each of torch's back ends."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..base import Batch, Flops
from ..formulas import attended_pairs
from .base import Managed, Operator, OpRequest, Unsupported, Variant
from .inputs import Maker, compiled, eager_and_compiled
from .packages import flashinfer_variant, load
from .specs import AttentionSpec

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def build(spec: AttentionSpec, request: OpRequest) -> Operator:
    make = Maker(request)
    rows, heads, *sequence, size = make.shape
    queries, keys = (1, *sequence) if spec.kind == "decode" else sequence
    causal, kv_heads = spec.causal and spec.kind != "decode", spec.kv_heads or heads
    v_size, grouped = spec.v_head_dim or size, kv_heads != heads
    kv_dtype, out_dtype = (
        getattr(torch, name or make.dtype_name) for name in (spec.kv_dtype, spec.out_dtype)
    )
    q = make.normal(rows, heads, queries, size)
    k, v = (make.normal(rows, kv_heads, keys, last).to(kv_dtype) for last in (size, v_size))

    lengths = [keys] * rows
    if spec.varied_lengths:
        lengths = [max(1, keys - 3 * keys * row // (4 * max(1, rows - 1))) for row in range(rows)]
    limits = torch.tensor(lengths, device=make.device)

    def visible(row: Any, head: Any, query: Any, key: Any) -> Any:
        inside = key < limits[row]
        return inside & (key <= query) if causal else inside

    mask = None
    if spec.varied_lengths:
        row, query, key = (torch.arange(n, device=make.device) for n in (rows, queries, keys))
        mask = visible(row.view(-1, 1, 1, 1), None, query.view(-1, 1), key)
    options: dict[str, Any] = {"attn_mask": mask, "is_causal": causal and mask is None}

    def with_casts(attend: Callable[..., Any]) -> Callable[..., Tensor]:
        return lambda q, k, v: attend(q, k.to(q.dtype), v.to(q.dtype)).to(out_dtype)

    sdpa = with_casts(partial(F.scaled_dot_product_attention, **options, enable_gqa=grouped))

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # With the heads repeated, float32 has a kernel that never holds all the scores.
        k, v = (part.to(q.dtype).repeat_interleave(heads // kv_heads, dim=1) for part in (k, v))
        return F.scaled_dot_product_attention(q, k, v, **options)

    def flex() -> Variant:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        if min(size, v_size) < 16:
            raise Unsupported("FlexAttention needs a head size of 16 or more")
        blocks = None
        if causal or spec.varied_lengths:
            blocks = create_block_mask(visible, rows, None, queries, keys, device=make.device)
        plain = Variant(with_casts(partial(flex_attention, block_mask=blocks, enable_gqa=grouped)))
        return replace(compiled(plain), differentiable=make.device.type == "cuda")

    def by_flashinfer() -> Variant:
        api = load("flashinfer")
        if rows > 1 or size not in (64, 128, 256) or v_size != size or (causal and queries != keys):
            raise Unsupported("FlashInfer needs B=1, D of 64, 128 or 256, and Sq=Skv if causal")

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if queries == 1:
                out = api.single_decode_with_kv_cache(
                    q[0, :, 0], k[0], v[0], "HND", use_tensor_cores=grouped
                )
                return out[None, :, None].to(out_dtype)
            # As views with tokens first: its Hopper kernel takes its sizes as if they were.
            q, k, v = (part[0].transpose(0, 1) for part in (q, k, v))
            out = api.single_prefill_with_kv_cache(q, k, v, causal=causal)
            return out.transpose(0, 1)[None].to(out_dtype)

        return flashinfer_variant(attend, make.dtype)

    pairs = heads * sum(attended_pairs(queries, length, causal) for length in lengths)
    forward = 2 * pairs * (size + v_size)
    read_keys = sum(min(length, queries) if causal else length for length in lengths)
    return Operator(
        variants=eager_and_compiled(sdpa)
        | {name: partial(_on_backend, sdpa, backend) for name, backend in BACKENDS.items()}
        | {"flex": flex, "flashinfer": by_flashinfer},
        inputs=Batch((q, k, v)),
        differentiable=None if spec.differentiable else (),
        flops=Flops(forward, 2 * forward),
        matrix_dtype=make.dtype_name,
        forward_bytes=q.nbytes
        + read_keys * kv_heads * (size + v_size) * kv_dtype.itemsize
        + rows * heads * queries * v_size * out_dtype.itemsize,
        exact=exact,
    )


def _on_backend(function: Callable[..., Tensor], backend: SDPBackend) -> Variant:
    return Managed(function, context=partial(sdpa_kernel, backend))
