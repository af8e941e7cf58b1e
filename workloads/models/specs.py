"""The arguments of each model family, and what can be worked out from them without torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from ..base import REQUIRED, Flops, Model, Request, setting
from ..formulas import transformer_flops


@dataclass(frozen=True, kw_only=True)
class Gpt2Spec:
    """GPT-2 with tied embeddings, random weights and synthetic tokens."""

    family: Literal["gpt2"] = setting("gpt2", "The code that builds the model.")
    name: str | None = setting(None, "The name in results; by default that of the config file.")
    layers: int = setting(12, "Transformer blocks.", minimum=1)
    width: int = setting(768, "Size of the residual stream.", minimum=1)
    heads: int = setting(12, "Attention heads; they must divide the width.", minimum=1)
    vocab_size: int = setting(50304, "Tokens in the vocabulary.", minimum=2)
    max_seq_len: int = setting(1024, "Positions in the position embedding.", minimum=1)
    dropout: float = setting(0.0, "Dropout probability.", minimum=0, maximum=1)
    bias: bool = setting(True, "Biases in the linear layers and the norms.")

    @property
    def parameters(self) -> int:
        """The number of parameters, with the tied embedding counted once."""
        vectors = self.layers * (13 if self.bias else 2) + (2 if self.bias else 1)
        return self.matmul_parameters + (self.max_seq_len + vectors) * self.width

    @property
    def matmul_parameters(self) -> int:
        """The parameters that take part in matrix products."""
        return 12 * self.layers * self.width**2 + self.vocab_size * self.width

    def flops(self, rows: int, seq_len: int) -> Flops:
        return transformer_flops(
            matmul_parameters=self.matmul_parameters,
            layers=self.layers,
            width=self.width,
            seq_len=seq_len,
            rows=rows,
        )

    def training_bytes(self, rows: int, seq_len: int) -> int:
        """A rough size of an eager, unsharded step under autocast, to choose a default batch."""
        per_token = 40 * self.layers * self.width + 12 * self.vocab_size
        return 18 * self.parameters + rows * seq_len * per_token

    def build(self, request: Request) -> Model:
        from . import gpt2

        return gpt2.build(self, request)


@dataclass(frozen=True, kw_only=True)
class FileSpec:
    """A model that a function in the user's own file makes."""

    family: Literal["file"] = setting("file", "The code that builds the model.")
    name: str | None = setting(None, "The name in results; by default that of the config file.")
    path: str = setting(
        REQUIRED,
        "FILE.py:FUNCTION, which returns (module, inputs). It receives whichever of device, "
        "dtype, shape, batch_size and seq_len it names. FUNCTION defaults to make.",
    )
    blocks: str | None = setting(
        None,
        "Class name of the blocks to shard, checkpoint or compile one by one. By default, the "
        "members of the outermost ModuleList, ModuleDict or Sequential containers.",
    )

    def build(self, request: Request) -> Model:
        from . import file

        return file.build(self, request)


ModelSpec = Gpt2Spec | FileSpec
FAMILIES: Mapping[str, type[ModelSpec]] = MappingProxyType({"gpt2": Gpt2Spec, "file": FileSpec})
