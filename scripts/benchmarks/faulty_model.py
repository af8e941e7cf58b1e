"""The model of faults.py. In each case, one rank brings about a fault or waits for one, once."""

import ctypes
import json
import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn


class Faulty(nn.Sequential):
    def __init__(self, seed: int) -> None:
        super().__init__(nn.Linear(32, 32), nn.Linear(32, 32))
        self.seed, self.calls = seed, 0
        self.fault = json.loads(Path("faults.json").read_text())[seed]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        self.calls += 1
        due = (int(os.environ["RANK"]), self.calls) == (self.fault["rank"], self.fault["call"])
        if due and not Path(f"{self.seed}.go").exists():
            Path(f"{self.seed}.pid").symlink_to(str(os.getpid()))
            while not Path(f"{self.seed}.go").exists():
                time.sleep(0.01)
            _misbehave(self.fault["kind"])
        return super().forward(x).square().mean()


def _misbehave(kind: str) -> None:
    if kind == "raise":
        raise ValueError("injected")
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "full disk":
        print("output" * 10_000)
    if kind in ("hang", "kill -9"):
        time.sleep(3600)


def make() -> tuple[nn.Module, tuple[Tensor]]:
    return Faulty(torch.initial_seed()), (torch.randn(4, 32),)
