"""A benchmark orchestrator for PyTorch.

The names in `__all__` and the module `kernels` are the whole Python interface.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import RequestError

if TYPE_CHECKING:
    from .api import load, resume, run
    from .benchmarks.operator.bench import bench
    from .benchmarks.script.track import track
    from .graphs.explain import explain
    from .workloads.ops.base import Variant

__all__ = ["RequestError", "Variant", "bench", "explain", "load", "resume", "run", "track"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Workers import this package too, and should not pay for Hydra and pandas.
    homes = dict.fromkeys(("load", "resume", "run"), ".api")
    homes |= {"bench": ".benchmarks.operator.bench", "explain": ".graphs.explain"}
    homes |= {"Variant": ".workloads.ops.base", "track": ".benchmarks.script.track"}
    if name not in homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(homes[name], __name__), name)
