"""Has each block of the decoder sleep. bubble.py has Python import this at start-up.

A block sleeps for PASS_MS in forward, again for its input's gradient, and again for its weights'.
"""

import os
import time
from typing import Any


def install(seconds: float) -> None:
    import torch

    from orchestrator.workloads.models.decoder import Block

    class SlowGradient(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
            time.sleep(seconds)
            return gradient

    def forward(block: Any, x: torch.Tensor, *_: Any) -> torch.Tensor:
        time.sleep(seconds)
        return SlowGradient.apply(x) * SlowGradient.apply(block.mlp_norm.weight)

    Block.forward = forward  # type: ignore[assignment]


if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "PASS_MS" in os.environ:
    install(float(os.environ["PASS_MS"]) / 1e3)
