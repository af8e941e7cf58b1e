"""Finds and imports the user's own Python files."""

import ast
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from .base import WorkloadError


def user_path(text: str | os.PathLike[str]) -> Path:
    """`text` with a leading ~ expanded as a shell would: an unknown user's name stays as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def locate(target: str) -> tuple[Path, str]:
    """The file and the function that FILE.py:FUNCTION names. The function defaults to make."""
    file, colon, function = target.rpartition(":")
    if colon and function.isidentifier():
        return user_path(file), function
    return user_path(target), "make"


def load_function(target: str) -> Callable[..., Any]:
    """Imports the file as Python would run it, so that it can import the files beside it."""
    path, name = locate(target)
    path = path.absolute()
    sys.path[:0] = [name for name in (str(path.parent), str(Path.cwd())) if name not in sys.path]
    tree = ast.parse(path.read_bytes())
    relative = any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree))
    function = getattr(_import_member(path) if relative else _import_script(path), name, None)
    if not callable(function):
        raise WorkloadError(f"{path.name} has no function called {name}")
    return function


def import_from_here() -> None:
    """Lets a `_target_` name a module in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


def _import_member(path: Path) -> ModuleType:
    top = path.parent
    while (top.parent / "__init__.py").exists():
        top = top.parent
    sys.path.insert(0, str(top.parent))
    return importlib.import_module(".".join(path.with_suffix("").relative_to(top.parent).parts))


def _import_script(path: Path) -> ModuleType:
    # A file called model.py keeps its name; one called torch.py must not replace torch.
    usable = path.stem.isidentifier() and path.stem not in sys.modules
    name = path.stem if usable else "user_file"
    for known in (path.stem, "user_file"):
        if getattr(sys.modules.get(known), "__file__", None) == str(path):
            return sys.modules[known]
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
