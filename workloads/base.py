"""What a workload is asked for and what it hands back. Importable without torch."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Mapping
from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import nn

REQUIRED: Any = MISSING
BACKWARD_PHASES = ("train", "forward_backward", "backward")
# An embedding multiplies nothing, but each backward writes and adds a gradient of its whole size.
# Those 12 bytes a weight take a GPU as long as this many tokens take to train a weight in a matmul.
TABLE_COST = 400


def setting(
    default: Any,
    doc: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    choices: tuple[str, ...] = (),
    parse: Callable[[Any, str], Any] | None = None,
    takes: str = "",
) -> Any:
    """A dataclass field that users may set, with its help text and the range of its numbers.

    `choices` stand in for a Literal. `parse` converts a value, given with its key, where the type
    alone cannot; `takes` then says in words what it accepts.
    """
    limits = {"minimum": minimum, "maximum": maximum, "above": above, "choices": choices}
    return field(default=default, metadata={"doc": doc, "parse": parse, "takes": takes, **limits})


class WorkloadError(Exception):
    """A workload does not keep its side of the contract. The message says what to change."""


@dataclass(frozen=True)
class BuildRequest:
    """One data-parallel rank's share of a case. `batch_size` is that of one micro-batch."""

    device: torch.device
    dtype: torch.dtype
    batch_size: int | None
    seq_len: int | None
    seed: int
    micro_batches: int = 1
    rank: int = 0
    ranks: int = 1
    # The dtype of matmuls, where autocast makes it differ from the weights' `dtype`.
    compute_dtype: torch.dtype | None = None

    @property
    def rows(self) -> range:
        """The numbers of this rank's samples in the global batch."""
        count = (self.batch_size or 0) * self.micro_batches
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def data_seed(self) -> int:
        """For a stream of batches. It fits NumPy's 32 bits."""
        return derive_seed(self.seed, f"data {self.rank}") % 2**32


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a module."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Splits:
    """How a built-in transformer can be divided. It has `embed`, `blocks`, `loss` and `place`.

    `roles` says for a pattern of module names what tensor parallelism does with it. `fused` names
    the layers that are several in one, and how many. `entry` and `exit` are the children that
    `embed` and `loss` use.
    """

    roles: Mapping[str, str]
    entry: tuple[str, ...]
    exit: tuple[str, ...] = ("norm", "head")
    fused: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class StageCosts:
    """What the embedding and the head cost a micro-batch, counted in blocks."""

    entry: float
    exit: float

    @classmethod
    def of(cls, block: float, table: int, tokens: int) -> StageCosts:
        """From the multiplications of a token's forward in a block, and the embedding's size."""
        return cls(TABLE_COST * table / (tokens * block), table / block)


@dataclass(frozen=True)
class Staging:
    """How a model becomes a pipeline. `width` is that of the stream between its stages.

    `costs` takes the tokens of a micro-batch. `cut` takes a range of blocks and whether the stage
    is the first and the last. Its module takes the tokens or the stream, and `targets`.
    """

    width: int
    costs: Callable[[int], StageCosts]
    cut: Callable[[range, bool, bool], nn.Module]


@dataclass(frozen=True)
class Structure:
    """What a model tells the parallel code.

    Blocks are the units of sharding, checkpointing and per-block compilation. Weights that are
    tied across blocks are found from the module itself.
    """

    blocks: tuple[nn.Module, ...]
    splits: Splits | None = None
    # It raises if the model cannot be cut.
    staging: Callable[[], Staging] | None = None
    # The layers that route tokens to experts.
    mixtures: tuple[nn.Module, ...] = ()
    # Once a pipeline has cut the model: what this rank calls in place of it.
    stages: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class Flops:
    """Floating-point operations of one call, without any recomputation."""

    forward: int
    backward: int | None

    def of_phase(self, phase: str) -> int | None:
        both = None if self.backward is None else self.forward + self.backward
        forward = dict.fromkeys(("forward", "inference"), self.forward) | {"generate": None}
        return {**forward, "backward": self.backward, "forward_backward": both, "train": both}[
            phase
        ]


@dataclass(frozen=True)
class DecodeRequest:
    """`length` is that of the prompt and the new tokens. A `static` cache keeps its shape."""

    device: torch.device
    dtype: torch.dtype
    rows: int
    length: int
    new_tokens: int
    tensor_ranks: int
    static: bool
    captured: bool


class Decoding(Protocol):
    """A model with a KV cache. `call` runs it. Both passes return the next token's logits."""

    # The weights that this rank reads for one token. None if a router chooses among them.
    weight_bytes: int | None

    def prefill(self, call: Callable[..., Any], prompt: Batch) -> torch.Tensor: ...

    def decode(self, call: Callable[..., Any], tokens: torch.Tensor) -> torch.Tensor: ...

    def cache_bytes(self, filled: int) -> int:
        """Of the part in use, now that it holds so many positions."""


@dataclass(frozen=True)
class Model:
    """A plain single-device module and its inputs.

    A module on the meta device comes with `initialise`, which fills the full tensor of the
    parameter with the given name. `rows` and `seq_len` are those of one micro-batch, if known.
    `flops` is None where they have to be counted from a run. A piece of a model has no loss, but
    `onward`, which turns its output into something to start backward from.

    `batches` serve every step, or only the first if there is a `stream` of later micro-batches.
    `flops_at` gives the FLOPs of one of those from its tokens per sample. Where they have to be
    counted, `batch_at` makes one of a given sequence length.
    """

    module: nn.Module
    batches: tuple[Batch, ...]
    structure: Structure
    rows: int | None
    seq_len: int | None
    flops: Flops | None = None
    initialise: Callable[[str, torch.Tensor], None] | None = None
    onward: Callable[[Any], torch.Tensor | None] | None = None
    stream: Generator[Batch, None, None] | None = None
    flops_at: Callable[[int], Flops] | None = None
    batch_at: Callable[[int], Batch] | None = None
    # Builds the module whose FLOPs are counted, where its own kernels cannot run without weights.
    for_counting: Callable[[], nn.Module] | None = None
    # What was built from another package's config: its class and its task.
    architecture: str | None = None
    task: str | None = None
    # The keys of its spec that the user set, and that this task has no use for.
    ignored: tuple[str, ...] = ()
    # Prepares it for phase=generate, once it has its weights.
    decoding: Callable[[DecodeRequest], Decoding] | None = None


def derive_seed(seed: int, name: str) -> int:
    """A 63-bit seed for `name`, the same in every process."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
