"""The tasks of Transformers' models: which class serves one, and which inputs give its loss."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import torch
import transformers
from torch import Tensor

from ..base import Batch, WorkloadError
from .hf_config import LIMITS
from .hollow import hollowed
from .language import check_length
from .samples import Draw
from .specs import HfSpec, HfTask

IGNORED = -100
# About BERT's 15%.
MASKED_EVERY = 7
SAMPLE_RATE, FRAMES_PER_S, LETTERS_PER_S = 16_000, 100, 10
USUAL_IMAGE_SIZE = 224
Named = dict[str, Tensor]


@dataclass(frozen=True)
class SyntheticInputs:
    """Draws the inputs of one model. Each task's method has its name."""

    module: Any
    spec: HfSpec
    task: str
    _read: set[str] = field(default_factory=set)

    def __call__(self, draw: Draw) -> Batch:
        try:
            return Batch(kwargs=getattr(self, self.task)(draw))
        except AttributeError as error:
            raise WorkloadError(
                f"The inputs of {type(self.module).__name__} cannot be derived from its config "
                f"({error}). Give your own with model=file"
            ) from error

    def ignored(self) -> tuple[str, ...]:
        """The sizes that the user set and that no draw has used."""
        unread = sorted({"target_len", "image_size", "audio_s"} - self._read)
        return tuple(key for key in unread if getattr(self.spec, key) != getattr(HfSpec, key))

    def _size(self, key: str) -> Any:
        self._read.add(key)
        return getattr(self.spec, key)

    def causal_lm(self, draw: Draw) -> Named:
        ids = self._text(draw, plain=False)
        return {"input_ids": ids, "labels": ids}

    def masked_lm(self, draw: Draw) -> Named:
        ids = self._text(draw)
        labels = torch.full_like(ids, IGNORED)
        labels[:, ::MASKED_EVERY] = ids[:, ::MASKED_EVERY]
        return {"input_ids": ids, "labels": labels}

    def seq2seq(self, draw: Draw) -> Named:
        if length := self._size("target_len"):
            check_length(length, positions_of(self._text_config), self.spec.id, "model.target_len")
        targets = replace(draw, length=length or draw.length)
        return {"input_ids": self._text(draw)} | self._targets(targets)

    def speech_to_text(self, draw: Draw) -> Named:
        return self._audio(draw) | self._targets(draw)

    def ctc(self, draw: Draw) -> Named:
        letters = max(1, round(self._size("audio_s") * LETTERS_PER_S))
        return self._audio(draw) | {"labels": self._ids(replace(draw, length=letters))}

    def image_classification(self, draw: Draw) -> Named:
        return self._image(draw) | self._classes(draw)

    def audio_classification(self, draw: Draw) -> Named:
        return self._audio(draw) | self._classes(draw)

    def sequence_classification(self, draw: Draw) -> Named:
        ids, config = self._text(draw), self.module.config
        # An encoder-decoder classifies by the state at this token.
        if config.is_encoder_decoder and isinstance(config.eos_token_id, int):
            ids[:, -1] = config.eos_token_id
        return {"input_ids": ids} | self._classes(draw)

    def token_classification(self, draw: Draw) -> Named:
        labels = draw.integers(self.module.config.num_labels, draw.length)
        return {"input_ids": self._text(draw), "labels": labels}

    def question_answering(self, draw: Draw) -> Named:
        ends = {f"{end}_positions": draw.integers(draw.length) for end in ("start", "end")}
        return {"input_ids": self._text(draw)} | ends

    def features(self, draw: Draw) -> Named:
        main = self.module.main_input_name
        if main in ("input_values", "input_features"):
            inputs = self._audio(draw)
        else:
            inputs = {"input_ids": self._text(draw)} if main == "input_ids" else {}
        if main == "pixel_values" or (self._takes("pixel_values") and self._image_token is None):
            inputs |= self._image(draw)
        if self.module.config.is_encoder_decoder and self._takes("decoder_input_ids"):
            inputs["decoder_input_ids"] = self._text(draw)
        return inputs

    def image_text_to_text(self, draw: Draw) -> Named:
        """One image, in the first positions of each sequence if the model has tokens for it."""
        if not self._takes("input_ids"):
            return self._image(draw) | self._targets(draw)
        ids = self._text(draw)
        inputs, count = self._image(draw) | {"input_ids": ids, "labels": ids.clone()}, 0
        if self._image_token is not None:
            if (count := self._tokens_per_image) + 2 > draw.length:
                raise WorkloadError(
                    f"An image takes {count} tokens, which leaves no text in "
                    f"seq_len={draw.length}. Raise seq_len"
                )
            ids[:, :count], inputs["labels"][:, :count] = self._image_token, IGNORED
        for name in filter(self._takes, ("token_type_ids", "mm_token_type_ids")):
            inputs[name] = (inputs["labels"] == IGNORED).long()
        return inputs

    def _takes(self, name: str) -> bool:
        return name in self._parameters

    @cached_property
    def _parameters(self) -> Mapping[str, Any]:
        return inspect.signature(self.module.forward).parameters

    @cached_property
    def _text_config(self) -> Any:
        config = self.module.config
        return getattr(config, "decoder", None) or config.get_text_config()

    @cached_property
    def _special_ids(self) -> set[int]:
        values = (self.module.config.to_dict() | self._text_config.to_dict()).items()
        named = (own for key, own in values if key.endswith(("token_id", "token_index")))
        return {one for own in named for one in (own if isinstance(own, list) else [own])} - {None}

    def _ids(self, draw: Draw, plain: bool = True) -> Tensor:
        """`plain` ones have no token with a meaning, such as padding or an image's place."""
        ids = draw.integers(size := self._text_config.vocab_size, draw.length)
        ordinary = next(own for own in range(size // 2, size) if own not in self._special_ids)
        for special in self._special_ids if plain else ():
            ids.masked_fill_(ids == special, ordinary)
        return ids

    def _text(self, draw: Draw, plain: bool = True) -> Tensor:
        check_length(draw.length, positions_of(self._text_config), self.spec.id)
        return self._ids(draw, plain)

    def _targets(self, draw: Draw) -> Named:
        """Not every model derives the decoder's inputs from the labels."""
        ids = self._text(draw)
        return {"decoder_input_ids": ids.roll(1, 1), "labels": ids}

    def _classes(self, draw: Draw) -> Named:
        config = self.module.config
        if (
            config.problem_type in ("regression", "multi_label_classification")
            or config.num_labels == 1
        ):
            return {"labels": draw.integers(2, config.num_labels).to(draw.dtype)}
        return {"labels": draw.integers(config.num_labels)}

    def _audio(self, draw: Draw) -> Named:
        config = self.module.config
        config = getattr(config, "encoder_config", None) or getattr(config, "encoder", config)
        name = "input_values" if self._takes("input_values") else "input_features"
        if bins := getattr(config, "num_mel_bins", None):
            if hasattr(config, "max_source_positions"):
                return {name: draw.normal(bins, 2 * config.max_source_positions)}
            frames = getattr(config, "max_length", 0) or self._clip(FRAMES_PER_S)
            return {name: draw.normal(frames, bins)}
        for key in ("input_feat_per_channel", "feature_projection_input_dim"):
            if hasattr(config, key):
                return {name: draw.normal(self._clip(FRAMES_PER_S), getattr(config, key))}
        return {name: draw.normal(self._clip(SAMPLE_RATE))}

    def _clip(self, per_s: int) -> int:
        return round(self._size("audio_s") * per_s)

    def _image(self, draw: Draw) -> Named:
        config = self.module.config
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = self._size("image_size") or getattr(config, "image_size", None) or USUAL_IMAGE_SIZE
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        channels, on = getattr(config, "num_channels", 3), draw.generator.device
        if self._takes("image_grid_thw"):
            patch, merged = config.patch_size, config.spatial_merge_size
            grid = [1, *(side // patch // merged * merged for side in (height, width))]
            values = channels * getattr(config, "temporal_patch_size", 1) * patch**2
            patches = draw.normal(grid[1] * grid[2], values).flatten(0, 1)
            return {
                "pixel_values": patches,
                "image_grid_thw": torch.tensor([grid] * draw.rows, device=on),
            }
        if self._takes("image_position_ids") and hasattr(config, "pooling_kernel_size"):
            patch, pooled = config.patch_size, config.pooling_kernel_size
            sides = (torch.arange(side // patch // pooled * pooled) for side in (width, height))
            places = torch.cartesian_prod(*sides).to(on)
            return {
                "pixel_values": draw.normal(len(places), channels * patch**2),
                "image_position_ids": places.repeat(draw.rows, 1, 1),
            }
        inputs = {"pixel_values": draw.normal(channels, height, width)}
        if self._takes("pixel_attention_mask"):
            inputs["pixel_values"] = inputs["pixel_values"][:, None]
        # LLaVA takes them for any tower, but can use them only with Pixtral's.
        if self._takes("image_sizes") and "pixtral" in config.model_type:
            inputs["image_sizes"] = torch.tensor([[height, width]] * draw.rows, device=on)
        return inputs

    @property
    def _image_token(self) -> int | None:
        return getattr(self.module.config, "image_token_id", None)

    @cached_property
    def _tokens_per_image(self) -> int:
        """As many as the vision tower gives vectors."""
        dtype = next(self.module.parameters()).dtype
        try:
            image = self._image(Draw(torch.Generator(), dtype, 1, 0))
            with torch.random.fork_rng([]), hollowed(self.module) as twin:
                owner: Any = twin if hasattr(twin, "get_image_features") else twin.model
                vectors = owner.get_image_features(**image).pooler_output
        except Exception as error:
            raise WorkloadError(
                f"The images of {type(self.module).__name__} have a layout that cannot be derived "
                f"from its config ({type(error).__name__}: {error}). Give your own inputs with "
                "model=file, or leave the images out with model.task=causal_lm"
            ) from error
        return sum(own.shape[:-1].numel() for own in vectors)


def positions_of(config: Any) -> int | None:
    """The last of LIMITS counts only where the model reads it under the first's name."""
    limit = next(filter(None, (getattr(config, key, None) for key in LIMITS[:-1])), 0)
    return limit if limit > 0 else None


class HfTaskClass(NamedTuple):
    task: str
    model_class: Any


_MAPPINGS = {
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "speech_to_text": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "features": "MODEL_MAPPING",
}
# Without a named architecture. BERT and BART have causal classes too, which are not those models.
_USUAL = ("seq2seq", "speech_to_text", "masked_lm", "causal_lm")
# Transformers lists them as causal language models, but tokens alone give them no loss.
_NEEDS = {
    "git": "an image",
    "musicgen": "audio codes",
    "musicgen_melody": "audio codes",
    "gemma4_assistant": "the states of the model that it drafts for",
    "gemma4_unified_assistant": "the states of the model that it drafts for",
}


def choose_task(config: Any, spec: HfSpec) -> HfTaskClass:
    """The task that was asked for, else that of the config's architecture, else its usual one."""
    offered = [
        HfTaskClass(task, own) for task in get_args(HfTask) for own in _classes_for(config, task)
    ]
    named = next(iter(config.architectures or ()), None)
    if spec.task is not None:
        fitting = [own for own in offered if own.task == spec.task]
        fitting.sort(key=lambda own: own.model_class.__name__ != named)
        lacking = f"{spec.id} is a {config.model_type}, which has no model for {spec.task}"
    elif named is not None:
        fitting = [own for own in offered if own.model_class.__name__.lower() == named.lower()]
        lacking = (
            f"{spec.id} names the architecture {named}, for which there are no synthetic inputs"
        )
    else:
        usual = ("causal_lm",) if getattr(config, "is_decoder", False) else _USUAL
        fitting = [own for task in usual for own in offered if own.task == task] or offered
        lacking = f"{spec.id} is a {config.model_type}, for which there are no synthetic inputs"
    if not fitting:
        if needed := _NEEDS.get(config.model_type):
            lacking += f": beside tokens, it needs {needed}"
        tasks = ", ".join(dict.fromkeys(own.task for own in offered))
        raise WorkloadError(
            f"{lacking}. " + (f"model.task can be {tasks}" if tasks else "Use model=file")
        )
    return fitting[0]


def mapping_name(task: str) -> str:
    return _MAPPINGS.get(task, f"MODEL_FOR_{task.upper()}_MAPPING")


def _classes_for(config: Any, task: str) -> tuple[Any, ...]:
    if task == "causal_lm" and config.model_type in _NEEDS:
        return ()
    # Their tables also list language models that take audio as tokens.
    if task in ("seq2seq", "speech_to_text") and not config.is_encoder_decoder:
        return ()
    found = getattr(transformers, mapping_name(task)).get(type(config), ())
    return tuple(found) if isinstance(found, tuple | list) else (found,)
