"""Puts the project's kernels into the built-in transformers, and into any model's norms."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.dtensors import local
from ..parallel.strategies import Sharded, layout_of, strategy_of
from ..results.case import Case
from ..settings.training import PRECISIONS
from ..workloads.kernels import activations, heads, normed_heads, norms, rotary
from ..workloads.kernels.attention import attend, is_faster, rope_and_attend
from ..workloads.kernels.launching import FLOATS, computed_in
from ..workloads.kernels.linear_entropy import linear_cross_entropy, with_cast_weight
from ..workloads.kernels.lookup import tied_lookup
from ..workloads.models import decoder, gpt2, mlps
from .triton_layers import Weights, block_norm, follow_attention, gated_mlp, in_fp8, run_with

BLOCKS = (gpt2.Block, decoder.Block)
# The residual stream, or else its terms before they are added: the stream so far, the last
# branch, and the bias that the branch still lacks. The next norm adds them.
Stream = Tensor | tuple[Tensor, Tensor, Tensor | None]


class Fuser:
    def __init__(self, kernels: Collection[str], case: Case, coalesces: bool = False) -> None:
        self._kernels, self._replaced = kernels, Counter[str]()
        self._device = "cuda" if case.device == "cuda" else "cpu"
        strategy = strategy_of(case)
        casts = PRECISIONS[case.precision].autocast and not strategy.gathered_dtype
        # A layer by itself gains only where its weight or its gradient is cast.
        self._casts = "linear" in kernels and bool(casts or coalesces)
        # Under tensor parallelism, a bias is added once the ranks' outputs are summed.
        self._moves_biases = "linear" in kernels and layout_of(case).tensor == 1
        # A checkpoint would keep both terms, and a stage of a pipeline hands on one tensor.
        self.carries = case.checkpointing in (None, "none") and layout_of(case).pipeline == 1
        # Otherwise the embedding and the head may be on different ranks, or gathered apart.
        self._ties = not isinstance(strategy, Sharded)
        # All that the patched layers multiply by.
        self.weights: list[Weights] = []

    def apply(self, root: nn.Module) -> Counter[str]:
        """Returns how many places each kind of kernel has taken."""
        whole, inner = isinstance(root, gpt2.Gpt2 | decoder.Decoder), block_norm(root)
        for module in root.modules():
            if "norm" in self._kernels and _is_plain_norm(module):
                widens = _autocast_widens(isinstance(module, nn.LayerNorm), self._device)
                run_with(module, partial(_normalise, module, widens, inner))
                self._replaced["norm"] += 1
        for module in root.modules():
            if isinstance(module, BLOCKS):
                self._block(module, carries=whole and self.carries)
            elif isinstance(module, gpt2.Attention | decoder.Attention):
                self._attention(module)
            elif isinstance(module, gpt2.Mlp | mlps.Plain | mlps.Gated | mlps.Experts):
                self._mlp(module)
            elif isinstance(module, gpt2.Gpt2 | decoder.Decoder) and hasattr(module, "head"):
                self._loss(module, ties=whole and self._ties)
        return self._replaced

    def _set(self, kind: str, module: nn.Module, name: str, function: Any) -> None:
        vars(module)[name] = function
        self._replaced.update([kind] if kind in self._kernels else [])

    def _weights(self, *layers: nn.Module, takes_gradient: bool = True) -> Weights:
        self.weights.append(Weights(layers, takes_gradient))
        return self.weights[-1]

    def _joins(self, *layers: nn.Module) -> bool:
        return "linear" in self._kernels or in_fp8(*layers)

    def _block(self, block: Any, carries: bool) -> None:
        if "forward" not in vars(block.attention_norm) or getattr(block, "parallel", False):
            return
        # The layers whose bias, and so its gradient, is left to the next norm.
        movable = self._moves_biases and block.drop.p == 0
        ends = [
            layer if movable and followed and getattr(layer, "bias", None) is not None else None
            for layer, followed in ((block.attention.project, True), (block.mlp.project, carries))
        ]
        for end in filter(None, ends):
            self._set("linear", end, "forward", partial(self._weights(end).linear, bias=None))

        drop = block.drop if block.drop.p else lambda x: x

        def forward(x: Stream, *context: Tensor) -> Stream:
            normal, x = block.attention_norm(x, with_sum=True)
            branch = drop(block.attention(normal, *context))
            shift = None if ends[0] is None else ends[0].bias
            normal, x = block.mlp_norm((x, branch, shift), with_sum=True)
            branch = drop(block.mlp(normal))
            if not carries:
                return x + branch
            # A copy, since FSDP frees this block's weights before the next block runs.
            return x, branch, None if ends[1] is None else ends[1].bias.clone()

        self._set("", block, "forward", forward)

    def _attention(self, attention: Any) -> None:
        rotates = "rope" in self._kernels and isinstance(attention, decoder.Attention)
        if rotates:
            self._set("rope", attention, "apply_rope", _rope)
        attends = "attention" in self._kernels and attention.dropout == 0
        attends = attends and is_faster(attention.head_size, self._device)
        if "linear" in self._kernels and hasattr(attention, "qkv"):
            weights = self._weights(attention.qkv)
            self._set("linear", attention, "split_heads", partial(_split_heads, attention, weights))
            if attends:
                self._set("attention", attention, "forward", partial(_attend, attention, weights))
        elif rotates and hasattr(attention, "query"):
            layers = attention.query, attention.key, attention.value
            fuses_norms = "norm" in self._kernels and attention.rotates_whole_heads
            if self._joins(*layers) and (fuses_norms or not attention.normalises):
                weights = self._weights(*layers)
                self._set("linear", attention, "qkv_rope", partial(_qkv_rope, attention, weights))
                # Qwen3's norms stand between the projection and RoPE, which our attention fuses.
                if attends and attention.rotates_whole_heads and not attention.normalises:
                    forward = partial(_rope_and_attend, attention, weights)
                    self._set("attention", attention, "forward", forward)
        follow_attention(getattr(attention, "project", None))
        self._cast_cheaply(attention, "project")

    def _mlp(self, mlp: Any) -> None:
        gated = isinstance(mlp, mlps.Gated | mlps.Experts)
        kind = "gelu" if isinstance(mlp, mlps.Plain) else "gelu_tanh"
        kind = "silu" if gated and not getattr(mlp, "gelu", False) else kind
        self._cast_cheaply(mlp, "project")
        if "activation" not in self._kernels:
            self._cast_cheaply(mlp, "gate", "expand")
            return
        self._set("activation", mlp, "activate", _activation(kind))
        if type(getattr(mlp, "expand", None)) is not nn.Linear:
            return
        if gated and self._joins(mlp.gate, mlp.expand):
            weights = self._weights(mlp.gate, mlp.expand)
            self._set("linear", mlp, "forward", lambda x: gated_mlp(weights, mlp.project, kind, x))
        elif not gated and "linear" in self._kernels:
            weights = self._weights(mlp.expand)
            self._set("linear", mlp, "forward", partial(_plain_mlp, mlp, weights, kind))

    def _cast_cheaply(self, owner: nn.Module, *names: str) -> None:
        for layer in (getattr(owner, name, None) for name in names) if self._casts else ():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                run_with(layer, partial(self._weights(layer)))
                self._replaced["linear"] += 1

    def _loss(self, model: Any, ties: bool) -> None:
        if "loss" not in self._kernels:
            return
        head, handed = self._weights(model.head, takes_gradient=False), dict[str, Tensor]()

        def look_up(tokens: Tensor) -> Tensor:
            rows, handed["weight"] = tied_lookup(tokens, model.head.weight)
            return rows

        def loss(x: Stream, targets: Tensor) -> Tensor:
            x, weight = model.norm(x), handed.pop("weight", model.head.weight)
            if head.copy is None:
                return linear_cross_entropy(x, weight, targets)
            return with_cast_weight(x, weight, head.copy, targets)

        self._set("loss", model, "loss", loss)
        if ties and model.head.weight is model.tokens.weight:
            self._set("", model.tokens, "forward", look_up)


def _is_plain_norm(module: Any) -> bool:
    if type(module) not in (nn.RMSNorm, nn.LayerNorm) or len(module.normalized_shape) > 1:
        return False
    floats = all(weight.dtype in FLOATS for weight in module.parameters())
    return floats and module.normalized_shape[0] <= norms.MAX_WIDTH


def _autocast_widens(centred: bool, device: str) -> bool:
    """Whether torch's norm then gives float32, which depends on the device and the release."""
    norm = F.layer_norm if centred else F.rms_norm
    with torch.autocast(device, torch.float16):
        return norm(torch.ones(1, dtype=torch.float16, device=device), [1]).dtype == torch.float32


def _normalise(module: Any, widens: bool, inner: Any, input: Stream, with_sum: bool = False) -> Any:
    """Inside a built-in transformer a matmul follows, so the result is cast for it here."""
    residual, x, shift = input if isinstance(input, tuple) else (None, input, None)
    bias, centred = local(getattr(module, "bias", None)), isinstance(module, nn.LayerNorm)
    stream = x if residual is None else residual
    dtype = computed_in(stream) if with_sum or residual is not None else None
    if dtype is None and widens and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    norm = inner if with_sum else norms.norm
    both = norm(x, residual, shift, local(module.weight), bias, module.eps, centred, dtype)
    return both if with_sum else both[0]


def _activation(kind: str) -> Callable[..., Tensor]:
    return lambda x, value=None: activations.activation(x, value, None, kind, False)


def _plain_mlp(mlp: Any, weights: Weights, kind: str, x: Tensor) -> Tensor:
    hidden = weights.linear(x, None)
    return mlp.project(activations.activation(hidden, None, local(mlp.expand.bias), kind, False))


def _qkv(attention: Any, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor | None, int]:
    """The projection, the bias whose gradient is left to the next kernel, and the heads."""
    bias = local(attention.qkv.bias)
    joined = weights.linear(x, None if bias is None else bias.detach())
    return joined, bias, joined.shape[-1] // 3 // attention.head_size


def _split_heads(attention: Any, weights: Weights, x: Tensor) -> tuple[Tensor, ...]:
    return heads.split_heads(*_qkv(attention, weights, x), attention.head_size)


def _attend(attention: Any, weights: Weights, x: Tensor) -> Tensor:
    return attention.project(attend(*_qkv(attention, weights, x)))


def _rope_and_attend(
    attention: Any, weights: Weights, x: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    joined = weights(x)
    return attention.project(rope_and_attend(joined, cos, sin, _query_heads(attention, joined)))


def _query_heads(attention: Any, joined: Tensor) -> int:
    """Of this rank."""
    queries, keys = attention.query.out_features, attention.key.out_features
    return joined.shape[-1] * queries // (queries + 2 * keys) // attention.head_size


def _both_halves(angles: Tensor) -> Tensor:
    return angles[:, None].expand(-1, 2, -1)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotary.apply_rope(q, k, _both_halves(cos), _both_halves(sin), False)


def _qkv_rope(
    attention: Any, weights: Weights, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    joined, size = weights(x), attention.head_size
    count, angles = _query_heads(attention, joined), (_both_halves(cos), _both_halves(sin))
    if not attention.normalises:
        return heads.split_and_rope(joined, *angles, count, size)
    gains = local(attention.query_rms.weight), local(attention.key_rms.weight)
    return normed_heads.split_norm_and_rope(joined, *gains, *angles, count, attention.key_rms.eps)
