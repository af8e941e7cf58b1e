"""GPT-2 as a plain single-device module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import BuildRequest, Model, Splits
from .language import mean_cross_entropy
from .parts import DENSE_ROLES, ROLES, Piece, as_model
from .specs import Gpt2Spec


class Attention(nn.Module):
    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.head_size = spec.width // spec.heads
        self.dropout = spec.dropout
        self.qkv = nn.Linear(spec.width, 3 * spec.width, bias=spec.bias)
        self.project = nn.Linear(spec.width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.attend(*self.split_heads(x)).transpose(1, 2).flatten(2))

    def split_heads(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = self.qkv(x).chunk(3, dim=2)
        return tuple(part.unflatten(2, (-1, self.head_size)).transpose(1, 2) for part in parts)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)


class Mlp(nn.Module):
    def __init__(self, spec: Gpt2Spec) -> None:
        super().__init__()
        self.expand = nn.Linear(spec.width, 4 * spec.width, bias=spec.bias)
        self.project = nn.Linear(4 * spec.width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.activate(self.expand(x)))

    def activate(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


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
        return self.drop(self.tokens(tokens) + self.positions(self.place(tokens)))

    def place(self, tokens: Tensor) -> Tensor:
        """The positions of the tokens. A rank that has part of a sequence replaces this."""
        return torch.arange(tokens.shape[1], device=tokens.device)

    def context(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """What every block gets beside the residual stream."""
        return ()

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(self.head(self.norm(x)), targets)


def build(spec: Gpt2Spec, request: BuildRequest) -> Model:
    """The model or its part on the meta device, with this rank's share of the global batch."""
    with torch.device("meta"):
        module = Gpt2(spec).to(request.dtype)
    pieces = {
        "qkv_rope": Piece("blocks.0.attention", "split_heads", ("qkv",)),
        "activation": Piece("blocks.0.mlp", "activate", widths=(4 * spec.width,)),
        "sdpa": Piece("blocks.0.attention", "attend", heads=(spec.heads,) * 3),
    }
    roles = ROLES | DENSE_ROLES | {"positions": "positions", "*.qkv": "columns"}
    splits = Splits(roles, entry=("tokens", "positions", "drop"), fused={"qkv": 3})
    return as_model(module, spec, request, pieces, splits)
