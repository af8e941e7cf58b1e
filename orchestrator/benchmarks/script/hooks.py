"""Patches torch so that a tracker hears of each part of a step. Compiled code sees none of it."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from ... import torch_internals
from .tracker import Tracker

_OPTIMIZERS = sys.modules[Optimizer.__module__].__file__
_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "broadcast",
    "broadcast_object_list", "barrier", "monitored_barrier", "reduce", "reduce_scatter",
    "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "gather", "gather_object",
    "scatter", "scatter_object_list", "send", "recv",
)  # fmt: skip


@contextmanager
def attached(tracker: Tracker) -> Iterator[None]:
    def safely(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                return function(*args) if tracker.listens() else None
            except Exception as error:
                return tracker.give_up(error)

        torch_internals.never_compile(call, nor_its_calls=True)
        return call

    leave = safely(tracker.leave)

    def around(owner: Any, name: str, begin: Callable[..., Any], inner: bool = False) -> None:
        """`begin` says whether it entered a part. With `inner`, also from inside another part."""
        original, enter = getattr(owner, name), safely(begin)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (tracker.busy and not inner) or not enter(args, kwargs):
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                leave(False)
                raise
            leave(True)
            return result

        torch_internals.never_compile(call)
        torch_internals.script_like(call, original)
        patches.enter_context(mock.patch.object(owner, name, call))

    def backward(at: int) -> Callable[..., bool]:
        """`create_graph` has this place among the arguments."""
        return lambda args, kwargs: tracker.backward(
            any(args[at : at + 1]) or kwargs.get("create_graph")
        )

    owner: Any
    with ExitStack() as patches:
        around(
            nn.Module, "__call__", lambda args, kwargs: tracker.forward(args[0], args[1:], kwargs)
        )
        patches.enter_context(_marking_gradient_waits(safely(tracker.wait_for_gradients), tracker))
        around(torch.autograd, "backward", backward(3), inner=True)
        around(torch.autograd, "grad", backward(4), inner=True)
        # It skips the optimizer if a gradient is not finite, and that is a step too.
        around(
            torch.amp.GradScaler,
            "step",
            lambda args, kwargs: tracker.update([*args, *kwargs.values()][1]),
            inner=True,
        )
        around(DataLoader, "__iter__", lambda args, kwargs: tracker.load(batch=False))
        around(
            torch_internals.LoaderIterator,
            "__next__",
            lambda args, kwargs: tracker.load(batch=True),
        )
        for owner in (torch.cuda, torch.cuda.memory, torch.accelerator):
            around(
                owner,
                "reset_peak_memory_stats",
                lambda args, kwargs: tracker.keep_peaks(),
                inner=True,
            )
        for owner, name in ((torch, "save"), (nn.Module, "state_dict"), (Optimizer, "state_dict")):
            around(owner, name, lambda args, kwargs: tracker.save())
        waits = (*torch_internals.blocking_methods(), *((dist, name) for name in _COLLECTIVES))
        for owner, name in (*waits, (dist.Work, "wait")):
            around(owner, name, lambda args, kwargs: tracker.wait(), inner=True)
        before = safely(
            lambda optimizer, *_: tracker.before_optimizer(optimizer, _stepping_frame())
        )
        after = safely(lambda optimizer, *_: tracker.after_optimizer(optimizer))
        # Dynamo would trace these inside a compiled optimizer, where its graph breaks anyway.
        patches.callback(register_optimizer_step_pre_hook(torch.compiler.disable(before)).remove)
        patches.callback(register_optimizer_step_post_hook(torch.compiler.disable(after)).remove)
        # A DataLoader's workers are forks.
        os.register_at_fork(after_in_child=tracker.stop_listening)
        try:
            yield
        finally:
            tracker.stop_listening()


def _stepping_frame() -> FrameType:
    """That of torch's wrapper around the optimizer's step, which calls the hooks."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename != _OPTIMIZERS:
        frame = frame.f_back
    return frame


@contextmanager
def _marking_gradient_waits(wait: Callable[[], None], tracker: Tracker) -> Iterator[None]:
    """After the last gradient is computed, backward only waits for the reduced ones."""
    original = torch.autograd.backward

    def wait_at_the_end(gradient: Tensor) -> None:
        torch_internals.after_backward_compute(wait)

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # The backward of a checkpoint has a tuple, and is inside the script's own.
        if tracker.size > 1 and type(tensors) is Tensor and tensors.requires_grad:
            # A node of our own, whose hook runs before any that FSDP put on the loss.
            with torch.enable_grad():
                tensors = tensors.view_as(tensors)
            tensors.register_hook(wait_at_the_end)
        return original(tensors, *args, **kwargs)

    torch_internals.never_compile(backward)
    torch_internals.script_like(backward, original)
    with mock.patch.object(torch.autograd, "backward", backward):
        yield
