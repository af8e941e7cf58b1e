"""FLOP counts that follow from sizes alone."""


def attended_pairs(queries: int, keys: int, causal: bool) -> int:
    """The query-key pairs that the mask leaves. Under `causal`, query i sees keys 0 to i."""
    if not causal:
        return queries * keys
    growing = min(queries, keys)
    return growing * (growing + 1) // 2 + (queries - growing) * keys
