"""Generation for the models of Transformers, with their own caches."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..base import Batch, DecodeRequest, WorkloadError
from .hf_tasks import positions_of
from .kv_cache import multiplied_bytes

GENERATING_TASKS = ("causal_lm", "seq2seq", "speech_to_text", "image_text_to_text")
_CACHES = ("cache", "past_key_values", "cache_params", "state")


class HfDecoding:
    """As `generate` has it: a cache that grows, or under a compiler a static one if it can be."""

    def __init__(self, model: Any, task: str, request: DecodeRequest) -> None:
        name, config = type(model).__name__, model.config
        if task not in GENERATING_TASKS:
            raise WorkloadError(f"{name} is for {task}, and generates nothing")
        self._length, self._two_stacks = request.length, config.is_encoder_decoder
        limit = positions_of(getattr(config, "decoder", None) or config.get_text_config())
        length = request.new_tokens if self._two_stacks else request.length
        if limit and length > limit:
            counted = "new_tokens is" if self._two_stacks else "seq_len and new_tokens add up to"
            raise WorkloadError(f"{counted} {length}, beyond the {limit} positions of {name}")
        start = getattr(config, "decoder_start_token_id", None) or 0
        self._start = torch.full((request.rows, 1), start, device=request.device)
        self._options: dict[str, Any] = {"use_cache": True}
        taken = inspect.signature(type(model).forward).parameters
        self._cache_name = next((own for own in _CACHES if own in taken), "past_key_values")
        if "logits_to_keep" in taken:
            self._options["logits_to_keep"] = 1
        self._static = _static_cache(model, request.length) if request.static else None
        if request.captured and self._static is None:
            raise WorkloadError(
                f"The cache of {name} changes its shape or is steered by the host, so a CUDA graph "
                "cannot capture it"
            )
        self._state: dict[str, Any] = {}
        roots = [model.get_decoder(), model.get_output_embeddings()]
        routed = any("expert" in path for path, _ in model.named_parameters())
        # A cross-attention's keys and values are projected only once.
        once = [m for path, m in model.named_modules() if _projects_the_encoder(path)]
        self.weight_bytes = (
            None if routed else multiplied_bytes(filter(None, roots)) - multiplied_bytes(once)
        )

    def prefill(self, call: Callable[..., Any], prompt: Batch) -> Tensor:
        inputs = {key: value for key, value in prompt.kwargs.items() if key != "labels"}
        self._state = {}
        if self._two_stacks:
            inputs["decoder_input_ids"] = self._start
        if self._static is not None:
            self._static.reset()
            inputs[self._cache_name] = self._static
        output = call(**inputs, **self._options)
        if self._two_stacks:
            self._state["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        return self._logits(output)

    def decode(self, call: Callable[..., Any], tokens: Tensor) -> Tensor:
        inputs = {"decoder_input_ids" if self._two_stacks else "input_ids": tokens}
        return self._logits(call(**inputs, **self._state, **self._options))

    def cache_bytes(self, filled: int) -> int:
        caches = self._state[self._cache_name]
        held = sum({id(own): own.nbytes for own in _tensors(caches) if own.ndim > 1}.values())
        return held if self._static is None else held * filled // self._length

    def _logits(self, output: Any) -> Tensor:
        if (name := next((own for own in _CACHES if own in output), None)) is None:
            raise WorkloadError("The model returns no cache, so it cannot decode token by token")
        self._state[self._cache_name] = output[name]
        return output.logits[:, -1]


def _projects_the_encoder(path: str) -> bool:
    owner, _, name = path.rpartition(".")
    crosses = owner.endswith(("encoder_attn", "EncDecAttention", "cross_attn", "cross_attention"))
    return crosses and name in ("k", "v", "k_proj", "v_proj")


def _static_cache(model: Any, length: int) -> Any:
    if model.config.is_encoder_decoder or not model._can_compile_fullgraph:
        return None
    cache = transformers.StaticCache(model.config, length)
    # A sliding window's layers count on the host.
    plain = all(type(layer) is transformers.StaticLayer for layer in cache.layers)
    return cache if plain else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif "Cache" in type(value).__name__ or "Layer" in type(value).__name__:
        yield from _tensors(vars(value))
