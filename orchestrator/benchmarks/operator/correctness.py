"""The correctness check: outputs and gradients of each variant against those of the reference."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...results.records import Check
from ...results.warnings import Notice, warning
from ...torch_internals import TorchDispatchMode
from ...workloads.ops.base import Operator
from .calls import Call, CallFailed, TensorId
from .operands import HIGHER, higher_dtype, is_inexact
from .tolerance import Expected, unit

WEAK_ERROR = 0.1
SAMPLE_ELEMENTS = 4096
DECLARE = "If that is meant, declare it: orchestrator.Variant(function, consumes_inputs=True)."
RANDOM = warning("random", "The reference draws random numbers: only shapes and NaN were checked.")


@dataclass(frozen=True)
class Checked:
    """`sample` is a little of the results, enough to tell whether later ones are the same."""

    violation: str | None = None
    record: Check | None = None
    sample: tuple[Tensor, ...] = ()


class CorrectnessCheck:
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
        exact, sensitivity = ({}, {}) if self.random else in_higher_precision(operator, reference)
        self.against = "higher precision" if exact else "the reference"
        tf32 = device.type == "cuda" and tf32_allowed()
        # An output in float32 is no more exact than the 16-bit inputs that it was computed from.
        inputs = [t.dtype for t in self._operands.inputs if is_inexact(t) and t.itemsize > 1]
        inputs += filter(None, [operator.compute_dtype])
        # A bias before a norm has no gradient but rounding errors, as large as the others' are.
        gradients = {n: t for n, t in exact.items() if n.gradient and operator.from_user}
        sizes = (t.norm().item() / math.sqrt(t.numel()) for t in gradients.values() if t.numel())
        scale = max(filter(math.isfinite, sizes), default=0.0)
        self._expected = {}
        for name, result in results.items():
            dtypes = [result.dtype, *inputs] if is_inexact(result) else []
            floor = max((unit(dtype, tf32) for dtype in dtypes), default=0.0)
            moves, usual = sensitivity.get(name, 0.0), scale if name in gradients else 0.0
            self._expected[name] = Expected(result, exact.get(name), floor, moves, usual)

    @property
    def results(self) -> dict[TensorId, Tensor]:
        return {name: expected.reference for name, expected in self._expected.items()}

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
        record: Check = {"against": "nothing" if self.random else self.against}
        violation = self._missing(call, results) or self._compare(results, record)
        return Checked(violation, record, _sample(results) if self.sample else ())

    def _results(self, call: Call) -> dict[TensorId, Tensor]:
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

    def _missing(self, call: Call, results: Mapping[TensorId, Tensor]) -> str | None:
        given, wanted = (sum(n.is_output for n in d) for d in (results, self._expected))
        if given != wanted:
            return f"It has {given} outputs, not {wanted}."
        # Weights that are laid out in another way cannot be compared, but must be as many.
        own, theirs = (sum(w.numel() for w in c.weights or ()) for c in (call, self._reference))
        for name, expected in self._expected.items():
            excused = name.role == "weight" and own >= theirs
            if name not in results and not excused and expected.reference.any():
                return f"It does not compute {name}."
        return None

    def _compare(self, results: Mapping[TensorId, Tensor], record: Check) -> str | None:
        """Fills `record` for the tensor that is nearest to its limit."""
        nearest = -1.0
        for name, expected in self._expected.items():
            if name not in results or (self.random and _plausible(results[name], expected)):
                continue
            verdict = expected.judge(results[name])
            error, limit = verdict.relative_error, verdict.relative_limit
            record.setdefault("errors", {})[str(name)] = error
            if verdict.violation or error / (limit or 1.0) > nearest:
                nearest = error / (limit or 1.0)
                record.update({"tensor": str(name), "error": error, "limit": limit})
            if verdict.violation:
                return f"{str(name).capitalize()} {verdict.violation}."
        return None

    def _poison_free_memory(self) -> None:
        """`torch.empty` would otherwise hand a lazy variant the last one's correct result."""
        blocks = [torch.empty_like(result) for result in self.results.values() for _ in range(2)]
        for block in blocks:
            block.as_strided((block.numel(),), (1,)).view(torch.uint8).fill_(0x7F)

    def warnings(self) -> Iterator[Notice]:
        if not self._expected:
            text = "The reference returns no tensor or number, so no result was checked."
            yield warning("unchecked", text, cause="no_result")
        elif self.random:
            yield RANDOM
        if any(expected.non_finite for expected in self._expected.values()):
            yield warning("not_finite", "The reference gives NaN or infinity for these inputs.")
        for name, expected in self._expected.items():
            if (error := expected.own_error) > WEAK_ERROR:
                text = f"In the reference, {name} is off by {error:.0%}, so its check is weak."
                yield warning("weak_check", text, tensor=str(name), error=error)


def alike(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> bool:
    """Whether two samples are so close that one would pass for the other."""
    return len(first) == len(second) > 0 and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=0.01, atol=0, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def _sample(results: Mapping[TensorId, Tensor]) -> tuple[Tensor, ...]:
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


# A result this small has too few elements for its own error to show how well it is conditioned.
FEW_ELEMENTS = 16
PERTURBATIONS = 3


def in_higher_precision(
    operator: Operator, reference: Call
) -> tuple[dict[TensorId, Tensor], dict[TensorId, float]]:
    """The results, and how far rounding the inputs moves small ones. Empty if that cannot run."""
    function, operands = operator.exact or reference.variant.function, reference.operands
    wide = operator.compute_dtype and HIGHER[operator.compute_dtype]
    try:
        if (tensors := operands.higher(dtype=wide)) is None:
            return {}, {}
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            for weight in (*function.parameters(), *function.buffers()):
                weight.data = weight.data.to(higher_dtype(weight, wide))
        variant = replace(reference.variant, function=function)
        variant = replace(variant, context=partial(_CastsTo, wide)) if wide else variant
        call = Call(reference.name, variant, operands, reference.phase)
        with _full_float32(), torch.compiler.set_stance("force_eager"):
            exact = {name: result.clone() for name, result in call.results(tensors).items()}
            few = [name for name, result in exact.items() if 0 < result.numel() < FEW_ELEMENTS]
            sensitivity = dict.fromkeys(few if operator.from_user else (), 0.0)
            for seed in range(PERTURBATIONS if sensitivity else 0):
                moved = call.results(operands.higher(seed, wide, operator.compute_dtype))
                for name in (name for name in few if exact[name].is_floating_point()):
                    change = (moved[name] - exact[name]).abs().nan_to_num(0, 0).max().item()
                    sensitivity[name] = max(sensitivity[name], change)
        return exact, sensitivity
    except (CallFailed, RuntimeError, MemoryError):
        return {}, {}


class _CastsTo(TorchDispatchMode):
    """Puts one dtype in the place of every floating one that is asked for, also by autocast."""

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs = kwargs | {"dtype": self._dtype}
        return func(*args, **kwargs)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def _full_float32() -> Iterator[None]:
    switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    allowed = [switch for switch in switches if switch.fp32_precision == "tf32"]
    for switch in allowed:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch in allowed:
            switch.fp32_precision = "tf32"
