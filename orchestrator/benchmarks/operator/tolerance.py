"""Compares one tensor with what it should be. docs/operator-checks.md gives the rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from .operands import is_inexact

# A variant may be this many times as far from the precise result as the reference is.
MULTIPLE = 4.0
# Rounding errors have tails: this share of the elements may pass their limit, up to MULTIPLE times.
OUTLIER_SHARE = 1e-4
# A most negative value from here on stands for "masked", and says nothing of the others' size.
SENTINEL = -9000.0
# Compared in pieces, so that the check needs little memory beside the tensors themselves.
CHUNK = 2**24
_UNITS = {torch.float32: 1e-5, torch.complex64: 1e-5, torch.float64: 1e-12, torch.complex128: 1e-12}
TF32_UNIT = 1e-3


def unit(dtype: torch.dtype, tf32: bool = False) -> float:
    """The relative error that is always allowed. In float32 it covers any order of sums."""
    if tf32 and dtype in (torch.float32, torch.complex64):
        return TF32_UNIT
    return _UNITS.get(dtype) or torch.finfo(dtype).eps


@dataclass(frozen=True)
class Errors:
    norm: float = 0.0
    # The largest ratio of an element's error to its limit, where that is, and how many are above 1.
    worst: float = 0.0
    place: int = 0
    count: int = 0


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    relative_limit: float
    violation: str | None


class Expected:
    """`precise` is the reference's result in higher precision, or None if there is none.

    `sensitivity` is how far rounding the inputs moves that result, where that has been tried.
    `scale` stands in for the root mean square of a result that is truly zero.
    """

    def __init__(
        self,
        reference: Tensor,
        precise: Tensor | None,
        floor: float,
        sensitivity: float = 0.0,
        scale: float = 0.0,
    ) -> None:
        self.reference, self.exact = reference, not is_inexact(reference)
        usable = precise is not None and precise.shape == reference.shape and not self.exact
        self._precise = precise if precise is not None and usable else reference
        # Without a precise result, the reference's own rounding is part of every difference.
        self._unit = floor * (1 if usable else 2)
        self._margin = self._norm_limit = self.own_error = 0.0
        self._size = self._slack = 1.0
        self.non_finite = 0
        if self.exact or not reference.numel():
            return
        squares = 0.0
        for _, precise, references, _ in self._chunks(reference):
            finite = precise.isfinite() & references.isfinite()
            self.non_finite += int((~finite).sum())
            squares += _squared_norm(_magnitudes(precise.where(finite, 0)))
        size, root = math.sqrt(squares), math.sqrt(reference.numel())
        if usable and size < unit(self._precise.dtype) * scale * root:
            size = scale * root
        info = torch.finfo(reference.dtype)
        smallest = max(info.tiny * info.eps, 1e-37)
        self._size = size or 1.0
        self._margin = max(2 * self._unit * size / root, MULTIPLE * sensitivity, smallest)
        own = self._errors(reference) if usable else Errors()
        self.own_error = own.norm / self._size
        self._slack = max(1.0, MULTIPLE * own.worst)
        least = max(MULTIPLE * sensitivity, smallest) * root
        self._norm_limit = max(MULTIPLE * own.norm, 1.5 * self._unit * size, least)
        if reference.itemsize == 1 and usable:
            # FP8's rounding is so coarse that a multiple of it would let a 10% bias through.
            self._norm_limit = 1.5 * own.norm + 0.01 * size

    def judge(self, got: Tensor) -> Verdict:
        want, limit = self.reference, self._norm_limit / self._size
        if got.shape != want.shape:
            violation = f"has the shape {list(got.shape)}, not {list(want.shape)}"
            return Verdict(math.inf, limit, violation)
        # A loss comes in float32 from some libraries, and in the inputs' dtype from others.
        if got.dtype != want.dtype and (want.ndim or is_inexact(got) == self.exact):
            violation = f"is {got.dtype}, not {want.dtype}".replace("torch.", "")
            return Verdict(math.inf, limit, violation)
        if not want.numel():
            return Verdict(0.0, limit, None)
        errors = self._errors(got.to(want.device))
        relative = errors.norm / self._size
        if errors.count > OUTLIER_SHARE * want.numel() or errors.worst > MULTIPLE:
            place = tuple(map(int, numpy.unravel_index(errors.place, want.shape)))
            digits = "" if self.exact else ".6g"
            found, true = (format(tensor[place].item(), digits) for tensor in (got, self._precise))
            violation = (
                f"is wrong in {errors.count:,} of {want.numel():,} elements; at {list(place)} it "
                f"is {found}, and should be {true}"
            )
            return Verdict(relative, limit, violation)
        if errors.norm > self._norm_limit:
            text = f"is off by {relative:.2g} of its norm throughout, and {limit:.2g} is allowed"
            return Verdict(relative, limit, text)
        return Verdict(relative, limit, None)

    def _chunks(self, got: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """The first element's index, then rows of the precise result, the reference and `got`."""
        dtype = self._precise.dtype
        if not self.exact and dtype.itemsize < 4:
            dtype = torch.float32
        width = got.shape[-1] if got.ndim > 1 and got.shape[-1] <= CHUNK else 1
        matrices = [tensor.reshape(-1, width) for tensor in (self._precise, self.reference, got)]
        rows = CHUNK // width
        for row in range(0, len(matrices[0]), rows):
            precise, references, values = (part[row : row + rows].to(dtype) for part in matrices)
            yield row * width, precise, references, values

    def _errors(self, got: Tensor) -> Errors:
        squares, worst, place, count = 0.0, 0.0, 0, 0
        for start, precise, references, values in self._chunks(got):
            if self.exact:
                error = (values != precise).float()
                ratios = error * 2 * MULTIPLE
            else:
                error, ratios = self._inexact_errors(precise, references, values)
            squares += _squared_norm(error)
            highest, at = ratios.flatten().max(0)
            if highest.item() > worst:
                worst, place = highest.item(), start + int(at)
            count += int((ratios > 1).sum())
        return Errors(math.sqrt(squares), worst, place, count)

    def _inexact_errors(
        self, precise: Tensor, references: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        error = (values - precise).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
        if self.non_finite:
            # Where the reference overflows anything goes; a true NaN or infinity must stay.
            fine = precise.isfinite() | (values == precise) | (values == references)
            fine |= values.isnan() & (precise.isnan() | references.isnan())
            finite = precise.isfinite() & references.isfinite()
            error = error.where(finite, torch.where(fine, 0.0, math.inf))
            precise = precise.where(finite, 0)
        sizes = _magnitudes(precise)
        # A masked element is right if it is as the reference has it.
        error = error.where((sizes > 0) | (values != references), 0)
        # Cancellation leaves errors of the size of a row's large values in its small ones.
        margins = (2 * self._unit * sizes.amax(1, keepdim=True)).clamp_(min=self._margin)
        return error, error / (self._slack * (margins + 4 * self._unit * precise.abs()))


def _magnitudes(precise: Tensor) -> Tensor:
    """Absolute values, with 0 for a sentinel."""
    if precise.is_complex() or precise.numel() < 2 or (lowest := precise.min()) > SENTINEL:
        return precise.abs()
    masked = precise == lowest
    return precise.abs().masked_fill_(masked, 0) if masked.sum() > 1 else precise.abs()


def _squared_norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2
