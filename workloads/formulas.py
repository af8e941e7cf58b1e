"""FLOP and byte counts that follow from sizes alone."""


def attended_pairs(queries: int, keys: int, causal: bool) -> int:
    """The query-key pairs that the mask leaves. Under `causal`, query i sees keys 0 to i."""
    if not causal:
        return queries * keys
    growing = min(queries, keys)
    return growing * (growing + 1) // 2 + (queries - growing) * keys


def bus_factor(kind: str, ranks: int) -> float:
    """What nccl-tests multiplies a collective's bytes by, for those that cross each link."""
    if kind == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if kind in ("all_gather", "reduce_scatter", "all_to_all") else 1.0
