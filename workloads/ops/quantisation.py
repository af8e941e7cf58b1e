"""FP8 (e4m3) quantisation with one scale for each tile, and its inverse."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Shape, Unsupported, Variant
from .inputs import Maker, eager_and_compiled
from .packages import own_kernels, triton_variant
from .specs import QuantSpec

FP8_MAX = 448.0


def quantise(
    x: Tensor, tile: Shape, column_major: bool, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """The values in FP8 and their float32 scales. Tiles at the edges may be partial."""
    tiles = _tiled(x.float(), tile)
    inner = tuple(range(1, tiles.ndim, 2))
    scales = tiles.abs().amax(inner, keepdim=True).clamp(min=1e-12) / FP8_MAX
    if power_of_two:
        # Rounds the exponent up on the bits, where log2 could land on either side of a power.
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = _untiled((tiles / scales).clamp(-FP8_MAX, FP8_MAX), x.shape).to(torch.float8_e4m3fn)
    scales = scales.squeeze(inner)
    return values, scales.mT.contiguous().mT if column_major else scales


def dequantise(values: Tensor, scales: Tensor, tile: Shape, dtype: torch.dtype) -> Tensor:
    spread = scales.reshape([size for count in scales.shape for size in (count, 1)])
    return _untiled(_tiled(values.float(), tile) * spread, values.shape).to(dtype)


def build(spec: QuantSpec, request: OpRequest) -> Operator:
    make = Maker(request)
    if not make.dtype.is_floating_point:
        raise Unsupported("only floating dtypes are quantised")
    wanted = [*[1] * (len(make.shape) - len(spec.tile)), *spec.tile]
    tile = tuple(min(side or size, size) for side, size in zip(wanted, make.shape, strict=True))
    x, column_major = make.normal(*make.shape), spec.scale_order == "column_major"
    forth = partial(quantise, tile=tile, column_major=column_major, power_of_two=spec.power_of_two)

    def by_triton() -> Variant:
        own = own_kernels("fp8")
        if math.prod(tile[:-2]) > 1 or math.prod(tile) > own.MAX_BLOCK:
            raise Unsupported(f"it takes 2-D tiles of up to {own.MAX_BLOCK} elements")
        if not own.has_fp8(make.device):
            raise Unsupported("it needs an Ada GPU or a later one")
        options = {"column_major": column_major, "power_of_two": spec.power_of_two}
        return triton_variant(partial(own.fp8_quantise, block=tile[-2:], **options), make.dtype)

    if spec.direction == "quantise" or make.meta:
        variants = eager_and_compiled(forth) | {"triton": by_triton}
        return Operator(variants, Batch((x,)), (), flops=Flops(3 * x.numel(), None))
    return Operator(
        variants=eager_and_compiled(partial(dequantise, tile=tile, dtype=make.dtype)),
        inputs=Batch(forth(x)),
        differentiable=(),
        fixed=(1,),
        flops=Flops(x.numel(), None),
        exact=partial(dequantise, tile=tile, dtype=torch.float32),
    )


def _tiled(x: Tensor, tile: Shape) -> Tensor:
    """Each dimension becomes two: which tile, and where in it."""
    missing = [-size % side for size, side in zip(x.shape, tile, strict=True)]
    if any(missing):
        x = F.pad(x, [amount for gap in reversed(missing) for amount in (0, gap)])
    return x.reshape(
        [n for size, side in zip(x.shape, tile, strict=True) for n in (size // side, side)]
    )


def _untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    padded = [tiles.shape[dim] * tiles.shape[dim + 1] for dim in range(0, tiles.ndim, 2)]
    return tiles.reshape(padded)[tuple(slice(size) for size in shape)].contiguous()
