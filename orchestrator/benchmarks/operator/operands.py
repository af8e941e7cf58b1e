"""The inputs that all variants share, with a copy to tell whether one has changed them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...workloads.base import Batch
from ...workloads.ops.base import Operator, Unsupported
from ...workloads.usercalls import map_tensors, tensors_in

HIGHER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
# Exact in every floating dtype, and it keeps signs, ranges and definiteness.
FRESH_SCALE = 0.75
# No kernel cares about a multiple of this many elements in an address.
ALIGNMENT = 512


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def higher_dtype(tensor: Tensor, floats: torch.dtype | None) -> torch.dtype:
    """`floats`, if it is given, is that of every floating tensor."""
    own = HIGHER.get(tensor.dtype, tensor.dtype)
    return floats if floats and tensor.is_floating_point() else own


class Operands:
    """`live` is what variants see: the inputs, then the gradients of the outputs."""

    def __init__(self, operator: Operator, gradients: bool) -> None:
        self._structure = (operator.inputs.args, dict(operator.inputs.kwargs))
        self._originals = list({id(t): t for t in tensors_in(operator.inputs)}.values())
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in self._originals):
            raise Unsupported("sparse and nested inputs cannot be checked; hold them in a closure")
        self._fixed, self.from_user = operator.fixed, operator.from_user
        # What the reference's first call shows: the inputs that it writes, and its other weights.
        self.effects: list[int] | None = None
        self.weights: list[Tensor] | None = None
        # The originals are only ever read: they may be a caller's own.
        self._saved = [tensor.detach() for tensor in self._originals]
        self.live = [_copy(tensor) for tensor in self._saved]
        self.count = len(self.live)
        marked = [index for index, tensor in enumerate(self._originals) if tensor.requires_grad]
        if gradients and operator.differentiable is not None:
            marked = list(operator.differentiable)
        elif gradients and not marked:
            marked = list(range(self.count))
        self.differentiable = [index for index in marked if is_inexact(self.live[index])]
        for index in self.differentiable:
            self.live[index].requires_grad_()

    @property
    def inputs(self) -> list[Tensor]:
        return self.live[: self.count]

    @property
    def cotangents(self) -> list[Tensor]:
        return self.live[self.count :]

    def batch(self, inputs: Sequence[Tensor]) -> Batch:
        """The operator's arguments with `inputs` in the places of its tensors."""
        by_id = {id(original): new for original, new in zip(self._originals, inputs, strict=True)}
        return Batch(*map_tensors(lambda tensor: by_id[id(tensor)], self._structure))

    def add_cotangents(self, outputs: Sequence[Tensor]) -> None:
        """Random ones, so that a backward that ignores them shows. A loss gets its usual 1."""
        for output in outputs:
            generator = torch.Generator(output.device).manual_seed(len(self.live))
            cotangent = torch.ones_like(output)
            self._saved.append(cotangent.normal_(generator=generator) if output.ndim else cotangent)
            self.live.append(cotangent.clone())

    def higher(
        self,
        jitter_seed: int | None = None,
        dtype: torch.dtype | None = None,
        rounding: torch.dtype | None = None,
    ) -> list[Tensor] | None:
        """Copies of `live` in `dtype`, or else in higher precision if there is one.

        With a seed they are moved as far as rounding to `rounding`, or to their own dtype, would.
        """
        if not any(tensor.dtype in HIGHER for tensor in self._saved):
            return None
        copies = []
        for saved, live in zip(self._saved, self.live, strict=True):
            copy = saved.to(higher_dtype(saved, dtype), copy=True)
            if jitter_seed is not None and saved.dtype in HIGHER:
                generator = torch.Generator(copy.device).manual_seed(jitter_seed)
                spread = torch.finfo(rounding or saved.dtype).eps / 4
                copy = copy * torch.empty_like(copy).normal_(1, spread, generator=generator)
            copies.append(copy.requires_grad_(live.requires_grad))
        return copies

    def written(self) -> list[int]:
        pairs = enumerate(zip(self.live, self._saved, strict=True))
        return [index for index, (live, saved) in pairs if not identical(live.detach(), saved)]

    def changed(self) -> str | None:
        """The name of the first tensor that is not as it should be."""
        for index in self.written():
            return f"input {index}" if index < self.count else "the gradient of its output"
        return None

    @torch.no_grad()
    def restore(self) -> None:
        for live, saved in zip(self.live, self._saved, strict=True):
            if live.shape != saved.shape:
                live.data = _copy(saved)
            unbroadcast(live, live).copy_(unbroadcast(saved, live))

    def refresh(self, shift: bool) -> Callable[[], None]:
        """Puts new values into the same tensors, which defeats a cache keyed on their addresses.

        Returns what undoes it. Without `shift` the values are only scaled.
        """
        earlier = self._saved

        def fresh(index: int, tensor: Tensor) -> Tensor:
            if index in self._fixed or _is_offsets(tensor):
                return tensor
            if tensor.itemsize == 1 and tensor.is_floating_point():
                return fresh(index, tensor.half()).to(tensor.dtype)
            moved = tensor.roll(1, -1) if shift and tensor.ndim else tensor
            return moved * FRESH_SCALE if is_inexact(tensor) else moved

        def undo() -> None:
            self._saved = earlier
            self.restore()

        self._saved = [fresh(index, tensor) for index, tensor in enumerate(earlier)]
        self.restore()
        # Where elements overlap in memory, only what was really written can be the standard.
        if self.from_user:
            self._saved = [tensor.detach().clone() for tensor in self.live]
        return undo


def _is_offsets(tensor: Tensor) -> bool:
    """Sorted integers may be where sequences start, and a kernel could crash on others."""
    integers = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 1
    return integers and bool((tensor[1:] >= tensor[:-1]).all())


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, which `clone` drops for a slice or a broadcast."""
    offset = int(tensor.storage_offset()) % ALIGNMENT
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    room = tensor.new_empty(offset + reach + 1 if tensor.numel() else 0, requires_grad=False)
    copy = room.set_(room.untyped_storage(), offset, tensor.shape, tensor.stride())
    unbroadcast(copy, copy).copy_(unbroadcast(tensor, copy))
    return copy


def unbroadcast(tensor: Tensor, like: Tensor) -> Tensor:
    if 0 not in like.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def identical(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.is_floating_point():
        # By their bits, as NaN is not equal to itself.
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.itemsize]
        first, second = first.view(bits), second.view(bits)
    return torch.equal(first, second)
