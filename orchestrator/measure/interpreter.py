"""Notices when Triton's interpreter runs a kernel, whose time and memory mean nothing."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..results.machine import asks_for_interpreter

_MODULE = "triton.runtime.interpreter"


@contextmanager
def watched() -> Iterator[set[Any]]:
    """Collects the interpreted kernels that are launched: ours, a package's and the user's."""
    seen: set[Any] = set()
    possible = _MODULE in sys.modules or asks_for_interpreter(os.environ)
    if not possible or importlib.util.find_spec("triton") is None:
        yield seen
        return
    launcher = importlib.import_module(_MODULE).GridExecutor
    inner = launcher.__call__

    def counted(executor: Any, *args: Any, **kwargs: Any) -> Any:
        seen.add(executor.fn)
        return inner(executor, *args, **kwargs)

    launcher.__call__ = counted
    try:
        yield seen
    finally:
        launcher.__call__ = inner
