"""GPT-2 as a plain single-device module."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Model, Request, Structure
from ..seeds import derive_seed
from .specs import Gpt2Spec
from .tokens import token_batches


class Attention(nn.Module):
    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.dropout = spec.dropout
        self.qkv = nn.Linear(spec.width, 3 * spec.width, bias=spec.bias)
        self.project = nn.Linear(spec.width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        q, k, v = (
            part.view(rows, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(x).split(width, dim=2)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.project(mixed.transpose(1, 2).reshape(rows, length, width))


class Mlp(nn.Module):
    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.expand = nn.Linear(spec.width, 4 * spec.width, bias=spec.bias)
        self.project = nn.Linear(4 * spec.width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(F.gelu(self.expand(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(spec.width, bias=spec.bias)
        self.attention = Attention(spec)
        self.mlp_norm = nn.LayerNorm(spec.width, bias=spec.bias)
        self.mlp = Mlp(spec)
        self.drop = nn.Dropout(spec.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.attention_norm(x)))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class Gpt2(nn.Module):
    """Maps tokens and targets to the mean cross entropy."""

    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.tokens = nn.Embedding(spec.vocab_size, spec.width)
        self.positions = nn.Embedding(spec.max_seq_len, spec.width)
        self.drop = nn.Dropout(spec.dropout)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.layers))
        self.norm = nn.LayerNorm(spec.width, bias=spec.bias)
        self.head = nn.Linear(spec.width, spec.vocab_size, bias=False)
        self.head.weight = self.tokens.weight

    # FSDP's hooks break the graph inside the loop, so torch.compile gives up on this frame. It
    # still compiles the frames called from it, which is why `embed` and `loss` are methods.
    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.loss(x, targets)

    def embed(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.drop(self.tokens(tokens) + self.positions(positions))

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.norm(x))
        # A mean in bfloat16 would move in steps of 0.06, so only the terms are left in it.
        terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return terms.float().mean()


def initialise(spec: Gpt2Spec, seed: int, name: str, tensor: Tensor) -> None:
    """Fills the parameter called `name` as GPT-2 does, from a seed of its own."""
    if name.endswith("bias"):
        tensor.zero_()
    elif name.endswith("norm.weight"):
        tensor.fill_(1.0)
    else:
        depth = 2 * spec.layers if name.endswith("project.weight") else 1
        generator = torch.Generator(tensor.device).manual_seed(derive_seed(seed, name))
        tensor.normal_(std=0.02 / math.sqrt(depth), generator=generator)


def build(spec: Gpt2Spec, request: Request) -> Model:
    """The model on the meta device, with this rank's share of the global batch."""
    assert request.batch_size is not None and request.seq_len is not None
    with torch.device("meta"):
        module = Gpt2(spec).to(request.dtype)
    return Model(
        module=module,
        batches=token_batches(request, spec.vocab_size),
        structure=Structure(blocks=tuple(module.blocks)),
        rows=request.batch_size,
        seq_len=request.seq_len,
        flops=spec.flops(request.batch_size, request.seq_len),
        initialise=partial(initialise, spec, request.seed),
    )
