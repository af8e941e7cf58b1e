"""Finds the blocks of a module that does not declare them."""

from collections.abc import Callable, Iterator

from torch import nn

from ..base import WorkloadError

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(module: nn.Module, class_name: str | None) -> tuple[nn.Module, ...]:
    """The outermost modules of the named class, or else the members of the outermost containers."""
    if class_name is None:
        return tuple(dict.fromkeys(_members(module)))
    wanted = class_name.lower()
    blocks = tuple(dict.fromkeys(_outermost(module, lambda m: type(m).__name__.lower() == wanted)))
    if not blocks:
        names = sorted({type(m).__name__ for m in module.modules() if m is not module})
        raise WorkloadError(
            f"model.blocks={class_name} matches no submodule. The model has: {', '.join(names)}"
        )
    return blocks


def is_callable_unit(module: nn.Module) -> bool:
    """Whether hooks on `module` would ever run: a ModuleList, for one, is never called."""
    return type(module).forward is not nn.Module.forward


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        member = isinstance(module, CONTAINERS) and is_callable_unit(child)
        if not member or _is_stack(child, module):
            yield from _members(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _is_stack(member: nn.Module, container: nn.Module) -> bool:
    """Whether `member` is one of a kind and holds a list of layers, as a whole encoder does."""
    alone = sum(type(sibling) is type(member) for sibling in container.children()) == 1
    return alone and any(isinstance(m, nn.ModuleList) and len(m) > 1 for m in member.children())


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        if wanted(child):
            yield child
        else:
            yield from _outermost(child, wanted)
