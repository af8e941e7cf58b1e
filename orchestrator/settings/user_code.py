"""Checks a user's Python file without running it, so a typo costs no start of torch."""

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..display.text import joined
from ..errors import RequestError, nearest, suggest
from ..workloads.models.base import ModelSpec
from ..workloads.models.specs import FileSpec
from ..workloads.ops.specs import FileOpSpec
from ..workloads.userfiles import locate

OFFERED = ("device", "dtype", "shape", "batch_size", "seq_len", "data_rank", "data_ranks")


# The sizes that a model takes, each with the default that its own code gives it, if any.
ModelSizes = Mapping[str, int | None]
ANY_SIZES: ModelSizes = {"batch_size": None, "seq_len": None}


def sizes_of(spec: ModelSpec) -> ModelSizes:
    """What the model takes. Where only running the user's file could tell, every size."""
    if not isinstance(spec, FileSpec):
        return dict.fromkeys(spec.sizes)
    defaults = _parameters(spec.path, OFFERED)
    if defaults is None:
        return ANY_SIZES
    sizes = dict(ANY_SIZES) if "shape" in defaults else {}
    for name in ANY_SIZES.keys() & defaults.keys():
        value = getattr(defaults[name], "value", None)
        sizes[name] = value if type(value) is int and value > 0 else None
    return sizes


def op_parameters(spec: FileOpSpec) -> dict[str, bool]:
    """Whether each parameter needs a value. `*` stands for those that cannot be seen."""
    defaults = _parameters(spec.path, OFFERED[:3])
    return {"*": False} if defaults is None else {name: defaults[name] is None for name in defaults}


def _parameters(target: str, offered: Sequence[str]) -> dict[str, ast.expr | None] | None:
    definition = check_defined(target)
    return None if definition is None else _defaults(definition, locate(target)[0], offered)


def check_defined(target: str) -> ast.FunctionDef | None:
    """The function's definition, or None if only running the file could tell what it is."""
    file, name = locate(target)
    tree = syntax_tree(file)
    statements = list(_top_level(tree))
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    definitions = [node for node in functions if node.name == name]
    bound = {bound_name for node in statements for bound_name in _names_bound(node)}
    if not definitions and not bound & {name, "*"}:
        names = [node.name for node in functions]
        hint = suggest(name, names) if names else "It defines no functions."
        raise RequestError(f"{file} has no function called {name}. {hint}")
    if len(definitions) != 1 or name in bound or definitions[0].decorator_list:
        return None
    return definitions[0]


def with_local_imports(file: Path) -> set[Path]:
    """`file`, and all that it imports from its own folder or the working directory."""
    file, found = file.absolute(), set[Path]()
    pending, roots = [file], (file.parent, Path.cwd())
    while pending:
        if (own := pending.pop()) not in found and own.is_file():
            found.add(own)
            # A module that does not parse is for the worker to report, if it is imported at all.
            with suppress(RequestError):
                nodes = ast.walk(syntax_tree(own))
                pending += (path for node in nodes for path in _imported(node, own, roots))
    return found


def _imported(node: ast.AST, file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The files that an import statement would run, if they existed."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return
    if level := getattr(node, "level", 0):
        roots = file.parents[level - 1 : level]
    for root, alias in itertools.product(roots, node.names):
        place = root
        for part in joined(getattr(node, "module", None), alias.name, by=".").split("."):
            yield from (place / f"{part}.py", place / part / "__init__.py")
            place /= part


def syntax_tree(path: Path) -> ast.Module:
    try:
        source = path.read_bytes()
    except OSError as error:
        beside = [other.name for other in path.parent.glob("*.py") if other != path]
        match = nearest(path.name, beside)
        hint = f" Did you mean {path.with_name(match)}?" if match else ""
        raise RequestError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    if b"\0" in source:
        raise RequestError(f"{path} is not a Python file in UTF-8. Save it in that encoding.")
    try:
        return ast.parse(source, filename=str(path))
    except SyntaxError as error:
        where = f"{path}, line {error.lineno},"
        raise RequestError(f"{where} is not valid Python: {error.msg}.") from None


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


def _defaults(
    function: ast.FunctionDef, file: Path, offered: Sequence[str]
) -> dict[str, ast.expr | None]:
    spec = function.args
    positional = [*spec.posonlyargs, *spec.args]
    padding: list[ast.expr | None] = [None] * (len(positional) - len(spec.defaults))
    defaults = [*padding, *spec.defaults, *spec.kw_defaults]
    found = {a.arg: d for a, d in zip([*positional, *spec.kwonlyargs], defaults, strict=True)}
    for name, default in found.items():
        if name not in offered and default is None:
            cause = f"{function.name}() in {file} needs `{name}`, which it cannot be given."
            raise RequestError(f"{cause} {suggest(name, offered)}")
    return found
