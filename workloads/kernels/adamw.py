"""torch's fused AdamW, with a kernel of our own for the large float32 parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim.adamw import adamw

from . import tiles
from .internals import shard_of
from .launching import launch, read, write

# Smaller ones are better off in torch's kernel, which takes many in one launch.
LARGE = 2**19


@triton.jit
def _one_less_exp(x: tl.tensor) -> tl.tensor:
    """1 - exp(x), by its series where the difference would cancel."""
    series = -x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.125, series, 1.0 - tl.exp(x))


@triton.jit
def adamw_kernel(
    weights: tl.tensor, gradients: tl.tensor, means: tl.tensor, squares: tl.tensor,
    copies: tl.tensor, steps: tl.tensor, factor: tl.tensor, count: tl.tensor,
    lr: tl.tensor, kept: tl.tensor, eps: tl.tensor,
    rate_1: tl.tensor, rate_2: tl.tensor, log_beta_1: tl.tensor, log_beta_2: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    mask = at < count
    weight, gradient = read(weights + at, mask), read(gradients + at, mask)
    if factor is not None:
        gradient *= tl.load(factor)
    mean, square = read(means + at, mask), read(squares + at, mask)
    step = tl.load(steps)
    mean += rate_1 * (gradient - mean)
    square = square * (1.0 - rate_2) + rate_2 * gradient * gradient
    size = tl.sqrt(square) * tl.rsqrt(_one_less_exp(step * log_beta_2)) + eps
    weight = weight * kept - lr / _one_less_exp(step * log_beta_1) * mean / size
    tl.store(weights + at, weight, mask)
    tl.store(means + at, mean, mask)
    tl.store(squares + at, square, mask)
    if copies is not None:
        write(copies + at, weight, mask)


def is_large(parameter: Tensor) -> bool:
    """Whether the kernel takes it, given a dense gradient."""
    shard = shard_of(parameter)
    return shard.dtype == torch.float32 and shard.numel() >= LARGE and shard.is_contiguous()


class Shards(NamedTuple):
    """A parameter's plain tensors. As DTensors, they cost the host more than the GPU."""

    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    copy: Tensor | None
    step: Tensor


class AdamW(torch.optim.AdamW):
    """For fused=True and torch's other defaults, without a closure or a loss scale."""

    # The parameters that the kernel updated in the last step.
    taken = 0
    # For some large parameters, a dense tensor that gets their new values too.
    copies: Mapping[Tensor, Tensor] = {}
    _factor: Tensor | None = None

    def scale_gradients(self, factor: Tensor) -> None:
        """For clipping. The next step multiplies the large ones as it reads them."""
        self._factor = factor.float()

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.taken = 0
        for group in self.param_groups:
            learning = [own for own in group["params"] if own.grad is not None]
            large, small = list[Shards](), list[Shards]()
            for shards in map(self._shards, learning):
                takes = is_large(shards.weight) and shards.gradient.is_contiguous()
                (large if takes else small).append(shards)
            if small:
                self._update_together(small, group)
            if large:
                torch._foreach_add_([own.step for own in large], 1)
            for shards in large:
                self._update(shards, group)
            self.taken += len(large)
        self._factor = None

    def _shards(self, parameter: Tensor) -> Shards:
        gradient, state = shard_of(parameter.grad), self.state[parameter]
        if gradient.is_sparse:
            raise RuntimeError("AdamW does not support sparse gradients.")
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state.update({key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")})
        moments = shard_of(state["exp_avg"]), shard_of(state["exp_avg_sq"])
        copy = self.copies.get(parameter)
        return Shards(shard_of(parameter), gradient, *moments, copy, state["step"])

    def _update_together(self, small: list[Shards], group: dict[str, Any]) -> None:
        weights, gradients, means, squares, _, steps = map(list, zip(*small, strict=True))
        if self._factor is not None:
            torch._foreach_mul_(gradients, self._factor)
        adamw(
            weights, gradients, means, squares, [], steps, fused=True, amsgrad=False,
            maximize=False, beta1=group["betas"][0], beta2=group["betas"][1],
            lr=group["lr"], weight_decay=group["weight_decay"], eps=group["eps"],
        )  # fmt: skip

    def _update(self, shards: Shards, group: dict[str, Any]) -> None:
        lr, betas = float(group["lr"]), group["betas"]
        count, tile = shards.weight.numel(), tiles.optimizer()
        launch(
            adamw_kernel, tiles.ceil_div(count, tile.columns),
            *shards, self._factor, count,
            lr, 1 - lr * group["weight_decay"], group["eps"],
            *(1 - beta for beta in betas), *map(math.log, betas),
            COLUMNS=tile.columns, num_warps=tile.warps,
        )  # fmt: skip
        torch.autograd.graph.increment_version(shards.weight)
