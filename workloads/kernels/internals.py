"""The kernels' one use of torch's private interfaces."""

import sys
from collections.abc import Callable
from typing import Any


def register_fake(operator: Any, fake: Callable[..., Any]) -> None:
    """Also tells Inductor, once it is at work, to call the operator as it is.

    Left to find that out, torch 2.11 spells out all that the operator's inputs were computed from,
    for a log line. That takes twice as long with every layer, and so hours for a real model.
    """

    def announced(*args: Any) -> Any:
        if lowering := sys.modules.get("torch._inductor.lowering"):
            lowering.FALLBACK_ALLOW_LIST.add(operator._qualname)
        return fake(*args)

    operator.register_fake(announced)
