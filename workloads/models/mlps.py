"""The decoder's kinds of MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .specs import DecoderSpec


class Gated(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.gelu = spec.mlp == "geglu"
        self.gate = nn.Linear(spec.width, spec.mlp_width, bias=spec.bias)
        self.expand = nn.Linear(spec.width, spec.mlp_width, bias=spec.bias)
        self.project = nn.Linear(spec.mlp_width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.activate(self.gate(x), self.expand(x)))

    def activate(self, gate: Tensor, value: Tensor) -> Tensor:
        return (F.gelu(gate, approximate="tanh") if self.gelu else F.silu(gate)) * value


class Plain(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.expand = nn.Linear(spec.width, spec.mlp_width, bias=spec.bias)
        self.project = nn.Linear(spec.mlp_width, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.activate(self.expand(x)))

    def activate(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class Grouped(nn.Module):
    """One linear layer for each expert, in one weight, so that every step gives it a gradient."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def forward(self, x: Tensor, sizes: Tensor | list[int]) -> Tensor:
        """The rows are sorted by expert. A tensor holds where each one's end, a list how many."""
        if isinstance(sizes, Tensor):
            return F.grouped_mm(x.bfloat16(), self.weight.bfloat16().mT, offs=sizes)
        return torch.cat([F.linear(*own) for own in zip(x.split(sizes), self.weight, strict=True)])


class Experts(nn.Module):
    """Mixtral's routing: no token is dropped, and there is no balancing loss."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.experts, self.top_k = spec.experts, spec.top_k
        self.balanced = spec.routing == "balanced"
        # If it is set, each forward leaves there how many tokens every expert got.
        self.load: Tensor | None = None
        self.aligned = spec.width % 8 == spec.mlp_width % 8 == 0
        self.router = nn.Linear(spec.width, spec.experts, bias=False)
        self.gate = Grouped(spec.experts, spec.width, spec.mlp_width)
        self.expand = Grouped(spec.experts, spec.width, spec.mlp_width)
        self.project = Grouped(spec.experts, spec.mlp_width, spec.width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores = self.router(tokens)
        chances = scores.float().softmax(-1)
        shares, chosen = chances.topk(self.top_k)
        if self.balanced:
            chosen = torch.arange(chosen.numel(), device=x.device).view_as(chosen) % self.experts
            shares = chances.gather(1, chosen)
        owners, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(self.experts, device=x.device)
        counts = (owners[:, None] == numbers).sum(0)
        if self.load is not None:
            self.load.copy_(counts)
        outputs = self.compute(tokens.to(scores.dtype)[order // self.top_k], counts)
        outputs = outputs[order.argsort()].unflatten(0, (-1, self.top_k))
        weights = (shares / shares.sum(-1, keepdim=True)).to(outputs.dtype)
        return (outputs * weights[..., None]).sum(1, dtype=outputs.dtype).view_as(x)

    def compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert."""
        # Without torch's grouped matmul, the host has to wait for the counts.
        fused = rows.is_cuda and rows.dtype == torch.bfloat16 and self.aligned and len(rows) > 0
        sizes = counts.cumsum(0, dtype=torch.int32) if fused else counts.tolist()
        return self.project(self.activate(self.gate(rows, sizes), self.expand(rows, sizes)), sizes)

    def expert_layers(self) -> list[nn.Module]:
        return [self.gate, self.expand, self.project]

    def activate(self, gate: Tensor, value: Tensor) -> Tensor:
        return F.silu(gate) * value


def make_mlp(spec: DecoderSpec) -> nn.Module:
    return {"swiglu": Gated, "geglu": Gated, "neox": Plain, "moe": Experts}[spec.mlp](spec)
