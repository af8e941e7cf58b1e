"""Runs a model once, eagerly, to count its FLOPs and find weights without a gradient."""

import operator
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy
import torch
from numpy.polynomial import polynomial
from torch import nn

from ...measure.flops import FlopCounter
from ...parallel import precision
from ...results.case import Case
from ...results.warnings import Notice, warning
from ...workloads.base import BACKWARD_PHASES, Flops, Model, WorkloadError
from ...workloads.models.hollow import hollowed
from ...workloads.usercalls import placed
from .build import as_loss, count_batch

# An unused pooler or head is common, and too small to matter.
UNREACHED_SHARE = 0.05
RANDOM_PASSES = 16
COUNTED_LENGTHS, FIT_TOLERANCE = 5, 0.01


def count_flops(model: Model, case: Case) -> tuple[Flops | None, list[Notice]]:
    """One micro-batch's FLOPs, if they are known, and warnings. The model is left as it was."""
    if model.flops is not None or case.phase == "generate":
        return model.flops, []
    try:
        with _restored(model.module, case), _runnable(model, case) as (model, case):
            before = _random_state()
            counters = [_one_pass(model, case)]
            # Layer drop and the like draw a number and branch on it.
            drew_in_python, drew_in_torch = map(operator.ne, before, _random_state())
            if drew_in_python or (drew_in_torch and counters[0].read_a_value):
                counters += [_one_pass(model, case) for _ in range(RANDOM_PASSES - 1)]
            reached = any(weight.grad is not None for weight in model.module.parameters())
            warnings = list(_unreached(model.module, case)) if reached else []
    except WorkloadError as error:
        return None, [uncounted(str(error))]
    except Exception as error:
        # If the error is the model's own, the first real step raises it again.
        traceback.print_exception(error)
        return None, [uncounted(f"counting them raised {type(error).__name__}, as the log shows")]
    if any(own.saw_collective for own in counters) and case.world_size > 1:
        text = "The model calls collectives itself. Waits in them can hide a straggler."
        warnings.append(warning("model_communicates", text))
    if unknown := sorted({name for own in counters for name in own.unknown}):
        return None, [*warnings, uncounted(f"there is no formula for {', '.join(unknown)}")]
    if len({own.forward for own in counters}) > 1:
        text = (
            f"FLOPs vary from step to step. FLOPs and MFU use the mean of {RANDOM_PASSES} passes."
        )
        warnings.append(warning("flops_vary", text))
    forward = sum(own.forward for own in counters) // len(counters)
    backward = sum(own.backward for own in counters) // len(counters)
    return Flops(forward, backward) if forward else None, warnings


def fitted_to_lengths(model: Model, case: Case) -> tuple[Model, list[Notice]]:
    """Gives `flops_at` to a model whose lengths vary: a parabola through counts at some of them."""
    shortest = case.workload_args.get("min_seq_len")
    if model.batch_at is None or not shortest or shortest == case.seq_len:
        return model, []
    lengths = numpy.unique(numpy.linspace(shortest, case.seq_len or 0, COUNTED_LENGTHS).round())
    tokens, counts = [], []
    for batch in map(model.batch_at, map(int, lengths)):
        if (flops := count_flops(replace(model, batches=(batch,)), case)[0]) is None:
            return model, []
        tokens.append(int(count_batch(model, case, batch).tokens or 0) // (model.rows or 1))
        counts.append((flops.forward, flops.backward or 0))
    if (points := len(set(tokens))) == 1:
        return model, []
    fit: Any = polynomial.polyfit(tokens, numpy.array(counts, dtype=float), min(2, points - 1))

    def flops_at(length: int) -> Flops:
        return Flops(*map(round, numpy.ravel(polynomial.polyval(length, fit)).tolist()))

    fitted = replace(model, flops_at=flops_at)
    if numpy.allclose(polynomial.polyval(tokens, fit).T, counts, rtol=FIT_TOLERANCE):
        return fitted, []
    text = f"FLOPs and MFU are estimates, interpolated between counts at {points} lengths."
    return fitted, [warning("flops_vary", text)]


@contextmanager
def _runnable(model: Model, case: Case) -> Iterator[tuple[Model, Case]]:
    """A model that has no weights yet may not fit on one device, and runs without any."""
    if model.initialise is None:
        yield model, case
        return
    module = model.module if model.for_counting is None else model.for_counting()
    batch = placed(model.batches[0], torch.device("cpu"), None)
    with hollowed(module.train(model.module.training)) as twin:
        yield (
            replace(model, module=twin, batches=(batch,)),
            case.replace(precision="fp32", device="cpu"),
        )


def _one_pass(model: Model, case: Case) -> FlopCounter:
    counter, batch, backward = FlopCounter(), model.batches[0], case.phase in BACKWARD_PHASES
    with counter, torch.set_grad_enabled(backward):
        with precision.autocast(case):
            loss = as_loss(model.module(*batch.args, **batch.kwargs))
        counter.in_backward = True
        if backward and loss is not None:
            loss.backward()
    return counter


def _random_state() -> tuple[object, object]:
    return (random.getstate(), repr(numpy.random.get_state())), torch.get_rng_state().tolist()


def _unreached(module: nn.Module, case: Case) -> Iterator[Notice]:
    advice = "If the wrong output was taken for the loss, return the loss alone."
    if case.workload_args["family"] == "hf":
        advice = "Another model.task may use them."
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    missed = [name for name, parameter in trainable.items() if parameter.grad is None]
    total = sum(parameter.numel() for parameter in trainable.values())
    share = sum(trainable[name].numel() for name in missed) / (total or 1)
    if share > UNREACHED_SHARE:
        yield warning(
            "unused_weights",
            f"{share:.0%} of the trainable weights, such as {missed[0]}, get no gradient, so their "
            f"backward and update are not timed. {advice}",
            share=share,
        )


@contextmanager
def _restored(module: nn.Module, case: Case) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = [] if case.device == "cpu" else [torch.accelerator.current_device_index()]
    kind = precision.device_type(case.device) if devices else "cuda"
    try:
        with (
            torch.random.fork_rng(devices, device_type=kind),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        module.zero_grad()
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)


def step_flops(flops: Flops | None, case: Case) -> int | None:
    """The FLOPs in the timed part of one rank's step."""
    timed = None if flops is None else flops.of_phase(case.phase)
    return timed * case.grad_accum if timed else None


def uncounted(why: str) -> Notice:
    return warning("flops_unknown", f"FLOPs and MFU are not given: {why}.")
