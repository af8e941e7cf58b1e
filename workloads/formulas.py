"""FLOP counts that follow from sizes alone."""

from .base import Flops


def transformer_flops(
    *, matmul_parameters: int, layers: int, width: int, seq_len: int, rows: int
) -> Flops:
    """The work of `rows` sequences: 6N + 12·layers·width·seq_len a token, a third of it forward.

    This is the convention that published MFU figures use. It charges attention for every
    query-key pair, with or without a causal mask.
    """
    forward = rows * seq_len * (2 * matmul_parameters + 4 * layers * width * seq_len)
    return Flops(forward=forward, backward=2 * forward)


def attended_pairs(queries: int, keys: int, causal: bool) -> int:
    """The query-key pairs that the mask leaves. Under `causal`, query i sees keys 0 to i."""
    if not causal:
        return queries * keys
    growing = min(queries, keys)
    return growing * (growing + 1) // 2 + (queries - growing) * keys
