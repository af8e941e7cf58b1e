"""A model of Transformers, with or without PEFT's LoRA."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure, WorkloadError
from ..userfiles import user_path
from .blocks import find_blocks
from .hf_decoding import HfDecoding
from .hf_stages import staging
from .hf_tasks import SyntheticInputs, choose_task
from .samples import batch_at, fixed_batches, fresh_batches
from .specs import HfSpec
from .weights import cast_parameters, initialise, weightless

_COUNTED = "counted"
_RANDOM = re.compile("dropout|pdrop|layerdrop|drop_path|mask_(time|feature)_prob")
_DEPTHS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")


def build(spec: HfSpec, request: BuildRequest) -> Model:
    """Only the shards of a rank are ever put on its device."""
    torch.manual_seed(request.seed)
    module: Any = skeleton(spec, request.dtype)
    task = choose_task(_config(spec), spec).task
    fill: Callable[[str, Tensor], None] = partial(initialise, request.seed, 1)
    if spec.pretrained:
        fill = partial(_copy, _checkpoint(spec, module), fill)
    kinds = set(module._no_split_modules or ())
    declared = tuple(m for m in module.modules() if type(m).__name__ in kinds)
    sample = SyntheticInputs(module, spec, task)
    return Model(
        module=module,
        batches=fixed_batches(request, sample),
        structure=Structure(
            blocks=declared or find_blocks(module, None),
            staging=partial(staging, module, task, request.seq_len or 0),
        ),
        rows=request.batch_size,
        seq_len=request.seq_len,
        initialise=fill,
        stream=fresh_batches(spec, request, sample),
        batch_at=partial(batch_at, request, sample),
        for_counting=partial(
            _for_counting, spec, request.dtype, task == "causal_lm", request.seq_len or 0
        ),
        ignored=sample.ignored(),
        architecture=type(module).__name__,
        task=task,
        decoding=partial(HfDecoding, module, task),
    )


def skeleton(spec: HfSpec, dtype: torch.dtype = torch.float32) -> nn.Module:
    """The model with its parameters on the meta device."""
    config = _config(spec)
    task, model_class = choose_task(config, spec)
    if task == "causal_lm" and model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    if task == "sequence_classification" and getattr(config, "pad_token_id", 0) is None:
        # A decoder classifies by the last token that is not this one.
        config.pad_token_id = 0
    options = {"attn_implementation": spec.attention} if spec.attention else {}
    with weightless():
        module = model_class._from_config(config, dtype=torch.float32, **options)
        if spec.lora_rank:
            import peft

            lora = peft.LoraConfig(
                r=spec.lora_rank,
                lora_alpha=2 * spec.lora_rank,
                target_modules=list(spec.lora_targets) if spec.lora_targets else "all-linear",
                fan_in_fan_out=any(type(m).__name__ == "Conv1D" for m in module.modules()),
            )
            peft.inject_adapter_in_model(lora, module)
    cast_parameters(module, dtype)
    for name, buffer in module.named_buffers():
        # It was made in the likeness of a weight.
        if buffer.is_meta:
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, torch.zeros_like(buffer, device="cpu"))
    return module


def _for_counting(spec: HfSpec, dtype: torch.dtype, causal: bool, length: int) -> nn.Module:
    """With SDPA wherever the code can call it, since its mask shows a sliding window."""
    transformers.AttentionInterface.register(_COUNTED, _plain_attention)
    masks = transformers.AttentionMaskInterface
    masks.register(_COUNTED, masks()["eager"])
    module: Any = skeleton(replace(spec, attention=None), dtype)
    if module.config._attn_implementation != "sdpa" and module._can_set_attn_implementation():
        module.set_attn_implementation(_COUNTED)
    windows = map(vars(module.config).get, ("window_size", "sliding_window"))
    narrow = any(isinstance(own, int) and 0 < own < length for own in windows)
    if narrow and causal and module.config._attn_implementation == "eager":
        raise WorkloadError("its own attention code hides which keys a window leaves out")
    return module


def _plain_attention(*args: Any, **options: Any) -> tuple[Tensor, None]:
    """Options such as soft-capping cost no matmul. A learnt bias must still get its gradient."""
    output = transformers.AttentionInterface()["sdpa"](*args)[0]
    learnt = (own for own in options.values() if isinstance(own, Tensor) and own.requires_grad)
    return output + sum(own.sum() for own in learnt), None


def _source(spec: HfSpec) -> str:
    path = user_path(spec.id)
    if not path.exists() and (spec.id.startswith((".", "/", "~")) or path.suffix == ".json"):
        raise WorkloadError(f"model.id={spec.id} is neither a file nor a folder")
    return str(path)


def _config(spec: HfSpec) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        _source(spec), revision=spec.revision, trust_remote_code=False
    )
    for part in _parts(config):
        part.use_cache = False
        # Learnt positions are made for one size.
        if spec.image_size and isinstance(size := getattr(part, "image_size", None), int | list):
            part.image_size = spec.image_size if isinstance(size, int) else [spec.image_size] * 2
        for name, value in list(vars(part).items()) if spec.dropout is not None else ():
            dropout = "dropout" in name or "pdrop" in name
            if (
                _RANDOM.search(name)
                and type(value) in (int, float)
                and (dropout or not spec.dropout)
            ):
                setattr(part, name, type(value)(0) if not spec.dropout else spec.dropout)
    if spec.layers is not None:
        _set_depth(config.get_text_config(), spec)
    return config


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            yield from _parts(part)


def _set_depth(config: Any, spec: HfSpec) -> None:
    """Of the text model, and of both stacks of an encoder-decoder."""
    assert spec.layers is not None
    if not (depths := [name for name in _DEPTHS if hasattr(config, name)]):
        raise WorkloadError(f"model.layers cannot be set in a {config.model_type}. Edit its config")
    for name, kinds in list(vars(config).items()):
        if name.endswith("layer_types") and kinds:
            setattr(config, name, [kinds[number % len(kinds)] for number in range(spec.layers)])
    for name in depths:
        setattr(config, name, spec.layers)


def _checkpoint(spec: HfSpec, module: Any) -> dict[str, Tensor]:
    """Its weights in host memory, in the dtype that they were saved in. Buffers go to `module`."""
    path = user_path(spec.id)
    loaded = type(module).from_pretrained(
        str(path.parent) if path.is_file() else _source(spec),
        config=module.config,
        revision=spec.revision,
        dtype="auto",
    )
    saved = loaded.state_dict()
    for name, buffer in module.named_buffers():
        buffer.copy_(saved.get(name, buffer))
    return {name: p.detach() for name, p in loaded.named_parameters(remove_duplicate=False)}


def _copy(
    weights: dict[str, Tensor], otherwise: Callable[[str, Tensor], None], name: str, tensor: Tensor
) -> None:
    if ".lora_" in name:
        otherwise(name, tensor)
    else:
        tensor.copy_(weights[name.replace(".base_layer", "")])
