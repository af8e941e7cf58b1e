"""Holds a kernel's outputs and gradients against plain torch in float64."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Of an element's error, as a share of the tensor's largest value. In 16 bits it is one rounding.
LIMITS = {torch.float32: 2e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}
dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(["dense", "padded", "transposed", "gapped"])


def examples(count):
    return settings(max_examples=count, suppress_health_check=[HealthCheck.function_scoped_fixture])


def random(shape, dtype, device, layout="dense", seed=0, scale=1.0, mean=0.0):
    """What lies between the elements of a view is NaN, so reading it shows."""
    generator = torch.Generator().manual_seed(seed)
    values = (mean + scale * torch.randn(shape, generator=generator)).to(device, dtype)
    *rows, width = shape
    room = torch.full((*rows, 2 * width + 3), torch.nan, dtype=dtype, device=device)
    if layout == "transposed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    view = {"padded": room[..., 1 : width + 1], "gapped": room[..., : 2 * width : 2]}.get(layout)
    return values if view is None else view.copy_(values)


def results(function, inputs, seeds=None, layout="dense"):
    """The outputs, the gradients of the floating inputs, and the gradients that were sent back."""
    leaves = [
        x.detach().requires_grad_() if x is not None and x.is_floating_point() else x
        for x in inputs
    ]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if seeds is None:
        seeds = [
            random(y.shape, y.dtype, y.device, layout, 99 + n) if y.ndim else y.new_tensor(0.75)
            for n, y in enumerate(outputs)
        ]
    kept = [seed.clone() for seed in seeds]
    learning = [x for x in leaves if x is not None and x.requires_grad]
    gradients = torch.autograd.grad(outputs, learning, seeds)
    assert all(map(torch.equal, seeds, kept)), "an incoming gradient was changed"
    return [*(y.detach() for y in outputs), *gradients], seeds


def assert_near(got, want, roundings=1.0, dtype=None, floor=1e-3):
    assert got.shape == want.shape
    if want.numel():
        limit = LIMITS[dtype or got.dtype] * roundings + LIMITS[torch.float32]
        error = (got.double() - want).abs().max()
        assert error <= limit * max(want.abs().max().item(), floor), (error, want.abs().max())


def assert_agree(kernel, reference, inputs, layout="dense", **tolerance):
    before = [None if x is None else x.clone() for x in inputs]
    got, seeds = results(kernel, inputs, layout=layout)
    assert all(x is None or torch.equal(x, old) for x, old in zip(inputs, before, strict=True))
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    want, _ = results(reference, wide, [seed.double() for seed in seeds])
    for own, true in zip(got, want, strict=True):
        assert_near(own, true, **tolerance)
    return got
