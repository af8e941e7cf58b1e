"""The arguments of each model family, and what can be worked out from them without torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..base import REQUIRED, setting
from .base import PARTS_WITHOUT_WEIGHTS, Anatomy, LanguageSpec, ModelSpec, Part, SyntheticSpec
from .hf_config import text_sizes, usable_positions

_FAMILY = "The code that builds the model."
_LAYERS = "null keeps the model's own number of blocks."
_IMAGE_SIZE = "Pixels on each side. null: the model's own."
# Where an architecture serves several, the first counts.
HfTask = Literal[
    "causal_lm", "seq2seq", "masked_lm", "image_text_to_text", "speech_to_text", "ctc",
    "image_classification", "audio_classification", "sequence_classification",
    "token_classification", "question_answering", "features",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(LanguageSpec):
    layers: int = setting(12, "Transformer blocks.", minimum=1)
    width: int = setting(768, "Hidden size.", minimum=1)
    heads: int = setting(12, "Attention heads.", minimum=1)
    vocab_size: int = setting(50304, "Tokens in the vocabulary.", minimum=2)
    max_seq_len: int = setting(1024, "The longest sequence.", minimum=1)
    dropout: float = setting(0.0, "Dropout probability.", minimum=0, maximum=1)
    part: Part = setting("whole", "Measure only this piece, at the model's own sizes.")

    default_batch_size: ClassVar[int] = 32
    generates = True

    @property
    def anatomy(self) -> Anatomy:
        raise NotImplementedError

    @property
    def parameters(self) -> int:
        raise NotImplementedError

    @property
    def has_weights(self) -> bool:
        return self.part not in PARTS_WITHOUT_WEIGHTS

    def longest(self) -> int:
        return self.max_seq_len


@dataclass(frozen=True, kw_only=True)
class Gpt2Spec(TransformerSpec):
    """GPT-2 with tied embeddings, random weights and synthetic tokens."""

    family: Literal["gpt2"] = setting("gpt2", _FAMILY)
    bias: bool = setting(True, "Biases in the linear layers and the norms.")

    @property
    def anatomy(self) -> Anatomy:
        square, head = self.width**2, self.vocab_size * self.width
        return Anatomy(self.layers, 3 * square, square, 8 * square, head, self.width)

    @property
    def parameters(self) -> int:
        vectors = self.layers * (13 if self.bias else 2) + (2 if self.bias else 1)
        rows = 12 * self.layers * self.width + self.vocab_size + self.max_seq_len + vectors
        return rows * self.width

    def training_bytes(self, rows: int, seq_len: int) -> int:
        per_token = 40 * self.layers * self.width + 12 * self.vocab_size
        return 18 * self.parameters + rows * seq_len * per_token

    def conflicts(self) -> Iterator[str]:
        if self.width % self.heads:
            yield f"model.heads={self.heads} does not divide model.width={self.width}."


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(TransformerSpec):
    """The decoder of Llama and its relatives: rotary positions and grouped queries."""

    family: Literal["decoder"] = setting("decoder", _FAMILY)
    kv_heads: int | None = setting(None, "Key-value heads, for GQA. null: all.", minimum=1)
    head_dim: int | None = setting(None, "Size of a head. null: width / heads.", minimum=2)
    mlp: Literal["swiglu", "geglu", "neox", "moe"] = setting(
        "swiglu", "neox has no gate; moe routes each token to top_k SwiGLU experts."
    )
    mlp_width: int = setting(REQUIRED, "Hidden size of the MLP, or of one expert.", minimum=1)
    experts: int = setting(8, "Experts, under mlp=moe.", minimum=1)
    top_k: int = setting(2, "Experts per token, under mlp=moe.", minimum=1)
    routing: Literal["learned", "balanced"] = setting(
        "learned", "Under mlp=moe: by the router's scores, or to each expert in turn."
    )
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm or LayerNorm.")
    qk_norm: bool = setting(False, "RMSNorm on each head's queries and keys, as in Qwen3.")
    norm_eps: float = setting(1e-5, "The norm's epsilon.", above=0)
    bias: bool = setting(False, "Biases in LayerNorm and a block's linear layers, but for experts.")
    tied: bool = setting(False, "Tie the LM head's weights to the embedding's.")
    parallel_block: bool = setting(False, "Attention and MLP both read the block's input.")
    scale_embedding: bool = setting(False, "Multiply embeddings by the root of the width.")
    rope_theta: float = setting(10_000.0, "Base of RoPE's frequencies.", above=0)
    rope_share: float = setting(1.0, "The share of a head under RoPE.", above=0, maximum=1)
    rope_stretch: float = setting(1.0, "Llama 3.1's RoPE scaling factor.", minimum=1)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def rotated(self) -> int:
        return int(self.head_size * self.rope_share)

    @property
    def kv_width(self) -> int:
        return (self.kv_heads or self.heads) * self.head_size

    @property
    def anatomy(self) -> Anatomy:
        inner = self.heads * self.head_size
        mlp = (2 if self.mlp == "neox" else 3) * self.mlp_width
        mlp = self.top_k * mlp + self.experts if self.mlp == "moe" else mlp
        rows = (inner + 2 * self.kv_width, inner, mlp, self.vocab_size)
        qkv, project, mlp, head = (count * self.width for count in rows)
        return Anatomy(self.layers, qkv, project, mlp, head, inner)

    @property
    def parameters(self) -> int:
        own = self.anatomy
        norm = self.width * (2 if self.bias and self.norm == "layer" else 1)
        block = own.qkv + own.project + own.mlp + 2 * (norm + self.qk_norm * self.head_size)
        if self.bias:
            block += own.attention_width + 2 * self.kv_width + self.width
        if self.mlp == "moe":
            block += (self.experts - self.top_k) * 3 * self.width * self.mlp_width
        elif self.bias:
            block += (1 if self.mlp == "neox" else 2) * self.mlp_width + self.width
        return self.layers * block + norm + own.head * (1 if self.tied else 2)

    def training_bytes(self, rows: int, seq_len: int) -> int:
        hidden = self.mlp_width * (self.top_k if self.mlp == "moe" else 1)
        per_token = self.layers * (32 * self.width + 6 * hidden) + 12 * self.vocab_size
        return 18 * self.parameters + rows * seq_len * per_token

    def conflicts(self) -> Iterator[str]:
        if self.head_dim is None and self.width % self.heads:
            yield f"model.heads={self.heads} does not divide model.width={self.width}."
        if self.heads % (self.kv_heads or 1):
            yield f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}."
        if self.rotated % 2 or not self.rotated:
            yield f"RoPE rotates pairs, and a head has {self.rotated} elements to rotate."
        if self.mlp != "moe" and self.routing != "learned":
            yield f"model.routing={self.routing} needs a mixture of experts."
        if self.mlp == "moe" and self.top_k > self.experts:
            yield f"model.top_k={self.top_k} is more than model.experts={self.experts}."


@dataclass(frozen=True, kw_only=True)
class ResNetSpec(SyntheticSpec):
    """ResNet v1.5 with bottleneck blocks, on synthetic images."""

    family: Literal["resnet"] = setting("resnet", _FAMILY)
    stages: tuple[int, ...] = setting((3, 4, 6, 3), "Blocks in each stage.", minimum=1)
    width: int = setting(64, "Channels of the stem.", minimum=1)
    classes: int = setting(1000, "Output classes.", minimum=2)
    image_size: int = setting(224, "Pixels on each side.", minimum=32)
    channels_last: bool = setting(True, "The memory format that tensor cores prefer.")

    sizes: ClassVar[tuple[str, ...]] = ("batch_size",)
    default_batch_size: ClassVar[int] = 128

    @property
    def parameters(self) -> int:
        total, channels = (3 * 49 + 2) * self.width, self.width
        for stage, blocks in enumerate(self.stages):
            inner = self.width << stage
            total += (channels + 2) * 4 * inner
            for _ in range(blocks):
                total += (channels + 13 * inner + 12) * inner
                channels = 4 * inner
        return total + (channels + 1) * self.classes

    def training_bytes(self, rows: int, seq_len: int) -> int:
        return 18 * self.parameters + rows * self.image_size**2 * self.width * sum(self.stages)


@dataclass(frozen=True, kw_only=True)
class HfSpec(LanguageSpec):
    """A model of Transformers."""

    family: Literal["hf"] = setting("hf", _FAMILY)
    id: str = setting(REQUIRED, "A name on the Hub, a folder, or a config.json.")
    revision: str | None = setting(None, "A branch, tag or commit on the Hub.")
    pretrained: bool = setting(False, "Load its weights. Otherwise only the config is read.")
    task: HfTask | None = setting(None, "null: that of the architecture that the config names.")
    target_len: int | None = setting(None, "Of seq2seq's targets. null: seq_len.", minimum=1)
    image_size: int | None = setting(None, _IMAGE_SIZE, minimum=1)
    audio_s: float = setting(10.0, "The length of a clip, if the model has none.", above=0)
    layers: int | None = setting(None, _LAYERS, minimum=1)
    dropout: float | None = setting(None, "null keeps the config's.", minimum=0, maximum=1)
    attention: str | None = setting(None, "Such as sdpa, eager or flash_attention_2.")
    lora_rank: int | None = setting(None, "Train LoRA adapters of this rank alone.", minimum=1)
    lora_targets: tuple[str, ...] | None = setting(None, "null: every linear layer but the head.")

    generates = True

    @property
    def title(self) -> str:
        return self.id

    @property
    def packages(self) -> tuple[str, ...]:
        return ("transformers", "peft") if self.lora_rank else ("transformers",)

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.code().skeleton(self).parameters())

    def longest_default(self) -> int | None:
        return usable_positions(text_sizes(self.id, self.revision))

    def conflicts(self) -> Iterator[str]:
        if self.lora_targets and not self.lora_rank:
            yield "model.lora_targets needs model.lora_rank."


@dataclass(frozen=True, kw_only=True)
class TimmSpec(SyntheticSpec):
    """An image classifier of timm."""

    family: Literal["timm"] = setting("timm", _FAMILY)
    id: str = setting(REQUIRED, "Its name, such as convnext_base or resnet50.a1_in1k.")
    pretrained: bool = setting(False, "Load its weights.")
    image_size: int | None = setting(None, _IMAGE_SIZE, minimum=1)
    channels_last: bool = setting(True, "The memory format that tensor cores prefer.")

    sizes: ClassVar[tuple[str, ...]] = ("batch_size",)
    default_batch_size: ClassVar[int] = 64

    @property
    def title(self) -> str:
        return self.id

    @property
    def packages(self) -> tuple[str, ...]:
        return ("timm",)

    def count_parameters(self) -> int:
        return self.code().count_parameters(self)


@dataclass(frozen=True, kw_only=True)
class LitGptSpec(LanguageSpec):
    """One of LitGPT's configs, with random weights."""

    family: Literal["litgpt"] = setting("litgpt", _FAMILY)
    id: str = setting(REQUIRED, "The config's name, such as Llama-3.2-1B or pythia-14m.")
    layers: int | None = setting(None, _LAYERS, minimum=1)
    bias: bool | None = setting(None, "null keeps the config's.")

    @property
    def packages(self) -> tuple[str, ...]:
        return ("litgpt",)

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.code().skeleton(self).parameters())


@dataclass(frozen=True, kw_only=True)
class TorchBenchSpec(ModelSpec):
    """A model of an installed TorchBench, with its own inputs."""

    family: Literal["torchbench"] = setting("torchbench", _FAMILY)
    id: str = setting(REQUIRED, "Its folder's name under torchbenchmark/models.")

    sizes: ClassVar[tuple[str, ...]] = ("batch_size",)
    needs_own_workers = True

    @property
    def packages(self) -> tuple[str, ...]:
        return ("torchbench",)


@dataclass(frozen=True, kw_only=True)
class OwnSpec(ModelSpec):
    """A model of the user's own."""

    blocks: str | None = setting(
        None,
        "Class name of the blocks to shard, checkpoint or compile one by one. By default, the "
        "members of the outermost ModuleList, ModuleDict or Sequential containers.",
    )
    tokens: int | None = setting(
        None, "The tokens in one rank's micro-batch. null: counted from the inputs.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class FileSpec(OwnSpec):
    """A model that a function in the user's own file makes."""

    family: Literal["file"] = setting("file", _FAMILY)
    path: str = setting(
        REQUIRED,
        "FILE.py:FUNCTION, which returns (module, inputs) or (module, loader). It receives "
        "whichever of device, dtype, shape, batch_size, seq_len, data_rank and data_ranks it "
        "names. FUNCTION defaults to make.",
    )


@dataclass(frozen=True, kw_only=True)
class TargetSpec(OwnSpec):
    """A model that Hydra instantiates. Users write the keys of `module` directly under `model`."""

    family: Literal["target"] = setting("target", _FAMILY)
    module: dict[str, Any] = setting(
        REQUIRED, "_target_ and its arguments.", parse=lambda node, _: node, takes="a mapping"
    )
    inputs: Any = setting(
        None,
        "A tensor, a list, a mapping or a loader, made by _target_ too. null if the model's "
        "_target_ returns (module, inputs).",
        parse=lambda node, _: node,
        takes="anything that Hydra can instantiate",
    )

    sizes: ClassVar[tuple[str, ...]] = ()
    needs_own_workers = True

    @property
    def title(self) -> str:
        return self.module["_target_"]

    def conflicts(self) -> Iterator[str]:
        if not isinstance(self.module, dict) or not isinstance(self.module.get("_target_"), str):
            yield "model._target_ takes the dotted name of a class or a function."


FAMILIES: Mapping[str, type[ModelSpec]] = {
    spec.family: spec
    for spec in (
        Gpt2Spec,
        DecoderSpec,
        ResNetSpec,
        HfSpec,
        TimmSpec,
        LitGptSpec,
        TorchBenchSpec,
        FileSpec,
        TargetSpec,
    )
}
