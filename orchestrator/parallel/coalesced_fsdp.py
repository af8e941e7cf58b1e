"""FSDP's collectives on each weight's own memory, in place of one flat buffer for each unit.

torch copies every gathered weight out of that buffer, and every gradient into it. Here a unit's
collectives are one coalesced call, which NCCL launches as one group.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.distributed_c10d import AllgatherOptions
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

from .. import torch_internals


def coalesced(root: nn.Module, gathered: set[str]) -> AbstractContextManager[None]:
    """`gathered` gets each unit that is gathered, by the name of its first weight."""
    return _together(root, gathered) if dist.get_world_size() > 1 else _alone(gathered)


@contextmanager
def _alone(gathered: set[str]) -> Iterator[None]:
    """A lone rank's shards are the whole weights, and its gradients are already reduced."""
    group_type: Any = _fsdp_param_group.FSDPParamGroup
    unshard, wait, reduce = (
        group_type.unshard,
        group_type.wait_for_unshard,
        group_type.post_backward,
    )
    in_place = set[Any]()

    def wait_in_place(group: Any) -> None:
        if group in in_place:
            return group._to_unsharded()
        if (first := group.fsdp_params[0]._param_fqn) not in gathered:
            gathered.add(first)
            for weight in (own for own in group.fsdp_params if own.param_dtype is None):
                # FSDP's copy of a tensor onto itself does nothing.
                weight.all_gather_outputs = [weight._sharded_param_data]
                weight.free_unsharded_param = lambda: None
        wait(group)
        if group.is_unsharded and all(own.param_dtype is None for own in group.fsdp_params):
            in_place.add(group)

    def hand_over(group: Any, *_: Any) -> None:
        if group.reduce_grads:
            _keep_gradients(group.fsdp_params)
        reduce(group)

    with mock.patch.multiple(
        group_type,
        unshard=lambda group, *args: None if group in in_place else unshard(group, *args),
        wait_for_unshard=wait_in_place,
        post_backward=hand_over,
    ):
        yield


@torch.no_grad()
def _keep_gradients(weights: Sequence[Any]) -> None:
    """Moves them to the shards, so that FSDP finds none to reduce but those it has added up."""
    weights = [
        own for own in weights
        if hasattr(own, "_unsharded_param") and own._unsharded_param.grad is not None
        and own.unsharded_accumulated_grad is None
    ]  # fmt: skip
    apart = _tiled([own._unsharded_param.grad for own in weights])
    for weight in weights:
        whole, shard = weight._unsharded_param, weight.sharded_param
        gradient, whole.grad = whole.grad, None
        if shard.grad is None and gradient.untyped_storage().data_ptr() not in apart:
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        for dtype in (weight.reduce_dtype or gradient.dtype, weight.orig_dtype):
            gradient = gradient if gradient.dtype == dtype else gradient.to(dtype)
        if shard.grad is None:
            shard.grad = weight.to_sharded_dtensor(gradient)
        else:
            shard.grad._local_tensor += gradient


def _tiled(gradients: Sequence[Tensor]) -> set[int]:
    """The storages that they fill without overlap. Another may be that of a large activation."""
    ends, sizes = dict[int, int](), dict[int, int]()
    for own in sorted(gradients, key=Tensor.data_ptr):
        start = (storage := own.untyped_storage()).data_ptr()
        follows = own.is_contiguous() and own.data_ptr() == ends.get(start, start)
        ends[start], sizes[start] = own.data_ptr() + own.nbytes if follows else -1, storage.nbytes()
    return {start for start, end in ends.items() if end == start + sizes[start]}


@contextmanager
def _together(root: nn.Module, gathered: set[str]) -> Iterator[None]:
    units: list[Any] = [own for own in root.modules() if isinstance(own, FSDPModule)]
    # A gather waits for the compute before it, so it overlaps only if it is issued a unit ahead.
    for unit, following in itertools.pairwise(units):
        unit.set_modules_to_forward_prefetch([following])
    reduce = _fsdp_param_group.foreach_reduce

    def gather(weights: list[Any], group: Any, _: bool, __: Any, stream: Any, *___: Any) -> Any:
        gathered.add(weights[0]._param_fqn)
        return _gather(weights, group, stream)

    def reduce_in_place(
        weights: list[Any], gradients: list[Tensor], group: Any, stream: Any, _: Any,
        stored: torch.dtype | None, reduced: torch.dtype | None, *more: Any,
    ) -> Any:  # fmt: skip
        gradients[:] = [own.to(reduced or own.dtype) for own in gradients]
        scatter: Any = _Scatter(gradients, group.size())
        return reduce(weights, gradients, group, stream, scatter, stored, reduced, *more)

    with (
        mock.patch.multiple(
            _fsdp_param_group,
            foreach_all_gather=gather,
            foreach_all_gather_copy_out=_wait,
            foreach_reduce=reduce_in_place,
        ),
        mock.patch.object(_fsdp_collectives, "foreach_reduce_scatter_copy_in", lambda *_: None),
    ):
        yield


class _Gathering(NamedTuple):
    """What FSDP reads of its own result."""

    all_gather_event: Any
    all_gather_work: None = None


@torch.no_grad()
def _gather(weights: Sequence[Any], group: Any, stream: Any) -> _Gathering:
    shards = [weight._sharded_param_data for weight in weights]
    streams = torch.get_device_module(device := shards[0].device)
    for weight, shard in zip(weights, shards, strict=True):
        dtype = weight.param_dtype or shard.dtype
        weight.init_all_gather_outputs([shard.numel()], [dtype], group.size(), device)
        weight.alloc_all_gather_outputs()
    # Through `data`, or autograd would take a weight that it has saved for changed.
    wholes = [weight.all_gather_outputs[0].data for weight in weights]
    own = [whole.view(group.size(), -1)[group.rank()] for whole in wholes]
    # The memory belongs to the compute stream, whose kernels may still be using it.
    stream.wait_stream(streams.current_stream())
    with streams.stream(stream):
        torch_internals.copy_each(own, shards)
        _blocking(group.allgather_into_tensor_coalesced, wholes, own, AllgatherOptions())
        return _Gathering(stream.record_event())


def _wait(gathering: _Gathering, weights: Sequence[Any], _: Any) -> None:
    if gathering.all_gather_event is not None:
        gathering.all_gather_event.wait()
    for weight in weights:
        if weight.reduce_dtype == torch.float32 and not hasattr(weight, "_unsharded_param"):
            weight.init_unsharded_param()
            # A matmul may then write the gradient as it is reduced.
            weight.unsharded_param.grad_dtype = None
            weight.unsharded_param.reduced_in = weight.reduce_dtype


class _Scatter:
    """Stands in for FSDP's collective, and for its input, which FSDP keeps until that has ended."""

    def __init__(self, gradients: Sequence[Tensor], ranks: int) -> None:
        self._wholes, self._ranks = [_padded(own, ranks) for own in gradients], ranks

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        is_input = size[0] == sum(map(len, self._wholes))
        return self if is_input else torch.empty(size, dtype=dtype, device=device)

    def div_(self, factor: float) -> None:
        """Gradients may share memory. They are kept, as FSDP's stream has yet to read them."""
        self._undivided, self._wholes = self._wholes, [whole / factor for whole in self._wholes]

    def __call__(self, output_tensor: Tensor, input_tensor: Any, group: Any, op: Any) -> None:
        shards = output_tensor.split([len(whole) // self._ranks for whole in self._wholes])
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        _blocking(group.reduce_scatter_tensor_coalesced, list(shards), self._wholes, options)


def _padded(gradient: Tensor, ranks: int) -> Tensor:
    """Flat, with as many rows for each rank."""
    if missing := -len(gradient) % ranks:
        gradient = torch.cat([gradient, gradient.new_zeros((missing, *gradient.shape[1:]))])
    return gradient.reshape(-1)


def _blocking(collective: Any, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> None:
    """On the current stream, as FSDP's own."""
    options.asyncOp = False
    if (work := collective(outputs, inputs, options)) is not None:
        work.wait()
