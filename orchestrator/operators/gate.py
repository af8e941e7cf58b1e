"""The correctness gate: outputs and gradients of each variant against those of the reference."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..workloads.ops.base import Operator
from .calls import Call, CallFailed
from .operands import HIGHER, is_inexact
from .tolerance import Expected, unit

WEAK_ERROR = 0.1
DECLARE = "If that is meant, declare it: orchestrator.Variant(function, consumes_inputs=True)."


class Gate:
    """What the reference gives for the operands' present values."""

    def __init__(self, operator: Operator, reference: Call, device: torch.device) -> None:
        self._operands, self._device = reference.operands, device
        with _same_randomness(device) as drew:
            results = reference.results()
        self.random = drew[0]
        self._operands.restore()
        truths = {} if self.random else _truths(operator, reference, device)
        self.against = "higher precision" if truths else "the reference"
        tf32 = device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
        # An output in float32 is no more exact than the 16-bit inputs that it was computed from.
        inputs = [t.dtype for t in self._operands.inputs if is_inexact(t) and t.itemsize > 1]
        self._expected = {}
        for name, result in results.items():
            dtypes = [result.dtype, *inputs] if is_inexact(result) else []
            floor = max((unit(dtype, tf32) for dtype in dtypes), default=0.0)
            self._expected[name] = Expected(result, truths.get(name), floor)

    @property
    def results(self) -> dict[str, Tensor]:
        return {name: expected.reference for name, expected in self._expected.items()}

    def doubts(self) -> Iterator[str]:
        if not self._expected:
            yield "The reference returns no tensor or number, so no result was checked."
        elif self.random:
            yield "The reference draws random numbers, so only shapes and NaN were checked."
        if any(expected.non_finite for expected in self._expected.values()):
            yield "The reference gives NaN or infinity for these inputs."
        worst = max(self._expected.items(), key=lambda item: item[1].own_error, default=None)
        if worst is not None and worst[1].own_error > WEAK_ERROR:
            yield f"In the reference, {worst[0]} is off by {worst[1].own_error:.0%}, so the check is weak."

    def check(self, call: Call) -> tuple[dict[str, Any], str | None]:
        """The record of one check, and the fault that it found, if any."""
        self._poison_free_memory()
        try:
            with _same_randomness(self._device):
                results = call.results()
        except CallFailed as failure:
            if "a leaf Variable that requires grad" not in str(failure.__cause__):
                raise
            return {}, f"It changes an input. {DECLARE}"
        if changed := self._operands.changed():
            self._operands.restore()
            return {}, f"It changes {changed}. {DECLARE}"
        record: dict[str, Any] = {"against": "nothing" if self.random else self.against}
        if len(_outputs(results)) != len(_outputs(self._expected)):
            return (
                record,
                f"It has {len(_outputs(results))} outputs, not {len(_outputs(self._expected))}.",
            )
        worst = -1.0
        for name, expected in self._expected.items():
            if name not in results and "weight" in name:
                continue
            if name not in results and not expected.reference.any():
                continue
            if name not in results:
                return record, f"It does not compute {name}."
            if self.random and _plausible(results[name], expected):
                continue
            verdict = expected.judge(results[name])
            share = verdict.relative_error / (verdict.relative_limit or 1.0)
            if verdict.fault or share > worst:
                worst = share
                record |= {
                    "tensor": name,
                    "error": verdict.relative_error,
                    "limit": verdict.relative_limit,
                }
            if verdict.fault:
                return record, f"{name.capitalize()} {verdict.fault}."
        return record, None

    def _poison_free_memory(self) -> None:
        """`torch.empty` would otherwise hand a lazy variant the last one's correct result."""
        blocks = [torch.empty_like(result) for result in self.results.values() for _ in range(2)]
        for block in blocks:
            block.as_strided((block.numel(),), (1,)).view(torch.uint8).fill_(0x7F)


def _outputs(named: dict[str, Any]) -> list[str]:
    return [name for name in named if name.startswith("output")]


def _plausible(got: Tensor, expected: Expected) -> bool:
    finite = expected.exact or expected.non_finite or math.isfinite(got.double().abs().sum())
    return got.shape == expected.reference.shape and bool(finite)


def _truths(operator: Operator, reference: Call, device: torch.device) -> dict[str, Tensor]:
    """The reference's results in higher precision; none if it cannot be run that way."""
    function = operator.exact or reference.variant.function
    try:
        tensors = reference.operands.higher()
        if tensors is None:
            return {}
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            for weight in (*function.parameters(), *function.buffers()):
                weight.data = weight.data.to(HIGHER.get(weight.dtype, weight.dtype))
        variant = replace(reference.variant, function=function)
        with _full_float32(), torch.compiler.set_stance("force_eager"):
            return Call(reference.name, variant, reference.operands, reference.phase).results(
                tensors
            )
    except (CallFailed, RuntimeError, MemoryError):
        return {}


@contextmanager
def _full_float32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


@contextmanager
def _same_randomness(device: torch.device) -> Iterator[list[bool]]:
    """Leaves the generator as it was. What it yields then says whether numbers were drawn."""
    cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if cuda else torch.default_generator
    state, drew = generator.get_state(), [False]
    try:
        yield drew
    finally:
        drew[0] = not torch.equal(state, generator.get_state())
        generator.set_state(state)
