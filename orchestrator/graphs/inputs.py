"""What a script needs to know of a tensor to make one like it. It holds none of its data."""

from typing import Any

import torch
from torch import Tensor, nn

from ..benchmarks.operator.operands import unbroadcast
from ..benchmarks.operator.tolerance import SENTINEL
from .spelling import Unwritable

# A first or last side up to this long may hold coordinates, each with a range of its own.
COORDINATES = 4


@torch.no_grad()
def describe(value: Any, device_type: str) -> Any:
    """A dict for a tensor, and a number as it is."""
    if isinstance(value, bool | int | float) or value is None:
        return value
    if type(value) not in (Tensor, nn.Parameter):
        raise Unwritable(f"it takes a {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
        raise Unwritable("it takes a sparse, nested, quantised or meta tensor")
    layout = {
        "shape": list(value.shape),
        "stride": list(value.stride()),
        "offset": value.storage_offset(),
        "dtype": str(value.dtype).removeprefix("torch."),
        "requires_grad": value.requires_grad,
    }
    on_host = {"on_host": True} if value.device.type != device_type else {}
    own = unbroadcast(value.detach(), value)
    return layout | on_host | (_values(own) if own.numel() else {"low": 0, "high": 0})


def _values(x: Tensor) -> dict[str, Any]:
    if x.is_complex():
        return _spread(torch.view_as_real(x.resolve_conj()))
    if x.dtype == torch.bool:
        return {"low": False, "high": False} | _special(x, True)
    x = x.float() if x.is_floating_point() and x.itemsize < 4 else x
    lowest = x.min().item()
    # Such as -inf in a mask, or -100 among labels.
    if lowest <= SENTINEL if x.is_floating_point() else lowest < 0:
        rest = x[x != lowest]
        if rest.numel() and rest.min() > (SENTINEL if x.is_floating_point() else -1):
            whole = {"low": rest.min().item(), "high": rest.max().item()}
            usual = _spread(rest) if x.is_floating_point() else whole
            return usual | _special(x == lowest, lowest)
    return _spread(x) if x.is_floating_point() else _integers(x)


def _spread(x: Tensor) -> dict[str, Any]:
    if not x.isfinite().all():
        x = x[x.isfinite()] if x.isfinite().any() else x.flatten()[:1]
    low, high = (end.item() for end in x.aminmax())
    if not low < high:
        return {"low": low, "high": high}
    std, mean = (float(f"{each.item():.4g}") for each in torch.std_mean(x, correction=0))
    return {"low": low, "high": high, "mean": mean, "std": std}


def _integers(x: Tensor) -> dict[str, Any]:
    """Offsets must be sorted, and scattering to one place twice has no defined result."""
    found: dict[str, Any] = {"low": x.min().item(), "high": x.max().item()}
    flat, values = x.flatten(), x.unique()
    if len(values) == 1:
        return found
    ranges, across = _coordinates(x)
    if not ranges and (flat[1:] >= flat[:-1]).all():
        found["sorted"] = True
    if not ranges and len(values) == len(flat):
        return found | {"unique": "all"}
    for dim in reversed(range(x.ndim)):
        if dim != across and x.shape[dim] > 1 and x.sort(dim).values.diff(dim=dim).all():
            return (ranges or {"low": found["low"], "high": found["high"]}) | {"unique": dim}
    second, highest = values[-2:].tolist()
    # Such as 255 among labels.
    apart = highest > 2 * second + 1 or (highest in (255, 65535) and highest > second + 1)
    if apart and not ranges and "sorted" not in found:
        return found | {"high": second} | _special(x == highest, highest)
    return ranges or found


def _coordinates(x: Tensor) -> tuple[dict[str, Any], int | None]:
    """The range of each, if they differ, and the dimension that numbers them."""
    for dim in (x.ndim - 1, 0) if x.ndim > 1 else ():
        if 1 < x.shape[dim] <= COORDINATES:
            others = [other for other in range(x.ndim) if other != dim]
            low, high = x.amin(others, keepdim=True), x.amax(others, keepdim=True)
            differ = low.min() < low.max() or high.min() < high.max()
            return ({"low": low.tolist(), "high": high.tolist()}, dim) if differ else ({}, None)
    return {}, None


def _special(where: Tensor, value: Any) -> dict[str, Any]:
    """One value, and which places have it."""
    if where.ndim > 1 and min(where.shape[-2:]) > 1:
        below = torch.ones_like(where).tril(where.shape[-1] - where.shape[-2])
        for name, pattern in (("causal", below), ("not causal", ~below)):
            if torch.equal(where, pattern):
                return {"special": value, "where": name}
    return {"special": value, "where": float(f"{where.float().mean().item():.4g}")}
