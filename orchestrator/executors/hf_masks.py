"""Spares a decoder of Transformers the wait for the GPU at the start of each forward.

To make its mask, it looks for packed sequences in the positions, and reads the answer on the host.
There are none in positions that it has counted itself.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from .patches import Patch, put

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
_CALL = threading.local()


def skip_search_for_packing(decoder: nn.Module, code: ModuleType, undo: list[Patch]) -> None:
    decoder.register_forward_pre_hook(_enter, with_kwargs=True)
    decoder.register_forward_hook(_leave, always_call=True)
    for name in _MASKS:
        if (plain := getattr(code, name, None)) and getattr(plain, "func", None) is not _mask:
            undo.append(put(code, name, partial(_mask, plain)))


def _enter(_: nn.Module, args: tuple[Any, ...], named: Mapping[str, Any]) -> None:
    _CALL.counts = len(args) <= 1 and named.get("position_ids") is None


def _leave(*_: Any) -> None:
    _CALL.counts = False


def _mask(plain: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if getattr(_CALL, "counts", False):
        named["position_ids"] = None
    return plain(*args, **named)
