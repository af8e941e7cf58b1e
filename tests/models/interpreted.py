"""A user's own Triton kernel, once right and once wrong."""

import torch
import triton
import triton.language as tl


@triton.jit
def times(x, out, factor, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) * factor, at < count)


def launch(x, factor):
    out = torch.empty_like(x)
    times[(1,)](x, out, factor, len(x), triton.next_power_of_2(len(x)))
    return out


def make(shape, dtype, device):
    variants = {
        "torch": lambda x: 2 * x,
        "right": lambda x: launch(x, 2.0),
        "wrong": lambda x: launch(x, 2.1),
    }
    return variants, (torch.randn(shape, dtype=dtype, device=device),)
