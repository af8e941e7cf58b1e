"""Between a spec's options and a case's `workload_args`, `strategy_args` and the like."""

from collections.abc import Container, Mapping
from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")

# Ids of format 1 include these options at every value. Any other option enters a case, and so its
# id, only when it differs from its default. A new option therefore changes no id. Never edit these.
_ALWAYS_STORED = {
    "model": """attention bias blocks channels_last classes dropout experts family head_dim heads id
        image_size kv_heads layers lora_rank lora_targets max_seq_len mlp mlp_width norm norm_eps
        parallel_block path pretrained revision rope_share rope_stretch rope_theta scale_embedding
        stages tied top_k vocab_size width""",
    "op": """algorithm backends causal depth dim direction eps equation experts family form function
        flops_per_element fused gate groups heads kind kv_dtype kv_heads link operands out_dtype
        packed path power_of_two rank scale_order second tensors tile top_k v_head_dim values
        varied_lengths""",
    "collective": "family kind span",
    "strategy": """bucket_cap_mb context cpu_offload find_unused_parameters gradient_as_bucket_view
        min_params param_dtype pipeline reduce_dtype replicas replicate reshard_after_forward
        schedule shard sharding static_graph sync_each_micro_batch tensor wrap""",
    "executor": """backend bucketing cache cache_mode compile exclude executors fullgraph include
        kernels mode path scope""",
    "timer": "name cache kernels pause_ms target_error time_s",
}


def stored_options(group: str, spec: Any, but: Container[str] = ("name",)) -> dict[str, Any]:
    always = _ALWAYS_STORED.get(group, "family").split()
    return {
        item.name: getattr(spec, item.name)
        for item in fields(spec)
        if item.name not in but
        and (item.name in always or getattr(spec, item.name) != item.default)
    }


def spec_from(schema: type[T], options: Mapping[str, Any], **more: Any) -> T:
    """An option that a case lacks has its default, so a mesh degree that came later reads as 1."""
    known = {item.name for item in fields(schema)}  # type: ignore[arg-type]
    return schema(**{k: v for k, v in options.items() if k in known and v is not None}, **more)
