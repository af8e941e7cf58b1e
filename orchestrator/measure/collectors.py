"""Collectors: each function here measures the metric of its name, on one rank.

It is called just before the timed steps are queued, while the warm-up may still be running. What
it returns is called once the device has finished them, and gives the value or None.
"""

from collections.abc import Callable

import torch


def alloc_retries(device: torch.device, steps: int) -> Callable[[], int | None]:
    if device.type == "cpu":
        return lambda: None

    def count() -> int:
        return torch.accelerator.memory_stats(device).get("num_alloc_retries", 0)

    before = count()
    return lambda: count() - before
