"""Compares one tensor with what it should be. docs/operator-checks.md gives the rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from .operands import is_inexact

# A variant may be this many times as far from the truth as the reference is.
MULTIPLE = 4.0
# Compared in pieces, so that the check needs little memory beside the tensors themselves.
CHUNK = 2**24
_UNITS = {torch.float32: 1e-5, torch.complex64: 1e-5, torch.float64: 1e-12, torch.complex128: 1e-12}
TF32_UNIT = 1e-3


def unit(dtype: torch.dtype, tf32: bool = False) -> float:
    """The relative error that is always allowed. In float32 it leaves room for another sum order."""
    if tf32 and dtype in (torch.float32, torch.complex64):
        return TF32_UNIT
    return _UNITS.get(dtype) or torch.finfo(dtype).eps


@dataclass(frozen=True)
class Errors:
    norm: float
    # Beyond the limit for an element: by how much at worst, where, and how many are.
    excess: float
    place: int
    count: int


@dataclass(frozen=True)
class Verdict:
    relative_error: float
    relative_limit: float
    fault: str | None


class Expected:
    """`truth` is the reference's result in higher precision, or None if there is none."""

    def __init__(self, reference: Tensor, truth: Tensor | None, floor: float) -> None:
        self.reference = reference
        self.exact = not is_inexact(reference)
        usable = truth is not None and truth.shape == reference.shape and not self.exact
        self._truth = truth if truth is not None and usable else reference
        self._rtol = self._atol = self._norm_limit = self.own_error = 0.0
        self._size, self.non_finite = 1.0, 0
        if self.exact or not reference.numel():
            return
        squares = 0.0
        for _, truths, references, _ in self._chunks(reference):
            finite = truths.isfinite() & references.isfinite()
            squares += (
                torch.linalg.vector_norm(truths.where(finite, 0).abs(), dtype=torch.float64).item()
                ** 2
            )
            self.non_finite += int((~finite).sum())
        size, root = math.sqrt(squares), math.sqrt(reference.numel())
        # Without a truth, the reference's own rounding is part of every difference.
        floor *= 1 if usable else 2
        info = torch.finfo(reference.dtype)
        self._size, self._rtol = size or 1.0, 4 * floor
        self._atol = 2 * floor * size / root + info.tiny * info.eps
        own = self._errors(reference) if usable else Errors(0.0, 0.0, 0, 0)
        self.own_error = own.norm / self._size
        self._atol = max(self._atol, MULTIPLE * (own.excess + self._atol) if own.count else 0.0)
        self._atol = max(self._atol, 2 * MULTIPLE * own.norm / root)
        self._norm_limit = max(MULTIPLE * own.norm, floor * size * (2 if root < 4 else 1))

    def judge(self, got: Tensor) -> Verdict:
        want, limit = self.reference, self._norm_limit / self._size
        if got.shape != want.shape:
            return Verdict(
                math.inf, limit, f"has the shape {list(got.shape)}, not {list(want.shape)}"
            )
        # A loss comes in float32 from some libraries, and in the inputs' dtype from others.
        if got.dtype != want.dtype and (want.ndim or is_inexact(got) == self.exact):
            return Verdict(
                math.inf, limit, f"is {got.dtype}, not {want.dtype}".replace("torch.", "")
            )
        if not want.numel():
            return Verdict(0.0, limit, None)
        errors = self._errors(got.to(want.device))
        relative, fault = errors.norm / self._size, None
        if errors.count:
            place = tuple(map(int, numpy.unravel_index(errors.place, want.shape)))
            fault = (
                f"is wrong in {errors.count:,} of {want.numel():,} elements; at {list(place)} it is "
                f"{got[place].item():.6g}, and should be {self._truth[place].item():.6g}"
            )
        elif errors.norm > self._norm_limit + self._atol * (self._norm_limit == 0):
            fault = f"is off by {relative:.2g} of its norm throughout, and {limit:.2g} is allowed"
        return Verdict(relative, limit, fault)

    def _chunks(self, got: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        dtype = self._truth.dtype
        if not self.exact and dtype.itemsize < 4:
            dtype = torch.float32
        flat = [tensor.reshape(-1) for tensor in (self._truth, self.reference, got)]
        for start in range(0, got.numel(), CHUNK):
            truths, references, values = (part[start : start + CHUNK].to(dtype) for part in flat)
            yield start, truths, references, values

    def _errors(self, got: Tensor) -> Errors:
        squares, excess, place, count = 0.0, 0.0, 0, 0
        for start, truths, references, values in self._chunks(got):
            if self.exact:
                beyond = error = (values != truths).float()
            else:
                error = (values - truths).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
                if self.non_finite:
                    # Where the reference overflows anything goes; a true NaN or infinity must stay.
                    fine = truths.isfinite() | (values == truths) | (values == references)
                    fine |= values.isnan() & (truths.isnan() | references.isnan())
                    finite = truths.isfinite() & references.isfinite()
                    error = error.where(finite, torch.where(fine, 0.0, math.inf))
                    truths = truths.where(finite, 0)
                beyond = error - (self._atol + self._rtol * truths.abs())
            squares += torch.linalg.vector_norm(error, dtype=torch.float64).item() ** 2
            if wrong := int((beyond > 0).sum()):
                worst, at = beyond.max(0)
                count += wrong
                if worst.item() > excess:
                    excess, place = worst.item(), start + int(at)
        return Errors(math.sqrt(squares), excess, place, count)
