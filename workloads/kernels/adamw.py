"""torch's fused AdamW, with a kernel of our own for the large float32 parameters."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    copies: tl.tensor, factor: tl.tensor, steps: tl.tensor, count: tl.tensor,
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
        groups = {p: group for group in self.param_groups for p in group["params"]}
        own = {p: p.grad for p in groups if self._takes(p)}
        for parameter in own:
            parameter.grad = None
        rest = [shard_of(p.grad) for p in groups if p.grad is not None]
        if rest and self._factor is not None:
            torch._foreach_mul_(rest, self._factor)
        super().step()
        for parameter, gradient in own.items():
            parameter.grad = gradient
            if not self.state[parameter]:
                self.state[parameter] = {
                    "step": torch.zeros((), device=parameter.device),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        if own:
            torch._foreach_add_([self.state[parameter]["step"] for parameter in own], 1)
        for parameter, gradient in own.items():
            self._update(parameter, gradient, groups[parameter])
        self.taken, self._factor = len(own), None

    def _takes(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter.numel() < LARGE or not is_large(parameter):
            return False
        return not parameter.grad.is_sparse and shard_of(parameter.grad).is_contiguous()

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, lr, betas = self.state[parameter], float(group["lr"]), group["betas"]
        shards = list(map(shard_of, (parameter, gradient, state["exp_avg"], state["exp_avg_sq"])))
        count, tile = shards[0].numel(), tiles.optimizer()
        launch(
            adamw_kernel, tiles.ceil_div(count, tile.columns),
            *shards, self.copies.get(parameter), self._factor, state["step"], count,
            lr, 1 - lr * group["weight_decay"], group["eps"],
            *(1 - beta for beta in betas), *map(math.log, betas),
            COLUMNS=tile.columns, num_warps=tile.warps,
        )  # fmt: skip
        torch.autograd.graph.increment_version(shards[0])
