"""Splits a global batch between ranks and micro-batches."""

from ..errors import Unfit


def split_batch(
    *, total: int | None, ranks: int, rows: int | None, micro_batches: int | None, usual_rows: int
) -> tuple[int, int]:
    """Rows of a micro-batch and micro-batches of a step. None stands for what was not given.

    With only `total` given, a micro-batch is as large as it can be without passing `usual_rows`.
    """
    if total is None:
        return rows or usual_rows, micro_batches or 1
    given = {"batch_size": rows, "grad_accum": micro_batches}
    product = ranks * (rows or 1) * (micro_batches or 1)
    named = (f"{name}={value}" for name, value in given.items() if value is not None)
    factors = " x ".join([f"{ranks} data-parallel rank{'s' * (ranks > 1)}", *named])
    if rows is not None and micro_batches is not None and product != total:
        raise Unfit(
            f"global_batch_size={total} contradicts {factors}, which is {product}. Leave one out."
        )
    if total % product:
        below = total // product * product
        near = " or ".join(str(size) for size in (below, below + product) if size)
        raise Unfit(f"global_batch_size={total} is not a multiple of {factors}. Try {near}.")
    share = total // ranks
    if rows is None and micro_batches is not None:
        rows = share // micro_batches
    elif rows is None:
        rows = next(size for size in range(min(usual_rows, share), 0, -1) if share % size == 0)
    return rows, share // rows
