"""The FP8 layers, against torch's own casts and against torchao."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from orchestrator import kernels
from orchestrator.workloads.kernels import fp8_linear as fp8
from orchestrator.workloads.kernels import norms, remaking

from .reference import dtypes, examples, layouts, random, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BF16 = torch.bfloat16


@examples(12)
@given(
    st.sampled_from([1, 16, 37, 130]),
    st.sampled_from([16, 144]),
    dtypes,
    layouts,
    st.sampled_from([fp8.FORWARD, fp8.GRADIENT]),
    st.sampled_from([1e-4, 1.0, 300.0]),
)
def test_both_layouts_have_torchs_bits(kernel_device, height, width, dtype, layout, kind, size):
    parts = [random((n, width), dtype, kernel_device, layout, n, size) for n in (32, height)]
    whole, largest = torch.cat(parts).float(), fp8._largest(parts)
    by_rows, by_columns, inverse = fp8._cast(parts, largest, kind, True, True)
    scale = (torch.finfo(kind).max / whole.abs().max().double()).float()
    expected = (whole * scale).to(kind).float()
    assert largest == whole.abs().max() and inverse == 1 / scale
    assert torch.equal(by_rows.float(), expected)
    assert torch.equal(by_columns.float(), F.pad(expected.T, (0, -height % 16)))


@pytest.mark.parametrize("tokens", [32, 21])
def test_a_layer_gives_what_torchaos_gives(kernel_device, tokens):
    x, weight = (random(s, BF16, kernel_device) for s in ((1, tokens, 32), (48, 32)))
    config = Float8LinearConfig(pad_inner_dim=True, emulate=kernel_device == "cpu")
    layer = Float8Linear(32, 48, bias=False, config=config)

    def theirs(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    got, seeds = results(lambda x, weight: fp8.fp8_linear(x, [weight], None), (x, weight))
    for own, true in zip(got, results(theirs, (x, weight), seeds)[0], strict=True):
        torch.testing.assert_close(own, true, rtol=2**-7, atol=1e-3)


def test_the_gates_kernels_find_the_scales_that_a_pass_of_its_own_would(kernel_device):
    shapes = (2, 9, 32), (48, 32), (48, 32), (32, 48)
    inputs = [random(own, BF16, kernel_device, seed=n) for n, own in enumerate(shapes)]

    def fused(x, gate, up, down):
        hidden, largest = fp8.fp8_gated(x, gate, up, "silu")
        return fp8.fp8_linear(hidden, [down], None, largest)

    def apart(x, gate, up, down):
        return fp8.fp8_linear(kernels.swiglu(fp8.fp8_linear(x, [gate, up], None)), [down], None)

    assert all(map(torch.equal, results(fused, inputs)[0], results(apart, inputs)[0]))


@pytest.mark.parametrize("tokens", [32, 21])
def test_the_operands_have_the_layouts_that_cublas_takes(tokens):
    """The CPU's FP8 matmul takes any. On the meta device, torch holds it to CUDA's rules."""
    shapes = (tokens, 32), (48, 32), (48, 32), (32, 48)
    inputs = [torch.empty(own, dtype=BF16, device="meta", requires_grad=True) for own in shapes]
    hidden, largest = fp8.fp8_gated(*inputs[:3], "silu")
    fp8.fp8_linear(hidden, inputs[3:], None, largest).sum().backward()
    assert [own.grad.shape for own in inputs] == list(shapes)
    square, one = inputs[0].new_empty((16, 16), dtype=fp8.FORWARD), largest
    with pytest.raises(RuntimeError, match="col_major"):
        fp8.scaled_mm(square, square, one, one, BF16, fast=False)


def test_zeros_stay_zeros_and_nan_is_not_hidden(kernel_device):
    x, weight = (random(own, BF16, kernel_device) for own in ((4, 16), (16, 16)))
    assert not fp8.fp8_linear(0 * x, [weight], None).any()
    x[1, 2] = torch.nan
    assert fp8.fp8_linear(x, [weight], None)[1].isnan().all()
    with pytest.raises(ValueError, match="16 divides"):
        fp8.fp8_linear(x, [weight[:8]], None)


def test_an_input_that_was_changed_in_place_is_not_made_again(kernel_device):
    inputs = [random(own, BF16, kernel_device) for own in ((4, 16), (16, 16))]

    def layer(norm, x, weight):
        normal, _ = norm(x, None, None, None, None, 1e-5, False, None)
        return fp8.fp8_linear(normal.mul_(0.5), [weight], None)

    got, true = (results(partial(layer, own), inputs)[0] for own in (remaking.norm, norms.norm))
    assert all(map(torch.equal, got, true))


def test_a_frozen_weight_keeps_no_input(kernel_device):
    x, weight = (random(own, BF16, kernel_device) for own in ((64, 16), (16, 16)))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        out = fp8.fp8_linear(x.requires_grad_(), [weight], None)
    out.sum().backward()
    assert max(own.numel() for own in kept) == weight.numel() and x.grad.any()
