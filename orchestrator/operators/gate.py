"""The correctness gate: outputs and gradients of each variant against those of the reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..records.group import RANDOM
from ..workloads.ops.base import Operator
from .calls import Call, CallFailed
from .operands import is_inexact
from .tolerance import Expected, unit
from .truth import find_truths, tf32_allowed

WEAK_ERROR = 0.1
SAMPLE_ELEMENTS = 4096
DECLARE = "If that is meant, declare it: orchestrator.Variant(function, consumes_inputs=True)."


@dataclass(frozen=True)
class Checked:
    """`sample` is a little of the results, enough to tell whether later ones are the same."""

    fault: str | None = None
    record: dict[str, Any] = field(default_factory=dict)
    sample: tuple[Tensor, ...] = ()


class Gate:
    """What the reference gives for the operands' present values."""

    def __init__(self, operator: Operator, reference: Call, device: torch.device) -> None:
        self._operands, self._device, self._reference = reference.operands, device, reference
        with _same_randomness(device) as drew:
            results = reference.results()
        self.random = drew[0]
        self._operands.restore()
        # A user's variants may all write into one buffer, which the next call overwrites.
        self._returned = results if operator.from_user else {}
        if operator.from_user:
            results = {name: result.clone() for name, result in results.items()}
        self.sample = _sample(results) if operator.from_user else ()
        truths, wobbles = ({}, {}) if self.random else find_truths(operator, reference)
        self.against = "higher precision" if truths else "the reference"
        tf32 = device.type == "cuda" and tf32_allowed()
        # An output in float32 is no more exact than the 16-bit inputs that it was computed from.
        inputs = [t.dtype for t in self._operands.inputs if is_inexact(t) and t.itemsize > 1]
        inputs += filter(None, [operator.compute_dtype])
        # A bias before a norm has no gradient but rounding errors, as large as the others' are.
        gradients = {n: t for n, t in truths.items() if "gradient" in n and operator.from_user}
        sizes = (t.norm().item() / math.sqrt(t.numel()) for t in gradients.values() if t.numel())
        scale = max(filter(math.isfinite, sizes), default=0.0)
        self._expected = {}
        for name, result in results.items():
            dtypes = [result.dtype, *inputs] if is_inexact(result) else []
            floor = max((unit(dtype, tf32) for dtype in dtypes), default=0.0)
            self._expected[name] = Expected(
                result, truths.get(name), floor, wobbles.get(name, 0.0), scale * (name in gradients)
            )

    @property
    def results(self) -> dict[str, Tensor]:
        return {name: expected.reference for name, expected in self._expected.items()}

    def doubts(self) -> Iterator[str]:
        if not self._expected:
            yield "The reference returns no tensor or number, so no result was checked."
        elif self.random:
            yield RANDOM
        if any(expected.non_finite for expected in self._expected.values()):
            yield "The reference gives NaN or infinity for these inputs."
        for name, expected in self._expected.items():
            if (error := expected.own_error) > WEAK_ERROR:
                yield f"In the reference, {name} is off by {error:.0%}, so its check is weak."

    def check(self, call: Call) -> Checked:
        self._poison_free_memory()
        try:
            results = self._results(call)
        except CallFailed as failure:
            if "a leaf Variable that requires grad" not in str(failure.__cause__):
                raise
            return Checked(f"It changes an input. {DECLARE}")
        if changed := self._operands.changed():
            self._operands.restore()
            return Checked(f"It changes {changed}. {DECLARE}")
        record: dict[str, Any] = {"against": "nothing" if self.random else self.against}
        fault = self._missing(call, results) or self._compare(results, record)
        return Checked(fault, record, _sample(results) if self.sample else ())

    def _results(self, call: Call) -> dict[str, Tensor]:
        with _same_randomness(self._device):
            results = call.results()
        shared = [
            buffer
            for name, buffer in self._returned.items()
            if name in results and buffer.numel() and results[name].data_ptr() == buffer.data_ptr()
        ]
        if not shared or call is self._reference:
            return results
        # It returned the reference's own buffer, and may never have written to it.
        kept = [buffer.clone() for buffer in shared]
        try:
            for buffer in shared:
                buffer.data.fill_(math.nan if is_inexact(buffer) else 77)
            with _same_randomness(self._device):
                return {name: result.clone() for name, result in call.results().items()}
        finally:
            for buffer, values in zip(shared, kept, strict=True):
                buffer.data.copy_(values)

    def _missing(self, call: Call, results: Mapping[str, Tensor]) -> str | None:
        given, wanted = (sum(n.startswith("output") for n in d) for d in (results, self._expected))
        if given != wanted:
            return f"It has {given} outputs, not {wanted}."
        # Weights that are laid out in another way cannot be compared, but must be as many.
        own, theirs = (sum(w.numel() for w in c.weights or ()) for c in (call, self._reference))
        for name, expected in self._expected.items():
            excused = "weight" in name and own >= theirs
            if name not in results and not excused and expected.reference.any():
                return f"It does not compute {name}."
        return None

    def _compare(self, results: Mapping[str, Tensor], record: dict[str, Any]) -> str | None:
        """Fills `record` for the tensor that is nearest to its limit."""
        nearest = -1.0
        for name, expected in self._expected.items():
            if name not in results or (self.random and _plausible(results[name], expected)):
                continue
            verdict = expected.judge(results[name])
            error, limit = verdict.relative_error, verdict.relative_limit
            record.setdefault("errors", {})[name] = error
            if verdict.fault or error / (limit or 1.0) > nearest:
                nearest = error / (limit or 1.0)
                record |= {"tensor": name, "error": error, "limit": limit}
            if verdict.fault:
                return f"{name.capitalize()} {verdict.fault}."
        return None

    def _poison_free_memory(self) -> None:
        """`torch.empty` would otherwise hand a lazy variant the last one's correct result."""
        blocks = [torch.empty_like(result) for result in self.results.values() for _ in range(2)]
        for block in blocks:
            block.as_strided((block.numel(),), (1,)).view(torch.uint8).fill_(0x7F)


def alike(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> bool:
    """Whether two samples are so close that one would pass for the other."""
    return len(first) == len(second) > 0 and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=0.01, atol=0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _sample(results: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    flat = (result.reshape(-1) for result in results.values())
    return tuple(t[:: 1 + len(t) // SAMPLE_ELEMENTS].cpu().to(torch.complex128) for t in flat)


def _plausible(got: Tensor, expected: Expected) -> bool:
    finite = expected.exact or expected.non_finite or math.isfinite(got.double().abs().sum())
    return got.shape == expected.reference.shape and bool(finite)


@contextmanager
def _same_randomness(device: torch.device) -> Iterator[list[bool]]:
    """Leaves the generator as it was. What it yields then says whether numbers were drawn."""
    own: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    place = () if device.type == "cpu" else (device,)
    state, drew = own.get_rng_state(*place), [False]
    try:
        yield drew
    finally:
        drew[0] = not torch.equal(state, own.get_rng_state(*place))
        own.set_rng_state(state, *place)
