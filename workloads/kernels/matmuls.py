"""Gives each large matmul the algorithm that is fastest for it on this GPU."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .cublaslt import ALIGNMENT, Algorithm, Library, Matmul
from .internals import Kernels, is_compiling, replaced_kernels

# A smaller matmul takes less time than its launch.
LEAST_FLOPS = 2**34
# A model whose sizes keep changing would otherwise never stop.
MOST_SHAPES = 64
# A smaller gain than this may be noise.
GAIN = 0.005
# The places in each round. cuBLAS proposes its best guesses first.
ROUNDS = (9, 4, 2)
SETTLING_MS, TURN_MS = 60.0, 110.0
_OPERATORS = [op + form for op in ("mm", "addmm") for form in ("", ".out", ".dtype", ".dtype_out")]


class Tuner:
    """Stands in for torch's kernels. `choose` gets a matmul and torch's own way to compute it."""

    def __init__(self, choose: Callable[[Matmul, Algorithm], Algorithm | None]) -> None:
        self.learns = True
        # None where torch's own is best.
        self.chosen: dict[Hashable, Algorithm | None] = {}
        self._choose = choose

    def _multiply(self, torchs: Kernels, name: str, *args: Any, **named: Any) -> Tensor:
        terms: Any = args if name.startswith("addmm") else (None, *args)
        matmul = _matmul(*terms, **named)
        algorithm = matmul and self._algorithm(matmul, torchs)
        if matmul is None or algorithm is None:
            # Torch makes its own output, which should not stand beside this one.
            del matmul
            return torchs(name, *args, **named)
        algorithm(matmul)
        return matmul.out

    def _algorithm(self, matmul: Matmul, torchs: Kernels) -> Algorithm | None:
        forms = ((each.shape, each.stride(), each.dtype) for each in matmul[:3])
        key = (*forms, matmul.out.device, matmul.bias is None)
        # A race overwrites the output, so a sum can only take what a plain matmul has found.
        may_race = self.learns and not matmul.adds and len(self.chosen) < MOST_SHAPES
        if may_race and key not in self.chosen and not _is_capturing(matmul.out):
            self.chosen[key] = self._choose(matmul, partial(_by_torch, torchs))
        return self.chosen.get(key)

    def installed(self, device: str) -> AbstractContextManager[None]:
        return replaced_kernels(_OPERATORS, device.upper(), self._multiply)


def _matmul(
    term: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype | None = None,
    *, alpha: complex = 1, beta: complex = 1, out: Tensor | None = None,
) -> Matmul | None:  # fmt: skip
    """Of addmm's arguments. None for what is left to torch, which also refuses bad ones."""
    if a.dim() != 2 or b.dim() != 2 or 2 * a.numel() * b.shape[1] < LEAST_FLOPS:
        return None
    shape, dtype = (a.shape[0], b.shape[1]), dtype or a.dtype
    if not (
        a.shape[1] == b.shape[0]
        and a.dtype == b.dtype in (torch.bfloat16, torch.float16)
        and dtype in (a.dtype, torch.float32)
        and alpha == beta == 1
        and all(_by_rows(each) or _by_rows(each.T) for each in (a, b))
        and (out is None or (out.shape == shape and out.dtype == dtype and _by_rows(out)))
        and all(each is None or _is_at_hand(each, a.device) for each in (term, a, b, out))
        and not torch.are_deterministic_algorithms_enabled()
        and not is_compiling()
        and not any(_shares_memory(each, out) for each in (a, b, None if term is out else term))
    ):
        return None
    if out is not None and term is out:
        return Matmul(a, b, out, adds=True)
    if term is not None and not (
        term.shape == shape[1:] and term.is_contiguous() and term.dtype == dtype == a.dtype
    ):
        return None
    return Matmul(a, b, a.new_empty(shape, dtype=dtype) if out is None else out, term)


def _by_rows(matrix: Tensor) -> bool:
    return min(matrix.shape) > 1 and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]


def _is_at_hand(tensor: Tensor, device: torch.device) -> bool:
    current = not tensor.is_cuda or device.index == torch.cuda.current_device()
    return current and tensor.device == device and tensor.data_ptr() % ALIGNMENT == 0


def _shares_memory(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return False
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _by_torch(torchs: Kernels, matmul: Matmul) -> Tensor:
    a, b, out, bias, _ = matmul
    if bias is not None:
        return torchs("addmm.out", bias, a, b, out=out)
    if out.dtype == a.dtype:
        return torchs("mm.out", a, b, out=out)
    return torchs("mm.dtype_out", a, b, out.dtype, out=out)


def fastest(library: Library, matmul: Matmul, torchs: Algorithm) -> Algorithm | None:
    """A knock-out of long rounds, in which the clock settles to each algorithm's draw of power.

    At its power limit, a GPU is fastest with the algorithm that takes the least energy. Short
    rounds share one clock, and so favour those that draw the most.
    """
    total_ms = dict.fromkeys([torchs, *library.algorithms(matmul)], 0.0)
    if len(total_ms) == 1:
        return None
    # The first call of each loads its code.
    _race(list(total_ms), matmul, calls=1)
    (once_ms,) = _race([torchs], matmul, calls=4)
    calls, untimed = (1 + int(ms / once_ms) for ms in (TURN_MS, SETTLING_MS))
    for places in ROUNDS:
        left = sorted(total_ms, key=total_ms.__getitem__)[:places]
        rounds = zip(left, _race(left, matmul, calls, untimed), strict=True)
        total_ms = {each: total_ms[each] + ms for each, ms in rounds}
    best = min(total_ms, key=total_ms.__getitem__)
    return best if total_ms[best] < (1 - GAIN) * total_ms.get(torchs, math.inf) else None


def _race(
    algorithms: Sequence[Algorithm], matmul: Matmul, calls: int, untimed: int = 0
) -> list[float]:
    """The ms of a call in each round. The first round starts from rest, and so settles longer."""
    spans = []
    for number, algorithm in enumerate(algorithms):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(untimed if number else 2 * untimed):
            algorithm(matmul)
        start.record()
        for _ in range(calls):
            algorithm(matmul)
        end.record()
        spans.append((start, end))
    torch.cuda.current_stream().synchronize()
    return [start.elapsed_time(end) / calls for start, end in spans]


@contextmanager
def tuning() -> Iterator[Tuner]:
    with Library() as library, (tuner := Tuner(partial(fastest, library))).installed("cuda"):
        yield tuner


@contextmanager
def tuned_matmuls() -> Iterator[None]:
    """Inside it, in every thread, a large 16-bit matmul on a GPU runs by its fastest algorithm.

    The first matmul of each shape takes about 3 s, and waits for the device. No other thread
    may multiply while it begins or ends.
    """
    if torch.version.cuda is None:
        yield
        return
    with tuning():
        yield
