"""Intercepts c10d collectives in the dispatcher: to count them, or to emulate the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import torch_internals
from ..results.timeline import Message

# For each of torch's operators: its kind, and the argument with the buffer that nccl-tests counts.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}


@dataclass(frozen=True)
class CollectiveCall:
    """`ranks` are the global ones that take part."""

    kind: str
    size_bytes: int
    ranks: tuple[int, ...]

    @property
    def message(self) -> Message:
        first, second, *_ = self.ranks
        return Message(self.kind, len(self.ranks), second - first, first, self.size_bytes)


# It gets a call. It may return what is to be told that the stand-in is done, which in turn returns
# what is to be told whenever the collective is waited for.
OnCall = Callable[[CollectiveCall], Callable[[], Callable[[], None]] | None]


@contextmanager
def intercepted(*, mute: bool, on_call: OnCall | None = None) -> Iterator[None]:
    """With `mute` nothing is sent, and outputs get values of a usual size from this rank's own."""

    def handle(
        name: str, values: tuple[Any, ...], group: dist.ProcessGroup
    ) -> tuple[list[Tensor], Callable[[], None] | None] | None:
        (kind, counted), done = OPERATORS[name], None
        if on_call is not None and group.size() > 1:
            ranks = dist.get_process_group_ranks(group)
            if kind in ("send", "recv"):
                ranks = [ranks[group.rank()], ranks[values[2]]]
            size = sum(t.numel() * t.element_size() for t in _tensors(values[counted]))
            size *= group.size() if kind in ("gather", "scatter") else 1
            done = on_call(CollectiveCall(kind, size, tuple(ranks)))
        if not mute:
            return None
        with torch.no_grad():
            _stand_in(name, kind, values[0], values[1])
        # A pipeline waits for its sends at the end of the step, and NCCL frees them before that.
        return [] if kind == "send" else _tensors(values[0]), done and done()

    with torch_internals.intercepted_collectives(OPERATORS, handle):
        yield
    # torch keeps the kernels that it was given, and through them all that `on_call` knows.
    on_call = None


def _stand_in(name: str, kind: str, outputs: Any, inputs: Any) -> None:
    """Leftover memory would do for the shapes, but a GPU runs faster on zeros and NaN."""
    if kind == "recv":
        for tensor in outputs:
            # Integers that stages exchange are votes, on which they agree.
            tensor.normal_() if tensor.is_floating_point() else tensor.fill_(1)
    elif kind in ("all_gather", "gather", "reduce_scatter", "all_to_all", "scatter"):
        targets, sources = _tensors(outputs), _tensors(inputs)
        by_rank = name == "allgather_coalesced_"
        for number, target in enumerate(targets if sources else ()):
            at = number % len(sources) if by_rank else number * len(sources) // len(targets)
            _fill(target, sources[at])


def _fill(target: Tensor, source: Tensor) -> None:
    """With one kernel where `source` is a whole part of `target`, or `target` one of it."""
    flat, count = source.reshape(-1), target.numel()
    size = flat.numel()
    if not size or not count:
        target.zero_()
    elif count <= size:
        target.copy_(flat[:count].view(target.shape))
    elif count % size == 0 and target.is_contiguous():
        # The source may lie inside the target, where it would be copied onto itself.
        rows, inside = target.view(-1, size), flat.data_ptr() - target.data_ptr()
        own = inside // flat.nbytes
        parts = (rows[:own], rows[own + 1 :]) if 0 <= inside < target.nbytes else (rows,)
        for part in parts:
            _repeat(part, flat)
    else:
        target.copy_(flat.repeat(-(-count // size))[:count].view(target.shape))


def _repeat(rows: Tensor, flat: Tensor) -> None:
    """A copy that repeats its source moves an element at a time, so wide ones are much faster."""
    counts = rows.storage_offset(), flat.storage_offset(), len(flat)
    alike = rows.stride(-1) == flat.stride(-1) == 1 and rows.dtype == flat.dtype
    if alike and not any(count * flat.element_size() % 8 for count in counts):
        rows, flat = rows.view(torch.int64), flat.view(torch.int64)
    rows.copy_(flat)


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [t for item in value for t in _tensors(item)]
