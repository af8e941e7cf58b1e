"""What this package knows of Dynamo's and FX's private interfaces."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, symbolic_convert
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload, OpOverloadPacket
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import GraphModule

ENTER_AUTOCAST, EXIT_AUTOCAST = _enter_autocast, _exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"

OnBreak = Callable[[str, str, Sequence[traceback.FrameSummary]], None]
OnRecompile = Callable[[Any, Sequence[str]], None]


@contextmanager
def observed(
    on_break: OnBreak, on_recompile: OnRecompile, on_limit: Callable[[], None]
) -> Iterator[None]:
    """They get a break's kind, explanation and stack, and a function's code and failed guards."""
    translator: Any = symbolic_convert.InstructionTranslatorBase
    log, find = translator.log_graph_break, "get_and_maybe_log_recompilation_reasons"
    find_reasons, limit = getattr(convert_frame, find), "exceeds_recompile_limit"
    exceeds_limit = getattr(convert_frame, limit)

    def log_break(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not getattr(exc, "logged", False):
            text = str(getattr(exc, "msg", exc))
            stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            explanation = re.search(r"Explanation: (.*)", text)
            kind = text.strip().partition("\n")[0] or type(exc).__name__
            on_break(kind, explanation[1] if explanation else "", stack)
        log(self, code_options, reason, exc)

    def reasons(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
        on_recompile(frame.f_code, found := find_reasons(entries, frame, *args, **kwargs))
        return found

    def exceeds(*args: Any) -> Any:
        if (answer := exceeds_limit(*args))[0]:
            on_limit()
        return answer

    with (
        patch.object(convert_frame, limit, exceeds),
        patch.object(translator, "log_graph_break", log_break),
        patch.object(convert_frame, find, reasons),
        # Otherwise the back end would get the pieces between DDP's buckets.
        torch._dynamo.config.patch(optimize_ddp=False),
    ):
        yield


def runnable(module: GraphModule) -> Callable[..., Any]:
    """Dynamo generates a graph's code only when it is first called."""
    module.recompile()
    return module.__call__


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def operator_name(target: Any) -> str | None:
    """As it is spelled after `torch.ops.`, if it is an operator of the dispatcher."""
    return str(target) if isinstance(target, OpOverload | OpOverloadPacket) else None


def module_that_defines(name: str) -> str | None:
    """Of a custom operator, by the name that `operator_name` gives."""
    definition = OPDEFS.get("::".join(name.split(".")[:2]))
    return None if definition is None else definition._init_fn.__module__
