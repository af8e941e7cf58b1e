"""The parallel strategies: each spec has its options, its rules and how it wraps a model.

This module imports without torch. The methods that run in a worker import what they need.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from ..errors import Infeasible
from ..results.case import Case
from ..results.warnings import Notice, warning
from ..settings.case_options import spec_from
from ..settings.common import Auto
from ..settings.parser import given
from ..settings.training import ALWAYS_FUSED, TrainingConfig
from ..workloads.base import REQUIRED, Model, setting
from . import mesh_rules
from .layout import DEGREES, Layout

if TYPE_CHECKING:
    from torch import nn

    from .mesh import Meshes, World

_SYNC = "Reduce gradients after every micro-batch, not only after the last."


@dataclass(frozen=True, kw_only=True)
class StrategySpec(ABC):
    name: str = setting(REQUIRED, "The strategy.")

    communicates: ClassVar[bool] = True
    # Whether its ranks wait at places that measure.loop.Waits knows, so that stragglers show.
    has_known_waits: ClassVar[bool] = True
    # Whether each rank updates only its share of weights that all ranks have whole.
    shards_optimizer: ClassVar[bool] = False
    # Passes to run before a CUDA graph is captured, for what the strategy does only at first.
    passes_before_capture: ClassVar[int] = 1

    @property
    def wraps_by_size(self) -> bool:
        return False

    @property
    def offloads(self) -> bool:
        return False

    @property
    def gathered_dtype(self) -> str | None:
        """What weights are cast to for forward and backward, if the strategy casts them."""
        return None

    @abstractmethod
    def layout(self, ranks: int) -> Layout:
        """With 1 for a degree that is still `auto`."""

    def known_layout(self, ranks: int | Auto) -> Layout | None:
        """None while it depends on a `world_size` that is still `auto`."""
        return None if ranks == "auto" else self.resolved(ranks).layout(ranks)

    def layout_so_far(self, ranks: int | Auto) -> Layout:
        return self.known_layout(ranks) or self.layout(1)

    def default_ranks(self, available: int, fills_node: bool) -> int:
        return available

    def resolved(self, ranks: int) -> Self:
        return self

    def shards_weights(self, ranks: int | Auto) -> bool:
        """Whether FSDP is certain to hold them."""
        return False

    def gathering_in(self, dtype: str) -> Self:
        """With FSDP's mixed precision, if it has that."""
        return self

    def unused_options(self, micro_batches: int) -> Iterator[str]:
        """Those without effect, which a case stores as None so that they do not enter its id."""
        yield from ()

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        yield from ()

    def uncapturable(self) -> Iterator[str]:
        """What of it a CUDA graph cannot capture."""
        yield from ()

    def reduces_micro_batches(self, first_step: bool) -> bool:
        """Whether gradients are reduced after every micro-batch, and not only after the last."""
        return False

    def meshes(self, world: World) -> Meshes:
        from .mesh import Meshes

        return Meshes()

    def shard_model(self, model: Model, world: World, materialise: Materialise) -> nn.Module:
        """The module with values in this rank's weights. `materialise` takes where they live."""
        materialise("device")
        return model.module

    def wrap_model(self, module: nn.Module) -> nn.Module | None:
        """A wrapper that goes around the executor's, if the strategy has one."""
        return None

    def after_first_step(self, world: World) -> None:
        return None

    def warnings(self, model: Model) -> Iterator[Notice]:
        yield from ()

    def placement_warnings(self, ranks: int, per_node: int) -> Iterator[Notice]:
        yield from ()


Materialise = Callable[[Literal["device", "host"]], None]


@dataclass(frozen=True, kw_only=True)
class Single(StrategySpec):
    communicates = False

    def layout(self, ranks: int) -> Layout:
        return Layout(replicate=ranks)

    def known_layout(self, ranks: int | Auto) -> Layout:
        return Layout()

    def default_ranks(self, available: int, fills_node: bool) -> int:
        return 1

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        if (given(config.world_size) or 1) > 1:
            yield (
                f"strategy=single runs on one rank, not on world_size={config.world_size}. "
                "Add +strategy=ddp or +strategy=fsdp."
            )


@dataclass(frozen=True, kw_only=True)
class Ddp(StrategySpec):
    bucket_cap_mb: float | None = setting(
        None, "Size of a gradient bucket in MiB; null leaves torch's 25.", above=0
    )
    static_graph: bool = setting(False, "Promise that every step uses the same parameters.")
    gradient_as_bucket_view: bool = setting(False, "Keep gradients inside the buckets.")
    find_unused_parameters: bool = setting(False, "Allow parameters that get no gradient.")
    sync_each_micro_batch: bool = setting(False, _SYNC)

    # DDP times its first ten passes with events that it waits for, which a capture forbids.
    passes_before_capture = 10

    def layout(self, ranks: int) -> Layout:
        return Layout(replicate=ranks)

    def unused_options(self, micro_batches: int) -> Iterator[str]:
        if micro_batches == 1:
            yield "sync_each_micro_batch"

    def uncapturable(self) -> Iterator[str]:
        if self.find_unused_parameters:
            yield "strategy.find_unused_parameters, which synchronises with the host."

    def reduces_micro_batches(self, first_step: bool) -> bool:
        # DDP learns a static graph from the first backward, and fails if that one does not reduce.
        return self.sync_each_micro_batch or (first_step and self.static_graph)

    def wrap_model(self, module: nn.Module) -> nn.Module:
        from torch.nn.parallel import DistributedDataParallel

        return DistributedDataParallel(
            module,
            bucket_cap_mb=self.bucket_cap_mb,  # type: ignore[arg-type]
            static_graph=self.static_graph,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
            find_unused_parameters=self.find_unused_parameters,
        )

    def after_first_step(self, world: World) -> None:
        """DDP replaces its buckets in the second step. The old ones must not count as memory."""
        from .. import torch_internals

        if world.device.type == "cuda":
            torch_internals.release_collectives(world.device)


@dataclass(frozen=True, kw_only=True)
class Zero1(Ddp):
    shards_optimizer = True

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        name = config.optimizer_name
        if config.phase == "train" and re.search(
            "muon|adafactor|shampoo|soap|lamb|lars", name, re.I
        ):
            yield f"strategy=zero1 flattens the weights, and {name} needs their shapes. Use fsdp."
        if config.numerics.loss_scaling:
            yield "strategy=zero1 has no loss scaling. Use precision=bf16-mixed, or strategy=fsdp."


@dataclass(frozen=True, kw_only=True)
class Sharded(StrategySpec):
    wrap: Literal["block", "size", "whole"] = setting("block", "What becomes an FSDP unit.")
    min_params: int = setting(1_000_000, "The smallest unit under wrap=size.", minimum=1)
    cpu_offload: bool = setting(False, "Keep shards and optimizer state in host memory.")
    param_dtype: Literal["bfloat16", "float16"] | None = setting(
        None, "Cast weights to this when they are gathered. Independent of autocast."
    )
    reduce_dtype: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "Reduce gradients in this; null means the dtype that they were computed in."
    )
    sync_each_micro_batch: bool = setting(True, _SYNC + " Off, gradients stay unsharded.")

    @property
    def wraps_by_size(self) -> bool:
        return self.wrap == "size"

    @property
    def offloads(self) -> bool:
        return self.cpu_offload

    @property
    def gathered_dtype(self) -> str | None:
        return self.param_dtype

    def shards_weights(self, ranks: int | Auto) -> bool:
        return True

    def gathering_in(self, dtype: Any) -> Self:
        reduced = self.reduce_dtype or "float32"
        return replace(self, param_dtype=self.param_dtype or dtype, reduce_dtype=reduced)

    def layout(self, ranks: int) -> Layout:
        return Layout(shard=ranks)

    def unused_options(self, micro_batches: int) -> Iterator[str]:
        if micro_batches == 1:
            yield "sync_each_micro_batch"
        if self.wrap != "size":
            yield "min_params"

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        compute = config.numerics.compute
        if config.numerics.master and self.shards_weights(config.world_size):
            yield "FSDP's shards are the master weights. Use precision=bf16-fsdp."
        if self.param_dtype is not None and compute not in ("float32", self.param_dtype):
            yield (
                f"strategy.param_dtype={self.param_dtype} contradicts precision="
                f"{config.precision.name}, which computes in {compute}."
            )
        if self.cpu_offload and config.device != "cuda":
            yield f"strategy.cpu_offload=true needs a CUDA GPU, not device={config.device}."

    def uncapturable(self) -> Iterator[str]:
        if self.cpu_offload:
            yield "the work that strategy.cpu_offload does on the host."

    def reduces_micro_batches(self, first_step: bool) -> bool:
        return self.sync_each_micro_batch

    def warnings(self, model: Model) -> Iterator[Notice]:
        from .fsdp import choose_units

        if self.wrap != "whole" and not choose_units(model, self):
            text = (
                f"strategy.wrap={self.wrap} found no FSDP units, so FSDP gathered the whole model "
                "at once. See model.blocks and strategy.min_params."
            )
            yield warning("no_fsdp_units", text)


@dataclass(frozen=True, kw_only=True)
class Fsdp(Sharded):
    reshard_after_forward: bool = setting(
        True, "Free a unit's weights after forward (ZeRO-3), or keep them for backward (ZeRO-2)."
    )

    @property
    def reshards(self) -> bool:
        return self.reshard_after_forward

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        yield from super().conflicts(config)
        name, weights = config.optimizer, self._dtensor_weights(config.world_size)
        if config.phase != "train" or weights is None:
            return
        if name == "rprop":
            yield f"torch's rprop cannot update {weights}. Use strategy=ddp for it."
        fused = config.optimizer_impl == "fused" and config.has_implementations
        if fused and name not in ALWAYS_FUSED:
            yield f"torch's fused {name} cannot update {weights}. Use optimizer_impl=foreach."

    def _dtensor_weights(self, ranks: int | Auto) -> str | None:
        """What to call the weights if they are DTensors, which lack some optimizers' operators."""
        return "FSDP's sharded weights, which are DTensors"

    def meshes(self, world: World) -> Meshes:
        return replace(super().meshes(world), data=world.mesh)

    def shard_model(self, model: Model, world: World, materialise: Materialise) -> nn.Module:
        from .fsdp import shard

        if (meshes := self.meshes(world)).data is not None:
            shard(model, meshes, self)
        materialise("host" if self.cpu_offload else "device")
        return model.module


@dataclass(frozen=True, kw_only=True)
class Fsdp1(Sharded):
    sharding: Literal["full", "grad_op", "none", "hybrid"] = setting(
        "full", "FULL_SHARD, SHARD_GRAD_OP, NO_SHARD or HYBRID_SHARD."
    )
    replicas: int = setting(2, "Copies of the model under sharding=hybrid.", minimum=2)

    has_known_waits = False

    def unused_options(self, micro_batches: int) -> Iterator[str]:
        yield from super().unused_options(micro_batches)
        if self.sharding != "hybrid":
            yield "replicas"

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        ranks = given(config.world_size)
        if self.sharding == "hybrid" and ranks and ranks % self.replicas:
            yield f"strategy.replicas={self.replicas} does not divide world_size={ranks}."
        if config.phase == "train" and config.optimizer == "muon":
            yield "strategy=fsdp1 flattens the matrices that Muon works on. Use strategy=fsdp."
        if config.numerics.loss_scaling:
            yield "strategy=fsdp1 has no loss scaling. Use precision=bf16-mixed, or strategy=fsdp."
        yield from super().conflicts(config)

    def uncapturable(self) -> Iterator[str]:
        yield "strategy=fsdp1, which synchronises with the host. Use strategy=fsdp."

    def shard_model(self, model: Model, world: World, materialise: Materialise) -> nn.Module:
        from .fsdp1 import wrap

        return wrap(model, world, self)

    def placement_warnings(self, ranks: int, per_node: int) -> Iterator[Notice]:
        if self.sharding == "hybrid":
            advice = f"strategy.replicas={ranks // per_node}"
            yield from _across_nodes(ranks // self.replicas, ranks, per_node, advice)


@dataclass(frozen=True, kw_only=True)
class Mesh(Fsdp):
    """Any combination of degrees. FSDP's settings hold for its data-parallel ranks."""

    pipeline: int | Auto = setting(1, "Pipeline stages. One degree may be auto.", minimum=1)
    replicate: int | Auto = setting(1, "Replicas of the sharded model, as in HSDP.", minimum=1)
    shard: int | Auto = setting(1, "FSDP's sharding degree.", minimum=1)
    context: int | Auto = setting(1, "Context-parallel degree.", minimum=1)
    tensor: int | Auto = setting(1, "Tensor-parallel degree.", minimum=1)
    expert: int = setting(1, "Expert-parallel degree, within shard x context x tensor.", minimum=1)
    schedule: Literal["1f1b", "gpipe", "interleaved_1f1b", "zero_bubble"] = setting(
        "1f1b", "The pipeline schedule."
    )
    virtual_stages: int = setting(2, "Stages on each rank of an interleaved schedule.", minimum=1)
    balance: Literal["blocks", "cost"] = setting(
        "blocks", "Give stages equally many blocks, or equal work with the embedding and the head."
    )
    async_tensor: bool = setting(False, "Overlap tensor-parallel collectives with their matmuls.")

    @property
    def interleaves(self) -> bool:
        return self.schedule in ("interleaved_1f1b", "zero_bubble")

    @property
    def reshards(self) -> bool:
        """A split backward looks for its weights before FSDP would gather them again."""
        return self.reshard_after_forward and not self._splits_backward

    @property
    def _splits_backward(self) -> bool:
        return self.schedule == "zero_bubble" and self.layout(1).pipeline > 1

    @property
    def stages_per_rank(self) -> int:
        return self.virtual_stages if self.interleaves else 1

    @property
    def filling(self) -> float:
        """Its bubble over that of 1F1B. Weight gradients, a third of the work, fill two thirds."""
        return 1 / self.stages_per_rank / (3 if self._splits_backward else 1)

    @property
    def _open_degrees(self) -> list[str]:
        return [name for name in DEGREES if getattr(self, name) == "auto"]

    def layout(self, ranks: int) -> Layout:
        degrees = {name: given(getattr(self, name)) or 1 for name in DEGREES}
        return Layout(**degrees, expert=self.expert)

    def known_layout(self, ranks: int | Auto) -> Layout | None:
        if ranks == "auto" and not self._open_degrees:
            return self.layout(1)
        return super().known_layout(ranks)

    def default_ranks(self, available: int, fills_node: bool) -> int:
        """Just enough for the degrees that are given. One on `auto` takes all that is there."""
        if not self._open_degrees:
            return self.layout(1).size
        fixed = self.layout(1)
        least = max(2, self.expert // fixed.sharers)
        return available if fills_node or available > 2 else least * fixed.size

    def resolved(self, ranks: int) -> Self:
        fixed, open_ = self.layout(ranks), self._open_degrees
        if len(open_) > 1:
            raise Infeasible(f"Only one degree can be auto, not {' and '.join(open_)}.")
        if ranks % fixed.size or (not open_ and ranks != fixed.size):
            how = "is not a multiple of" if open_ else "is not"
            raise Infeasible(f"world_size={ranks} {how} the {fixed.size} ranks of {fixed}.")
        return replace(self, **dict.fromkeys(open_, ranks // fixed.size))  # type: ignore[arg-type]

    def unused_options(self, micro_batches: int) -> Iterator[str]:
        yield from super().unused_options(micro_batches)
        staged = self.layout(1).pipeline > 1
        if self._splits_backward:
            yield "reshard_after_forward"
        yield from (
            ("sync_each_micro_batch",) if staged else ("schedule", "virtual_stages", "balance")
        )

    def conflicts(self, config: TrainingConfig) -> Iterator[str]:
        yield from mesh_rules.conflicts(self, config)
        yield from super().conflicts(config)

    def _dtensor_weights(self, ranks: int | Auto) -> str | None:
        degrees = self.known_layout(ranks) or self
        if degrees.tensor != 1:
            return "the weights that tensor parallelism splits, which are DTensors"
        if (degrees.replicate, degrees.shard, degrees.context) != (1, 1, 1):
            return super()._dtensor_weights(ranks)
        return None

    def uncapturable(self) -> Iterator[str]:
        if self.expert > 1:
            yield "strategy.expert, whose all-to-alls are told their sizes by the host."
        yield from super().uncapturable()

    def shards_weights(self, ranks: int | Auto) -> bool:
        layout = self.known_layout(ranks)
        return layout is not None and layout.data * layout.context > 1

    def meshes(self, world: World) -> Meshes:
        return world.meshes(self.layout(world.size))

    def warnings(self, model: Model) -> Iterator[Notice]:
        layout = self.layout(1)
        if layout.data * layout.context > 1:
            yield from super().warnings(model)

    def placement_warnings(self, ranks: int, per_node: int) -> Iterator[Notice]:
        layout = self.layout(ranks)
        inner = layout.context * layout.tensor
        if layout.replicate > 1 and layout.shard > 1 and per_node % inner == 0:
            advice = f"strategy.replicate=auto strategy.shard={per_node // inner}"
            yield from _across_nodes(layout.shard * inner, ranks, per_node, advice)


def _across_nodes(group: int, ranks: int, per_node: int, advice: str) -> Iterator[Notice]:
    """`group` consecutive ranks hold one copy of the model."""
    if ranks > per_node > 1 and per_node % group:
        text = (
            f"HSDP shards over {group} ranks and a node has {per_node}, so all-gathers cross "
            f"nodes. To shard within each node, set {advice}."
        )
        yield warning("sharded_across_nodes", text, group=group, per_node=per_node)


STRATEGIES: Mapping[str, type[StrategySpec]] = {
    "single": Single,
    "ddp": Ddp,
    "zero1": Zero1,
    "fsdp": Fsdp,
    "fsdp1": Fsdp1,
    **dict.fromkeys(("mesh", "hsdp", "tp", "fsdp_tp", "cp", "pp"), Mesh),
}


def strategy_of(case: Case) -> StrategySpec:
    return spec_from(STRATEGIES[case.strategy], case.strategy_args, name=case.strategy)


def layout_of(case: Case) -> Layout:
    return strategy_of(case).layout(case.world_size)
