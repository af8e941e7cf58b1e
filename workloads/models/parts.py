"""A built-in transformer as a workload: the whole of it, or one piece at its own sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base import Batch, BuildRequest, Model, Splits, StageCosts, Staging, Structure, derive_seed
from .kv_cache import CachedDecoding
from .mlps import Experts
from .samples import fixed_batches, fresh_batches, tokens
from .specs import TransformerSpec
from .weights import initialise


@dataclass(frozen=True)
class Piece:
    """A method of the submodule at `path`, and those of its children that the method uses.

    It takes a tensor for each of `heads` or `widths`, or else the residual stream.
    """

    path: str
    method: str = "forward"
    children: tuple[str, ...] | None = ()
    heads: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()


Pieces = Mapping[str, Piece]
_WHOLE_MODULES = {
    "norm": "blocks.0.attention_norm",
    "attention": "blocks.0.attention",
    "mlp": "blocks.0.mlp",
}
# The roles in tensor parallelism of the names that all built-in transformers have.
ROLES = {
    "tokens": "tokens", "*norm": "whole", "*.attention": "gathers", "*.attention.project": "rows",
    "head": "head",
}  # fmt: skip
DENSE_ROLES = {
    "*.mlp": "gathers",
    "*.gate": "columns",
    "*.expand": "columns",
    "*.mlp.project": "rows",
}
_WITH_CONTEXT = ("attention", "qkv_rope", "block", "blocks")


class Method(nn.Module):
    def __init__(self, inner: nn.Module, method: str) -> None:
        super().__init__()
        self.inner, self.method = inner, method

    def forward(self, *args: Tensor) -> Any:
        return (self.inner if self.method == "forward" else getattr(self.inner, self.method))(*args)


class Stack(nn.Module):
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, *context)
        return x


class ModelStage(nn.Module):
    """Some blocks of `whole`, with what comes before or after all of them."""

    def __init__(self, whole: Any, splits: Splits, blocks: range, first: bool, last: bool) -> None:
        super().__init__()
        vars(self).update(whole=whole, first=first, last=last)
        self.blocks = nn.ModuleList(whole.blocks[number] for number in blocks)
        for name in splits.entry * first + splits.exit * last:
            self.add_module(name, getattr(whole, name))

    def forward(self: Any, x: Tensor, targets: Tensor) -> Tensor:
        context, x = self.whole.context(x), self.whole.embed(x) if self.first else x
        for block in self.blocks:
            x = block(x, *context)
        return self.whole.loss(x, targets) if self.last else x


class _Onward(torch.autograd.Function):
    """Stands for the rest of the model, at no cost: it hands back gradients that are at hand."""

    @staticmethod
    def forward(context: Any, gradients: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return outputs[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients


def as_model(
    whole: Any, spec: TransformerSpec, request: BuildRequest, own: Pieces, splits: Splits
) -> Model:
    """`own` describes the pieces that differ from family to family."""
    assert request.batch_size is not None and request.seq_len is not None
    batches, module, part = fixed_batches(request, tokens(spec.vocab_size)), whole, spec.part
    blocks = tuple(whole.blocks)[: {"whole": None, "blocks": None, "block": 1}.get(part, 0)]
    if part != "whole":
        pieces = {name: Piece(path, children=None) for name, path in _WHOLE_MODULES.items()}
        pieces["embedding"] = Piece("", "embed", splits.entry)
        pieces["loss"] = Piece("", "loss", splits.exit)
        piece = {**pieces, **own}.get(part)
        batches = tuple(_inputs(whole, spec, request, piece, b, n) for n, b in enumerate(batches))
        module = Stack(blocks) if piece is None else _cut_out(whole, piece)
    anatomy = spec.anatomy
    costs = partial(StageCosts.of, anatomy.block(request.seq_len), anatomy.head)
    staging = Staging(spec.width, costs, partial(ModelStage, whole, splits))
    mixtures = tuple(own for own in module.modules() if isinstance(own, Experts) and blocks)
    return Model(
        module=module,
        batches=batches,
        structure=Structure(blocks, splits, lambda: staging, mixtures),
        rows=request.batch_size,
        seq_len=request.seq_len,
        flops=spec.anatomy.flops(part, request.batch_size, request.seq_len),
        initialise=partial(initialise, request.seed, spec.layers),
        onward=None if part in ("whole", "loss") else _onward(request.seed),
        stream=fresh_batches(spec, request, tokens(spec.vocab_size)),
        decoding=partial(CachedDecoding, whole, spec) if part == "whole" else None,
        flops_at=partial(spec.anatomy.flops, part, request.batch_size),
    )


def _cut_out(whole: nn.Module, piece: Piece) -> nn.Module:
    inner = whole.get_submodule(piece.path)
    for name, _ in list(inner.named_children()):
        if piece.children is not None and name not in piece.children:
            delattr(inner, name)
    return Method(inner, piece.method)


def _inputs(
    whole: Any, spec: TransformerSpec, request: BuildRequest, piece: Any, batch: Batch, number: int
) -> Batch:
    tokens, targets = batch.args
    seed = derive_seed(request.seed, f"inputs {request.rank} {number}")
    generator = torch.Generator(request.device).manual_seed(seed)

    def random(dtype: torch.dtype | None, *shape: int) -> Tensor:
        size = (*tokens.shape, *shape)
        return torch.randn(size, generator=generator, device=request.device, dtype=dtype)

    if spec.part == "embedding":
        return Batch((tokens,))
    # These are the outputs of matmuls, so they have autocast's dtype.
    computed = request.compute_dtype or request.dtype
    if piece is not None and piece.heads:
        size = spec.anatomy.attention_width // spec.heads
        leaves = [random(computed, heads, size).transpose(1, 2) for heads in piece.heads]
    elif piece is not None and piece.widths:
        leaves = [random(computed, width) for width in piece.widths]
    else:
        leaves = [random(request.dtype, spec.width)]
    context = whole.context(tokens) if spec.part in _WITH_CONTEXT else ()
    others = (targets,) if spec.part == "loss" else context
    return Batch((*(leaf.requires_grad_() for leaf in leaves), *others))


def _onward(seed: int) -> Callable[[Any], Tensor | None]:
    gradients: list[Tensor] = []

    def onward(output: Any) -> Tensor | None:
        outputs = output if isinstance(output, tuple) else (output,)
        if not outputs[0].requires_grad:
            return None
        if not gradients:
            generator = torch.Generator(outputs[0].device).manual_seed(seed)
            for each in outputs:
                # The same values however an executor lays its outputs out in memory.
                values = each.new_empty(each.shape).normal_(0, 1e-3, generator=generator)
                gradients.append(torch.empty_like(each).copy_(values))
        return _Onward.apply(gradients, *outputs)

    return onward
