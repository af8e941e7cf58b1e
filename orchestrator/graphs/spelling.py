"""How the functions and constants of a graph are written in Python."""

import builtins
import enum
import functools
import sys
from typing import Any

import torch
from torch.fx import Node

from . import internals

_HOMES = (
    "torch.nn.functional", "torch", "torch.linalg", "torch.fft", "torch.special", "torch.Tensor",
    "operator", "math",
)  # fmt: skip
# What a script defines or imports, and a graph's values must not be called.
RESERVED = frozenset(
    {"DEVICE", "DROPOUT", "ctx", "math", "operator", "partial", "self", "inf", "nan"}
)


class Unwritable(Exception):
    """The message says what about the graph no script can do."""


class Code(str):
    """Python that is spelled already."""


class Speller:
    """Collects the `imports` that what it has spelled needs, beside torch."""

    def __init__(self, device_type: str) -> None:
        self.device_type, self.imports = device_type, set[str]()

    def value(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if isinstance(value, Node):
            return f"{value.name}_" if value.name in RESERVED else value.name
        if isinstance(value, enum.Enum) or hasattr(type(value), "__members__"):
            return f"{self.function(type(value))}.{value.name}"
        if value is None or value is ... or isinstance(value, bool | int | str):
            return "..." if value is ... else repr(value)
        if isinstance(value, float):
            return repr(float(value))
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return "DEVICE" if value.type == self.device_type else repr(value.type)
        return self._container(value)

    def _container(self, value: Any) -> str:
        if isinstance(value, slice):
            return f"slice({self.arguments((value.start, value.stop, value.step))})"
        if isinstance(value, list):
            return f"[{self.arguments(value)}]"
        if isinstance(value, tuple):
            return f"({self.arguments(value)}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict):
            pairs = (f"{self.value(key)}: {self.value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if callable(value):
            return self.function(value)
        raise Unwritable(f"it holds a {type(value).__name__}")

    def arguments(self, args: Any, kwargs: Any = None) -> str:
        named = (f"{key}={self.value(item)}" for key, item in (kwargs or {}).items())
        return ", ".join([*map(self.value, args), *named])

    def index(self, value: Any) -> str:
        """What goes between square brackets."""
        if isinstance(value, slice):
            parts = (value.start, value.stop, *([] if value.step is None else [value.step]))
            return ":".join("" if part is None else self.value(part) for part in parts)
        if isinstance(value, tuple) and len(value) > 1:
            return ", ".join(self.index(p) if type(p) is slice else self.value(p) for p in value)
        return self.value(value)

    def function(self, target: Any) -> str:
        if name := internals.operator_name(target):
            return self._operator(name)
        name = getattr(target, "__name__", "")
        if getattr(builtins, name, None) is target:
            return name
        module = getattr(target, "__module__", None) or ""
        short = name.removeprefix(module.rpartition("._")[2] + "_")
        homes = [(home, each) for home in _HOMES for each in (name, short)]
        for home, path in [*homes, (module, name), (module, getattr(target, "__qualname__", ""))]:
            if _found(f"{home}.{path}") is target:
                self._need(home, f"it calls {name} from")
                return f"{home}.{path}"
        raise Unwritable(f"it calls {name or type(target).__name__}, which cannot be imported")

    def _operator(self, name: str) -> str:
        space = name.partition(".")[0]
        if "c10d" in space:
            raise Unwritable("it communicates with other ranks")
        if space not in ("aten", "prims"):
            home = internals.module_that_defines(name) or (space if space in sys.modules else None)
            if home is not None:
                self._need(home, f"its operator {name} comes from")
        return f"torch.ops.{name}"

    def _need(self, module: str, why: str) -> None:
        if module in ("__main__", "user_file"):
            raise Unwritable(f"{why} a file that cannot be imported")
        if module not in _HOMES and not module.startswith("torch._C"):
            self.imports.add(module)


def _found(path: str) -> Any:
    root, *names = path.split(".")
    return functools.reduce(lambda owner, n: getattr(owner, n, None), names, sys.modules.get(root))
