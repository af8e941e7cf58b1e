"""Differentiable collectives on plain tensors, which cost the host far less than a DTensor's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..torch_internals import all_gather_rows, reduce_scatter_rows
from ..torch_internals import functional_collectives as ops


@dataclass(frozen=True)
class Group:
    """This process is `rank` of `size`. The methods have no gradient."""

    name: str
    rank: int
    size: int

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Group":
        return cls(mesh.get_group().group_name, mesh.get_local_rank(), mesh.size())

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        rows = all_gather_rows(x.contiguous(), self.size, self.name)
        if dim == 0:
            return rows
        if _is_outermost(x, dim):
            return rows.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        return torch.cat(rows.chunk(self.size), dim)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        if dim and _is_outermost(x, dim):
            rows = x.reshape(self.size, *x.shape[1:dim], -1, *x.shape[dim + 1 :])
        else:
            rows = torch.cat(x.chunk(self.size, dim)) if dim else x
        return reduce_scatter_rows(rows.contiguous(), self.size, self.name)

    def all_reduce(self, x: Tensor) -> Tensor:
        return ops.wait_tensor(ops.all_reduce(x.contiguous(), "sum", self.name))

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """The lists count the rows for each rank and from each rank."""
        return ops.wait_tensor(ops.all_to_all_single(x.contiguous(), received, sent, self.name))


def _is_outermost(x: Tensor, dim: int) -> bool:
    """Then no copy is needed. Inductor finds the collectives to overlap by that copy."""
    return not torch.compiler.is_compiling() and x.shape[:dim].numel() == 1


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        context.group, context.dim = group, dim
        return group.all_gather(x, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.group.reduce_scatter(gradient, context.dim), None, None


class ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        context.group, context.dim = group, dim
        return group.reduce_scatter(x, dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.group.all_gather(gradient, context.dim), None, None


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, group: Group, sent: list[int], received: list[int]
    ) -> Tensor:
        context.group, context.back = group, (received, sent)
        return group.all_to_all(x, sent, received)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.group.all_to_all(gradient, *context.back), None, None, None
