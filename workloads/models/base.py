"""What every model's spec tells the planner, and the arithmetic that the transformers share."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Literal

from ..base import BuildRequest, Flops, Model, setting

Part = Literal[
    "whole", "embedding", "norm", "attention", "sdpa", "qkv_rope", "mlp", "activation", "block",
    "blocks", "loss",
]  # fmt: skip
PARTS_WITHOUT_WEIGHTS = ("sdpa", "activation")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str = setting("", "The code that builds the model.")
    name: str | None = setting(None, "The name in results; by default that of the config file.")

    # Which of `batch_size` and `seq_len` it takes, and the batch that it would like on a GPU.
    sizes: ClassVar[tuple[str, ...]] = ("batch_size", "seq_len")
    default_batch_size: ClassVar[int] = 8
    # Its code changes the process that imports it, so no other case may share that.
    needs_own_workers: ClassVar[bool] = False
    # Whether phase=generate can run it.
    generates: ClassVar[bool] = False

    @property
    def title(self) -> str:
        """What results call it, unless a config or the user gives it a name of its own."""
        return self.family

    @property
    def packages(self) -> tuple[str, ...]:
        """The optional packages that it needs."""
        return ()

    @property
    def parameters(self) -> int | None:
        """Of the whole model, with tied weights counted once; None if only building it can tell."""
        return None

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def has_blocks(self) -> bool:
        return getattr(self, "part", "whole") in ("whole", "block", "blocks")

    @property
    def has_loss(self) -> bool:
        return getattr(self, "part", "whole") in ("whole", "loss")

    def count_parameters(self) -> int | None:
        """As `parameters`, but it may import torch. It allocates no weights."""
        return self.parameters

    def longest(self) -> int | None:
        return None

    def longest_default(self) -> int | None:
        """What seq_len=auto stays within. It may read a file, on the machine that runs the case."""
        return self.longest()

    def conflicts(self) -> Iterator[str]:
        """Why these arguments do not go together."""
        yield from ()

    def training_bytes(self, rows: int, seq_len: int) -> int | None:
        """A rough size of an eager, unsharded step under autocast, to choose a default batch."""
        return None

    def build(self, request: BuildRequest) -> Model:
        return self.code().build(self, request)

    def code(self) -> ModuleType:
        """The module that has its family's name. It imports torch."""
        return importlib.import_module(f"{__package__}.{self.family}")


@dataclass(frozen=True, kw_only=True)
class SyntheticSpec(ModelSpec):
    """A model whose inputs we draw."""

    fresh_batches: bool = setting(False, "Draw a new batch for each step, on the device.")


@dataclass(frozen=True, kw_only=True)
class LanguageSpec(SyntheticSpec):
    min_seq_len: int | None = setting(
        None, "Draw fresh batches, each with a length from this to seq_len.", minimum=2
    )


@dataclass(frozen=True)
class Anatomy:
    """The parameters in the matmuls that one token passes: of one block, and of the head."""

    layers: int
    qkv: int
    project: int
    mlp: int
    head: int
    # Query heads times their size.
    attention_width: int

    def block(self, seq_len: int) -> int:
        """The multiplications of one token's forward."""
        return self.qkv + 2 * self.attention_width * seq_len + self.project + self.mlp

    def flops(self, part: str, rows: int, seq_len: int) -> Flops:
        """6N + 12·layers·width·seq_len a token for the whole, a third of it forward.

        This is the convention that published MFU figures use. It charges attention for every
        query-key pair, with or without a causal mask.
        """
        sdpa = 2 * self.attention_width * seq_len
        attention, block = self.qkv + sdpa + self.project, self.block(seq_len)
        matmuls = {
            "whole": self.layers * block + self.head, "blocks": self.layers * block, "block": block,
            "attention": attention, "sdpa": sdpa, "qkv_rope": self.qkv, "mlp": self.mlp,
            "loss": self.head,
        }  # fmt: skip
        forward = 2 * rows * seq_len * matmuls.get(part, 0)
        return Flops(forward=forward, backward=2 * forward)
