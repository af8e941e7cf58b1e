"""A causal language model of Transformers, with or without PEFT's LoRA."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..base import Batch, BuildRequest, Flops, Model, Structure, WorkloadError
from ..userfiles import user_path
from .blocks import find_blocks
from .language import at_any_length, check_length, count_flops, fresh_tokens, token_batches
from .specs import HfSpec
from .weights import cast_parameters, initialise, weightless


def build(spec: HfSpec, request: BuildRequest) -> Model:
    """Only the shards of a rank are ever put on its device."""
    assert request.batch_size is not None and request.seq_len is not None
    module: Any = skeleton(spec)
    config = module.config.get_text_config()
    check_length(request.seq_len, getattr(config, "max_position_embeddings", None), spec.id)
    cast_parameters(module, request.dtype)
    fill: Callable[[str, Tensor], None] = partial(initialise, request.seed, 1)
    if spec.pretrained:
        fill = partial(_copy, _checkpoint(spec, module.config), fill)
    kinds = set(module._no_split_modules or ())
    declared = tuple(m for m in module.modules() if type(m).__name__ in kinds)
    flops = partial(_flops, module, config, request.batch_size)
    fresh = fresh_tokens(spec, request, config.vocab_size)
    return Model(
        module=module,
        batches=tuple(map(_by_name, token_batches(request, config.vocab_size))),
        structure=Structure(blocks=declared or find_blocks(module, None)),
        rows=request.batch_size,
        seq_len=request.seq_len,
        flops=flops(request.seq_len),
        initialise=fill,
        stream=fresh and (_by_name(batch) for batch in fresh),
        flops_at=at_any_length(flops),
    )


def _by_name(batch: Batch) -> Batch:
    return Batch(kwargs={"input_ids": batch.args[0], "labels": batch.args[0]})


def skeleton(spec: HfSpec) -> nn.Module:
    """The model with its parameters on the meta device."""
    config = _config(spec)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise WorkloadError(f"{spec.id} is a {config.model_type}, not a causal language model")
    options = {"attn_implementation": spec.attention} if spec.attention else {}
    with weightless():
        module = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, **options
        )
        if spec.lora_rank:
            import peft

            lora = peft.LoraConfig(
                r=spec.lora_rank,
                lora_alpha=2 * spec.lora_rank,
                target_modules=list(spec.lora_targets) if spec.lora_targets else "all-linear",
                fan_in_fan_out=any(type(m).__name__ == "Conv1D" for m in module.modules()),
            )
            peft.inject_adapter_in_model(lora, module)
    return module


def _source(spec: HfSpec) -> str:
    path = user_path(spec.id)
    if not path.exists() and (spec.id.startswith((".", "/", "~")) or path.suffix == ".json"):
        raise WorkloadError(f"model.id={spec.id} is neither a file nor a folder")
    return str(path)


def _config(spec: HfSpec) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        _source(spec), revision=spec.revision, trust_remote_code=False
    )
    text = config.get_text_config()
    text.use_cache = False
    if spec.layers is not None:
        if kinds := vars(text).get("layer_types"):
            text.layer_types = [kinds[number % len(kinds)] for number in range(spec.layers)]
        text.num_hidden_layers = spec.layers
    for name, value in list(vars(text).items()) if spec.dropout is not None else ():
        if re.search("dropout|pdrop", name) and type(value) in (int, float):
            setattr(text, name, spec.dropout)
    return config


def _checkpoint(spec: HfSpec, config: Any) -> dict[str, Tensor]:
    """In host memory, in the dtype that it was saved in."""
    path = user_path(spec.id)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        str(path.parent) if path.is_file() else _source(spec),
        config=config,
        revision=spec.revision,
        trust_remote_code=False,
        dtype="auto",
    )
    return {name: p.detach() for name, p in loaded.named_parameters(remove_duplicate=False)}


def _copy(
    weights: dict[str, Tensor], otherwise: Callable[[str, Tensor], None], name: str, tensor: Tensor
) -> None:
    if ".lora_" in name:
        otherwise(name, tensor)
    else:
        tensor.copy_(weights[name.replace(".base_layer", "")])


def _flops(module: nn.Module, config: Any, rows: int, seq_len: int) -> Flops | None:
    """None for a model that mixes positions by something other than plain attention."""
    heads, kinds = (getattr(config, name, None) for name in ("num_attention_heads", "layer_types"))
    plain = all(kind in ("full_attention", "sliding_attention") for kind in kinds or ())
    convolves = any(isinstance(m, nn.Conv1d | nn.Conv2d) for m in module.modules())
    if not heads or not plain or convolves:
        return None
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    size = (getattr(config, "qk_head_dim", size) + getattr(config, "v_head_dim", size)) / 2
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(config, name, None) for name in names)), None)
    share = config.num_experts_per_tok / experts if experts else 1.0
    return count_flops(module, round(config.num_hidden_layers * heads * size), share, rows, seq_len)
