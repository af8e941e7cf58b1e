"""Checks a user's model file without running it, so a typo costs no start of torch."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import RequestError, nearest, suggest
from ..workloads.models.specs import FileSpec
from ..workloads.userfiles import locate

OFFERED = ("device", "dtype", "shape", "batch_size", "seq_len")


@dataclass(frozen=True)
class Signature:
    """The sizes that a model takes, each with the default that its own code gives it, if any."""

    sizes: Mapping[str, int | None]


ANY_SIZES = Signature({"batch_size": None, "seq_len": None})


def inspect_file(spec: FileSpec) -> Signature:
    """What the user's function takes. Where only running the file could tell, every size."""
    file, name = locate(spec.path)
    tree = _syntax_tree(file)
    statements = list(_top_level(tree))
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    definitions = [node for node in functions if node.name == name]
    bound = {bound_name for node in statements for bound_name in _names_bound(node)}
    if not definitions and not bound & {name, "*"}:
        names = [node.name for node in functions]
        hint = suggest(name, names) if names else "It defines no functions."
        raise RequestError(f"{file} has no function called {name}. {hint}")
    if len(definitions) != 1 or name in bound or definitions[0].decorator_list:
        return ANY_SIZES
    return _signature(definitions[0], file)


def _syntax_tree(path: Path) -> ast.Module:
    try:
        source = path.read_bytes()
    except OSError as error:
        beside = [other.name for other in path.parent.glob("*.py") if other != path]
        match = nearest(path.name, beside)
        hint = f" Did you mean {path.with_name(match)}?" if match else ""
        raise RequestError(f"Cannot read model.path {path}: {error.strerror}.{hint}") from None
    if b"\0" in source:
        raise RequestError(f"{path} is not a Python file in UTF-8. Save it in that encoding.")
    try:
        return ast.parse(source, filename=str(path))
    except SyntaxError as error:
        raise RequestError(
            f"{path}, line {error.lineno}, is not valid Python: {error.msg}."
        ) from None


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run at import, also those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _top_level(child)


def _names_bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [node.name] if isinstance(node, ast.ClassDef) else []


def _signature(function: ast.FunctionDef, file: Path) -> Signature:
    spec = function.args
    positional = [*spec.posonlyargs, *spec.args]
    padding: list[ast.expr | None] = [None] * (len(positional) - len(spec.defaults))
    defaults = [*padding, *spec.defaults, *spec.kw_defaults]
    sizes: dict[str, int | None] = {}
    for argument, default in zip([*positional, *spec.kwonlyargs], defaults, strict=True):
        if argument.arg not in OFFERED and default is None:
            raise RequestError(
                f"{function.name}() in {file} needs `{argument.arg}`, which it cannot be given. "
                + suggest(argument.arg, OFFERED)
            )
        if argument.arg == "shape":
            sizes = {**ANY_SIZES.sizes, **sizes}
        elif argument.arg in ANY_SIZES.sizes:
            value = default.value if isinstance(default, ast.Constant) else None
            sizes[argument.arg] = value if type(value) is int and value > 0 else None
    return Signature(sizes)
