"""Llama, Mistral, Gemma, Pythia and Mixtral as one plain single-device module."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import BuildRequest, Model, Splits
from .language import mean_cross_entropy
from .mlps import make_mlp
from .parts import DENSE_ROLES, ROLES, Piece, as_model
from .specs import DecoderSpec

Rotation = tuple[Tensor, Tensor]
# Llama 3.1 stretches wavelengths above this many positions, and blends those down to a quarter.
ORIGINAL_CONTEXT = 8192


def rotation(spec: DecoderSpec, positions: Tensor) -> Rotation:
    """The cosines and sines of each position, in float32."""
    steps = torch.arange(0, spec.rotated, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / spec.rope_theta ** (steps / spec.rotated)
    if spec.rope_stretch != 1:
        kept = ((ORIGINAL_CONTEXT * frequencies / (2 * math.pi) - 1) / 3).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / spec.rope_stretch)
    angles = positions[:, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*rotated, rest] if rest.shape[-1] else rotated, dim=-1)


def make_norm(spec: DecoderSpec) -> nn.Module:
    if spec.norm == "layer":
        return nn.LayerNorm(spec.width, spec.norm_eps, bias=spec.bias)
    return nn.RMSNorm(spec.width, spec.norm_eps)


class Attention(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.head_size, self.dropout = spec.head_size, spec.dropout
        self.rotates_whole_heads = spec.rotated == spec.head_size
        # For an executor whose attention knows no groups.
        self.repeats_heads = False
        inner = spec.heads * spec.head_size
        self.query = nn.Linear(spec.width, inner, bias=spec.bias)
        self.key = nn.Linear(spec.width, spec.kv_width, bias=spec.bias)
        self.value = nn.Linear(spec.width, spec.kv_width, bias=spec.bias)
        self.project = nn.Linear(inner, spec.width, bias=spec.bias)
        self.normalises = spec.qk_norm
        if spec.qk_norm:
            self.query_rms, self.key_rms = (nn.RMSNorm(spec.head_size, spec.norm_eps) for _ in "qk")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.project(self.attend(*self.qkv_rope(x, cos, sin)).transpose(1, 2).flatten(2))

    def qkv_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            linear(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        if self.normalises:
            q, k = self.query_rms(q).to(v.dtype), self.key_rms(k).to(v.dtype)
        return *self.apply_rope(q, k, cos, sin), v

    def apply_rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(q, cos, sin), rotate(k, cos, sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dropout, grouped = self.dropout if self.training else 0.0, q.shape[1] != k.shape[1]
        # On a GPU only the half-precision kernels take groups, and the fall-back is quadratic.
        if grouped and (self.repeats_heads or (q.is_cuda and q.dtype == torch.float32)):
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
            grouped = False
        groups = {"enable_gqa": True} if grouped else {}
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, **groups)


class Block(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.parallel = spec.parallel_block
        self.attention_norm = make_norm(spec)
        self.attention = Attention(spec)
        self.mlp_norm = make_norm(spec)
        self.mlp = make_mlp(spec)
        self.drop = nn.Dropout(spec.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        attended = x + self.drop(self.attention(self.attention_norm(x), cos, sin))
        return attended + self.drop(self.mlp(self.mlp_norm(x if self.parallel else attended)))


class Decoder(nn.Module):
    """Maps tokens and targets to the mean cross entropy."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.tokens = nn.Embedding(spec.vocab_size, spec.width)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.norm = make_norm(spec)
        self.head = nn.Linear(spec.width, spec.vocab_size, bias=False)
        if spec.tied:
            self.head.weight = self.tokens.weight

    # The pieces are methods for the same reason as GPT-2's.
    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x, context = self.embed(tokens), self.context(tokens)
        for block in self.blocks:
            x = block(x, *context)
        return self.loss(x, targets)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        return x * math.sqrt(self.spec.width) if self.spec.scale_embedding else x

    def place(self, tokens: Tensor) -> Tensor:
        """The positions of the tokens. A rank that has part of a sequence replaces this."""
        return torch.arange(tokens.shape[1], device=tokens.device)

    def context(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """What every block gets beside the residual stream."""
        return rotation(self.spec, self.place(tokens))

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(self.head(self.norm(x)), targets)


def build(spec: DecoderSpec, request: BuildRequest) -> Model:
    """The model or its part on the meta device, with this rank's share of the global batch."""
    with torch.device("meta"):
        module = Decoder(spec).to(request.dtype)
    kv_heads = spec.kv_heads or spec.heads
    hidden = spec.mlp_width * (spec.top_k if spec.mlp == "moe" else 1)
    pieces = {
        "qkv_rope": Piece(
            "blocks.0.attention", "qkv_rope", ("query", "key", "value", "query_rms", "key_rms")
        ),
        "activation": Piece(
            "blocks.0.mlp", "activate", widths=(hidden,) * (1 + (spec.mlp != "neox"))
        ),
        "sdpa": Piece("blocks.0.attention", "attend", heads=(spec.heads, kv_heads, kv_heads)),
    }
    roles = ROLES | dict.fromkeys(("*.query", "*.key", "*.value"), "columns") | {"*_rms": "whole"}
    # A rank routes its own part of the sequence.
    roles |= {"*.router": "whole"} if spec.mlp == "moe" else DENSE_ROLES
    return as_model(module, spec, request, pieces, Splits(roles, entry=("tokens",)))
