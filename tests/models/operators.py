"""User operators that misbehave."""

import ctypes
import time

import torch

import orchestrator


def faulty(shape):
    def crashing(x):
        return ctypes.string_at(0) if shape == (1,) else -x

    def hanging(x):
        time.sleep(600 if shape == (2,) else 0)
        return -x

    def greedy(x):
        # In pieces that each fit, and that are never touched.
        return [torch.empty(2**28, device=x.device) for _ in range(2**12)] if shape == (3,) else -x

    variants = {"Torch": torch.neg, "crashing": crashing, "hanging": hanging, "greedy": greedy}
    size = 2**44 if shape == (4,) else shape[0]
    return variants | {"wrong": torch.abs}, (torch.ones(size, dtype=torch.float64),)


def asserting(shape, device):
    def beyond(x):
        return -x[torch.arange(len(x), device=device) + (99 if shape == (1,) else 0)]

    return {"torch": torch.neg, "beyond": beyond}, (torch.ones(shape, device=device),)


def lone(shape, dtype):
    variant = orchestrator.Variant(lambda x, by: x.mul_(by), consumes_inputs=True)
    return variant, {"x": torch.ones(shape, dtype=dtype), "by": 2}, {"flops": 8, "bytes": 64}
