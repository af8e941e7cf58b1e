"""What can be said of a built-in transformer's layout without running it. It guides a search."""

from ...parallel.layout import Layout
from ...parallel.strategies import Mesh, layout_of, strategy_of
from ...results.case import Case
from ...settings.training import PRECISIONS, model_spec_of
from ...workloads.models.specs import TransformerSpec
from .collective_model import Shape, collective_ms, groups_side_by_side
from .links import links_of

# Allowances: for the CUDA context with its libraries, and for each of NCCL's communicators.
CONTEXT_BYTES, COMMUNICATOR_BYTES = 2**30, 2**29
# The first micro-batch and the last one differ from those between them.
FEWEST_MICRO_BATCHES = 3
# With more stages on a rank, torch frees and gathers their weights in the course of a step.
MOST_CHUNKS = 3
# Roughly, for an eager step on an H100. Only the order of trials and their duration depend on them.
_FLOPS_PER_S = {"cuda": 450e12, "accelerator": 200e12, "cpu": 50e9}
_RECOMPUTED = {"full": 4 / 3, "per_op": 1.15, "selective": 1.03}
_COMPILED, _SET_UP_S, _COMPILING_S, _TEMPORARIES = 0.85, 4.0, 25.0, 1.1


def beside_the_allocator(layout: Layout) -> int:
    degrees = (layout.pipeline, layout.replicate, layout.shard, layout.context, layout.tensor)
    groups = sum(degree > 1 for degree in degrees) + 2 * (layout.expert > 1)
    return CONTEXT_BYTES + groups * COMMUNICATOR_BYTES


def room_bytes(case: Case) -> int | None:
    """What the allocator may take of one of the cluster's GPUs, if the network says how large."""
    gib = ((case.emulation or {}).get("network") or {}).get("memory_gib")
    return gib and int(gib * 2**30) - beside_the_allocator(layout_of(case))


def micro_batches_to_run(case: Case) -> int:
    """Enough to show each kind of pass, and as many at once as there can be."""
    strategy, ranks = strategy_of(case), layout_of(case).pipeline
    needed = max(FEWEST_MICRO_BATCHES, ranks + 1)
    if isinstance(strategy, Mesh) and ranks > 1:
        if strategy.schedule == "gpipe" or strategy.stages_per_rank > MOST_CHUNKS:
            return case.grad_accum
        needed = 2 * ranks if strategy.interleaves else needed
    return min(case.grad_accum, needed)


def weight_shards(case: Case) -> int:
    """Among how many ranks FSDP divides each weight."""
    layout = layout_of(case)
    return layout.shard * layout.context if strategy_of(case).shards_weights(case.world_size) else 1


def least_bytes(case: Case) -> int:
    """A lower bound of a training rank's peak: its state, and what backward cannot do without."""
    if (model := _whole_transformer(case)) is None or case.phase != "train":
        return 0
    layout, strategy, own = layout_of(case), strategy_of(case), model.anatomy
    element, weight = _bytes_of(case.dtype), _bytes_of(PRECISIONS[case.precision].weights)
    moments = 2 * weight * (case.optimizer in ("adam", "adamw"))
    moments //= case.world_size if strategy.shards_optimizer else 1
    # Under expert parallelism the experts are divided even further.
    share = model.parameters / (layout.pipeline * layout.tensor)
    state = 0.0 if strategy.offloads else share / weight_shards(case) * (weight + moments)
    if layout.pipeline > 1:
        # A stage keeps whole gradients until its last micro-batch.
        state += share / layout.expert * element
    mlp = 0 if getattr(model, "mlp", None) == "moe" else own.mlp // model.width
    saved = (own.qkv + own.project) // model.width + mlp * 2 // 3
    kept = model.width + {"full": 0, "per_op": saved // 3}.get(str(case.checkpointing), saved)
    tokens = (case.batch_size or 0) * (case.seq_len or 0) / (layout.context * layout.tensor)
    in_flight = min(case.grad_accum, layout.pipeline) / layout.pipeline
    return round(state + element * tokens * kept * (model.layers - layout.pipeline + 1) * in_flight)


def likely_bytes(case: Case) -> int:
    """With what a compiled step saves as well: the inputs of all matmuls, and the logits."""
    if not (least := least_bytes(case)) or (model := _whole_transformer(case)) is None:
        return least
    layout, tokens = layout_of(case), (case.batch_size or 0) * (case.seq_len or 0)
    hidden = model.anatomy.mlp // model.width // 3
    # The norms' results are gathered whole under tensor parallelism.
    saved = 2 * model.width + (model.width + hidden) / layout.tensor
    blocks = model.layers * min(case.grad_accum, layout.pipeline) / layout.pipeline
    blocks *= case.checkpointing not in ("full", "per_op")
    more = saved * blocks + 2 * model.vocab_size / layout.tensor
    # A stage keeps its weights gathered from one micro-batch to the next.
    parts = layout.pipeline * layout.tensor * layout.expert
    gathered = (layout.pipeline > 1) * model.parameters / parts
    element = _bytes_of(case.dtype)
    return round(_TEMPORARIES * (least + element * (more * tokens / layout.context + gathered)))


def rough_step_s(case: Case) -> float | None:
    if (compute_s := _micro_batch_s(case)) is None or not (case.emulation or {}).get("network"):
        return None
    model, layout = _whole_transformer(case), layout_of(case)
    assert model is not None and case.emulation is not None
    links, per_node = links_of(case.emulation), case.emulation["ranks_per_node"]

    def gathering_s(ranks: int, stride: int, size_bytes: float) -> float:
        shape = Shape("all_gather", ranks, min(ranks, -(-ranks * stride // per_node)))
        groups = groups_side_by_side(stride, per_node)
        return collective_ms(shape, size_bytes, links, groups=groups) / 1e3 if ranks > 1 else 0.0

    blocks = model.layers / layout.pipeline
    stream = 2 * (case.batch_size or 0) * (case.seq_len or 0) * model.width / layout.context
    exposed = (12 if case.checkpointing == "full" else 8) * gathering_s(layout.tensor, 1, stream)
    block = 2 * model.parameters / model.layers / layout.tensor
    hidden = gathering_s(layout.data, layout.tensor, block) * (1 if layout.pipeline > 1 else 4)
    each_s = max(compute_s + blocks * exposed, blocks * hidden)
    filling = own.filling if isinstance(own := strategy_of(case), Mesh) else 1.0
    return each_s * (case.grad_accum + filling * (layout.pipeline - 1))


def trial_s(case: Case) -> float | None:
    """About how long its emulation takes."""
    if (compute_s := _micro_batch_s(case)) is None:
        return None
    steps = (case.warmup or 0) + (case.steps or 0) + 2
    each_s = _SET_UP_S + steps * micro_batches_to_run(case) * compute_s
    return min(layout_of(case).pipeline, 3) * (each_s + _COMPILING_S * (case.executor != "eager"))


def _micro_batch_s(case: Case) -> float | None:
    if (model := _whole_transformer(case)) is None:
        return None
    flops = model.anatomy.flops("whole", case.batch_size or 0, case.seq_len or 0)
    layout, speed = layout_of(case), 1 if case.executor == "eager" else _COMPILED
    work = (flops.of_phase(case.phase) or 0) * _RECOMPUTED.get(str(case.checkpointing), 1) * speed
    return work / (layout.size // layout.data) / _FLOPS_PER_S[case.device]


def _bytes_of(dtype: str | None) -> int:
    return 4 if dtype == "float32" else 2


def _whole_transformer(case: Case) -> TransformerSpec | None:
    model = model_spec_of(case)
    return model if isinstance(model, TransformerSpec) and model.part == "whole" else None
