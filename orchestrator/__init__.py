"""A benchmark orchestrator for PyTorch.

The names in `__all__` are the whole Python interface. Every submodule is internal.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import RequestError

if TYPE_CHECKING:
    from .api import load, run

__all__ = ["RequestError", "load", "run"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Workers import this package too, and should not pay for Hydra and pandas.
    if name in ("load", "run"):
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
