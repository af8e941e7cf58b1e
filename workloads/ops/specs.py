"""The arguments, shapes and variants of each operator family. Importable without torch."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from ..base import REQUIRED, setting
from .base import Operator, OpRequest, Shape
from .layouts import LAYOUTS, ShapeLayout


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """What all families share. Each is built by the module that `module` names."""

    module: ClassVar[str]
    family: str = setting(REQUIRED, "The code that builds the operator.")
    name: str | None = setting(None, "The name in results; by default that of the config file.")
    extras: tuple[str, ...] = setting((), "Its variants in Triton and in optional packages.")

    @property
    def layout(self) -> ShapeLayout:
        return LAYOUTS[getattr(self, "kind", self.family)]

    @property
    def variants(self) -> tuple[str, ...]:
        """The reference first."""
        return ("eager", "compile", *self.extras)

    @property
    def entry_name(self) -> str:
        """Its name in a shape file."""
        return self.name or self.family

    @property
    def differentiable(self) -> bool:
        return True

    def misfit(self, shape: Shape) -> str | None:
        """Why `shape`, which has the layout's dimensions, will not do."""
        return None

    def build(self, request: OpRequest) -> Operator:
        return importlib.import_module(f"{__package__}.{self.module}").build(self, request)


@dataclass(frozen=True, kw_only=True)
class PointwiseSpec(OpSpec):
    module = "pointwise"
    function: str = setting(REQUIRED, "A function of torch, such as cosh or special.erfc.")
    operands: Literal["unary", "binary", "scalar"] = setting(
        "unary", "One tensor, two tensors, or a tensor and a number."
    )
    form: Literal["plain", "inplace", "out"] = setting("plain", "Where the result goes.")
    values: Literal["normal", "positive"] = setting("normal", "positive is for log and the like.")
    flops_per_element: int | None = setting(None, "null leaves TFLOP/s out.", minimum=0)

    @property
    def stem(self) -> str:
        return self.function.rpartition(".")[2].removesuffix("_")

    @property
    def effective_form(self) -> str:
        return "inplace" if self.function.endswith("_") else self.form

    @property
    def entry_name(self) -> str:
        return self.stem + {"plain": "", "inplace": "_", "out": "_out"}[self.effective_form]

    @property
    def differentiable(self) -> bool:
        return self.effective_form == "plain"


@dataclass(frozen=True, kw_only=True)
class ReductionSpec(OpSpec):
    module = "reductions"
    function: Literal["sum", "mean", "max", "argmax", "cumsum", "softmax"] = setting(
        REQUIRED, "The reduction."
    )
    dim: int | None = setting(-1, "The dimension to reduce; null takes all elements as one.")

    @property
    def differentiable(self) -> bool:
        return self.function != "argmax"

    def misfit(self, shape: Shape) -> str | None:
        fits = self.dim is None or -len(shape) <= self.dim < len(shape)
        return None if fits else f"it has no dimension op.dim={self.dim}"


@dataclass(frozen=True, kw_only=True)
class NormSpec(OpSpec):
    module = "norms"
    kind: Literal[
        "layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "batch_norm", "group_norm"
    ] = setting(
        REQUIRED,
        "The norm. add_ takes a sum and returns it too. batch_norm uses the batch's statistics.",
    )
    eps: float = setting(1e-5, "Added to the variance.", above=0)
    groups: int = setting(2, "Groups of channels, for group_norm.", minimum=1)

    def misfit(self, shape: Shape) -> str | None:
        if self.kind == "group_norm" and shape[1] % self.groups:
            return f"op.groups={self.groups} does not divide its {shape[1]} channels"
        return None


@dataclass(frozen=True, kw_only=True)
class MatmulSpec(OpSpec):
    module = "matmuls"
    kind: Literal["mm", "addmm", "bmm", "mv", "einsum", "fp8_mm"] = setting(REQUIRED, "The matmul.")
    second: Literal["row_major", "column_major"] = setting(
        "row_major", "Layout of the second matrix. nn.Linear's is column_major, as is fp8_mm's."
    )
    equation: str = setting(
        "bmk,bkn->bmn", "For einsum, with two operands. A shape gives its letters' sizes in order."
    )

    @property
    def letters(self) -> str:
        return "".join(dict.fromkeys(filter(str.isalpha, self.equation)))

    @property
    def layout(self) -> ShapeLayout:
        if self.kind != "einsum":
            return LAYOUTS[self.kind]
        sizes = [(size,) * len(self.letters) for size in (8, 16, 32, 64)]
        own = (
            LAYOUTS["bmm"] if len(self.letters) == 4 else ShapeLayout("", (), sizes[:2], sizes[2:])
        )
        return replace(own, dims=", ".join(self.letters))

    @property
    def differentiable(self) -> bool:
        return self.kind != "fp8_mm"

    def misfit(self, shape: Shape) -> str | None:
        if self.kind == "einsum" and not re.fullmatch("(?ai)[a-z]+,[a-z]+->[a-z]*", self.equation):
            return f"op.equation={self.equation} is not of the form ab,bc->ac"
        if self.kind == "fp8_mm" and (shape[1] % 16 or shape[2] % 16):
            return "N and K must be multiples of 16"
        return None


@dataclass(frozen=True, kw_only=True)
class GluSpec(OpSpec):
    module = "glus"
    gate: Literal["silu", "gelu", "relu"] = setting(REQUIRED, "gelu is the tanh form.")
    packed: bool = setting(False, "Gate and value come as the two halves of one tensor.")


@dataclass(frozen=True, kw_only=True)
class LossSpec(OpSpec):
    module = "losses"
    kind: Literal["cross_entropy", "linear_cross_entropy", "margin_ranking_loss"] = setting(
        REQUIRED, "The loss, reduced by its mean."
    )


FloatName = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class HeadsSpec(OpSpec):
    kv_heads: int | None = setting(None, "Key-value heads, for GQA; null: H.", minimum=1)

    def misfit(self, shape: Shape) -> str | None:
        fits = shape[1] % (self.kv_heads or 1) == 0
        return None if fits else f"op.kv_heads={self.kv_heads} does not divide H={shape[1]}"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(HeadsSpec):
    module = "attention"
    kind: Literal["attention", "decode"] = setting("attention", "decode: one query per sequence.")
    backends: tuple[str, ...] = setting(
        ("flash", "efficient", "cudnn", "math", "flex"), "torch's implementations, as variants."
    )
    causal: bool = setting(True, "Query i sees keys 0 to i, as with torch's is_causal.")
    varied_lengths: bool = setting(False, "Sequences hold from all down to a quarter of the keys.")
    v_head_dim: int | None = setting(None, "Head size of values and output; null: D.", minimum=1)
    kv_dtype: FloatName | Literal["float8_e4m3fn"] | None = setting(
        None, "How keys and values are stored; null: as the queries."
    )
    out_dtype: FloatName | None = setting(None, "The output's dtype; null: the queries'.")

    @property
    def variants(self) -> tuple[str, ...]:
        return ("eager", "compile", *self.backends, *self.extras)

    @property
    def differentiable(self) -> bool:
        return self.kv_dtype != "float8_e4m3fn"


@dataclass(frozen=True, kw_only=True)
class RopeSpec(HeadsSpec):
    module = "rope"

    def misfit(self, shape: Shape) -> str | None:
        return "D must be even" if shape[3] % 2 else super().misfit(shape)


@dataclass(frozen=True, kw_only=True)
class QuantSpec(OpSpec):
    module = "quantisation"
    direction: Literal["quantise", "dequantise"] = setting("quantise", "To FP8 (e4m3), or back.")
    tile: tuple[int, ...] = setting(
        (1, 128), "The last 2 or 3 dimensions of what shares a scale; 0 spans one.", minimum=0
    )
    scale_order: Literal["row_major", "column_major"] = setting("row_major", "Scales' layout.")
    power_of_two: bool = setting(False, "Round scales up to powers of two, as UE8M0 needs.")

    @property
    def variants(self) -> tuple[str, ...]:
        return super().variants if self.direction == "quantise" else ("eager", "compile")

    @property
    def differentiable(self) -> bool:
        return False

    def misfit(self, shape: Shape) -> str | None:
        fits = 2 <= len(self.tile) <= min(3, len(shape))
        return None if fits else f"op.tile={list(self.tile)} needs 2 or 3 of its dimensions"


@dataclass(frozen=True, kw_only=True)
class LayerSpec(OpSpec):
    module = "layers"
    kind: Literal["embedding", "lora_linear", "routed_experts", "bart_attention"] = setting(
        REQUIRED, "The layer."
    )
    rank: int = setting(16, "LoRA's rank, for lora_linear.", minimum=1)
    experts: int = setting(16, "Routed experts, beside one shared expert.", minimum=1)
    top_k: int = setting(4, "Experts for each token.", minimum=1)
    heads: int = setting(16, "Attention heads, for bart_attention.", minimum=1)

    def misfit(self, shape: Shape) -> str | None:
        if self.kind == "bart_attention" and shape[2] % self.heads:
            return f"op.heads={self.heads} does not divide E={shape[2]}"
        if self.kind == "routed_experts" and self.top_k > self.experts:
            return f"op.top_k={self.top_k} is more than op.experts={self.experts}"
        return None


@dataclass(frozen=True, kw_only=True)
class ChainSpec(OpSpec):
    module = "chains"
    link: Literal["add", "reshape", "view"] = setting(REQUIRED, "The operation that is repeated.")
    depth: int = setting(100, "How often it is repeated.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec(OpSpec):
    module = "optimizers"
    algorithm: str = setting(REQUIRED, "A class of torch.optim, in lower case.")
    fused: bool = setting(False, "Whether torch has a fused form of it.")
    tensors: int = setting(16, "Parameters, each of the given shape.", minimum=1)

    @property
    def variants(self) -> tuple[str, ...]:
        return ("single", "foreach", *(["fused"] if self.fused else []))

    @property
    def differentiable(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class FileOpSpec(OpSpec):
    module = "file"
    path: str = setting(
        REQUIRED,
        "FILE.py:FUNCTION, which returns (function, args) or ({name: function}, args). It receives "
        "whichever of device, dtype and shape it names. FUNCTION defaults to make.",
    )

    @property
    def variants(self) -> tuple[str, ...]:
        """None are known before the file has run."""
        return ()


FAMILIES: Mapping[str, type[OpSpec]] = {
    "pointwise": PointwiseSpec, "reduction": ReductionSpec, "norm": NormSpec, "matmul": MatmulSpec,
    "glu": GluSpec, "loss": LossSpec, "attention": AttentionSpec, "rope": RopeSpec,
    "quantisation": QuantSpec, "layer": LayerSpec, "chain": ChainSpec, "optimizer": OptimizerSpec,
    "file": FileOpSpec,
}  # fmt: skip
