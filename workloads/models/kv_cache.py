"""Generation for the built-in transformers, with a KV cache of one shape."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base import Batch, DecodeRequest
from .specs import TransformerSpec


class CachedDecoding:
    """It changes `model`, whose forward then gives the logits of the last position."""

    def __init__(self, model: Any, spec: TransformerSpec, request: DecodeRequest) -> None:
        self._length, self._caches = request.length, list[Tensor]()
        # On the device, so that a CUDA graph can advance it.
        self._position = position = torch.zeros((), dtype=torch.long, device=request.device)
        heads = (getattr(spec, "kv_heads", None) or spec.heads) // request.tensor_ranks
        for attention in (block.attention for block in model.blocks):
            shape = request.rows, heads, request.length, attention.head_size
            for name in ("keys", "values"):
                self._caches.append(torch.zeros(shape, dtype=request.dtype, device=request.device))
                attention.register_buffer(name, self._caches[-1], persistent=False)
            attention.register_buffer("position", position, persistent=False)
            attention.attend = partial(_attend, attention)
        first = model.blocks[0].attention
        model.place = lambda tokens: _places(first, tokens.shape[1])
        model.loss = lambda x, _: model.head(model.norm(x[:, -1:]))[:, 0]
        routed = getattr(spec, "mlp", None) == "moe"
        self.weight_bytes = None if routed else multiplied_bytes([model])

    def prefill(self, call: Callable[..., Any], prompt: Batch) -> Tensor:
        self._position.zero_()
        return self.decode(call, prompt.args[0])

    def decode(self, call: Callable[..., Any], tokens: Tensor) -> Tensor:
        logits = call(tokens, None)
        self._position += tokens.shape[1]
        return logits

    def cache_bytes(self, filled: int) -> int:
        return sum(cache.nbytes for cache in self._caches) * filled // self._length


def multiplied_bytes(roots: Iterable[nn.Module]) -> int:
    """Of this rank's weights, but for the tables in which a token is only looked up."""
    owners = (own for root in roots for own in root.modules() if not isinstance(own, nn.Embedding))
    weights: set[Any] = {weight for own in owners for weight in own.parameters(recurse=False)}
    return sum((own.to_local() if hasattr(own, "to_local") else own).nbytes for own in weights)


def _places(attention: Any, count: int) -> Tensor:
    return attention.position + torch.arange(count, device=attention.position.device)


def _attend(attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values, places = attention.keys, attention.values, _places(attention, q.shape[2])
    keys.index_copy_(2, places, k.to(keys.dtype))
    values.index_copy_(2, places, v.to(values.dtype))
    if q.shape[2] > 1:
        return type(attention).attend(attention, q, k, v)
    # The queries of a group are the rows of one matmul, so that each key is read once.
    grouped = q.reshape(*keys.shape[:2], -1, q.shape[-1])
    scores = (grouped @ keys.mT).float() / math.sqrt(q.shape[-1])
    unwritten = torch.arange(keys.shape[2], device=keys.device) > attention.position
    shares = scores.masked_fill(unwritten, -math.inf).softmax(-1)
    return (shares.to(values.dtype) @ values).reshape(q.shape)
