"""Each kernel against torch in float64, at odd sizes and with every layout in memory."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator import kernels
from orchestrator.workloads.kernels import activations, adamw, heads, linear, norms, sums
from orchestrator.workloads.kernels.linear_entropy import chunk_size
from orchestrator.workloads.kernels.normed_heads import split_norm_and_rope
from orchestrator.workloads.ops.quantisation import quantise
from orchestrator.workloads.ops.rope import rotate

from .reference import assert_agree, assert_near, dtypes, examples, layouts, random, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rows = st.sampled_from([(), (1,), (7,), (2, 3), (0,), (37,)])
widths = st.sampled_from([3, 16, 100, 129, 768, 2051])
flags = st.booleans()
BF16, FP32 = torch.bfloat16, torch.float32


def plain_norm(x, weight, bias, centred):
    if centred:
        return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-3)
    return F.rms_norm(x, x.shape[-1:], weight, 1e-3)


def targets_for(shape, classes, ignored, device):
    generator = torch.Generator().manual_seed(5)
    target = torch.randint(classes, shape, generator=generator)
    target.view(-1)[:1], target.view(-1)[1::3] = classes - 1, ignored
    return target.to(device)


@examples(30)
@given(rows, widths, dtypes, layouts, flags, flags, flags)
def test_norms(kernel_device, rows, width, dtype, layout, centred, weighted, biased):
    make = partial(random, dtype=dtype, device=kernel_device, layout=layout)
    x = make((*rows, width), mean=3.0)
    weight = make((width,), seed=1, mean=1.0) if weighted else None
    bias = make((width,), seed=2) if centred and biased else None

    def kernel(x, weight, bias):
        if centred:
            return kernels.layer_norm(x, weight, bias, eps=1e-3)
        return kernels.rms_norm(x, weight, eps=1e-3)

    got = assert_agree(kernel, partial(plain_norm, centred=centred), (x, weight, bias), layout)
    assert got[0].dtype == dtype


@examples(20)
@given(rows, widths, dtypes, layouts, flags, flags)
def test_norms_of_a_sum(kernel_device, rows, width, dtype, layout, centred, swapped):
    make = partial(random, device=kernel_device, layout=layout)
    x, residual = make((*rows, width), dtype), make((*rows, width), FP32, seed=1)
    terms = (residual, x) if swapped else (x, residual)
    shift, weight, bias = (make((width,), FP32, seed=seed) for seed in (2, 3, 4))

    def kernel(x, residual, shift, weight, bias):
        return norms.norm(x, residual, shift, weight, bias, 1e-3, centred, dtype)

    def reference(x, residual, shift, weight, bias):
        return plain_norm(x + shift + residual, weight, bias, centred), x + shift + residual

    got = assert_agree(
        kernel, reference, (*terms, shift, weight, bias if centred else None), layout
    )
    assert [each.dtype for each in got[:2]] == [dtype, FP32]


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_a_fused_norm_may_go_unused(kernel_device, used):
    inputs = [random((5, 40), BF16, kernel_device, seed=seed) for seed in (0, 1)]
    assert_agree(
        lambda x, residual: kernels.add_layer_norm(x, residual, eps=1e-3)[used],
        lambda x, residual: (plain_norm(x + residual, None, None, True), x + residual)[used],
        inputs,
        roundings=2,
    )


def test_column_sums_with_the_tile_of_a_gpu(kernel_device, monkeypatch):
    monkeypatch.undo()
    parts = random((600, 21), FP32, kernel_device)
    assert_near(sums.column_sums(parts, parts.new_empty(21)), parts.double().sum(0))


def test_rms_norm_has_torchs_default_epsilon(kernel_device):
    x = torch.full((2, 8), 1e-3, dtype=BF16, device=kernel_device)
    assert torch.equal(kernels.rms_norm(x), F.rms_norm(x.cpu(), (8,)).to(kernel_device))


GATES = {
    "silu": (kernels.swiglu, F.silu),
    "gelu_tanh": (kernels.geglu, partial(F.gelu, approximate="tanh")),
    "gelu": (partial(kernels.geglu, approximate="none"), F.gelu),
}


@examples(30)
@given(rows, widths, dtypes, layouts, st.sampled_from(sorted(GATES)), flags)
def test_gates(kernel_device, rows, width, dtype, layout, kind, packed):
    make, (kernel, gate) = partial(random, dtype=dtype, device=kernel_device), GATES[kind]
    if packed:
        x = make((*rows, 2 * width), layout=layout, scale=3.0)
        assert_agree(kernel, lambda x: gate(x[..., :width]) * x[..., width:], [x], layout)
    else:
        inputs = make((*rows, width), layout=layout, scale=3.0), make((*rows, width), seed=1)
        assert_agree(kernel, lambda a, b: gate(a) * b, inputs, layout)


@pytest.mark.parametrize("kind", GATES)
def test_gates_far_out_in_their_tails(kernel_device, kind):
    gate = torch.tensor([-6e4, -300, -90, 0, 90, 300, 6e4], device=kernel_device)
    (out, d_gate, _), _ = results(GATES[kind][0], (gate, gate * 0 + 1), [gate * 0 + 1])
    assert out.tolist() == pytest.approx([0, 0, 0, 0, 90, 300, 6e4])
    assert d_gate.tolist() == pytest.approx([0, 0, 0, 0.5, 1, 1, 1])


@examples(12)
@given(rows, widths, dtypes, layouts, st.sampled_from(sorted(GATES)))
@example((150,), 768, BF16, "dense", "gelu_tanh")
def test_an_activation_with_its_bias(kernel_device, rows, width, dtype, layout, kind):
    inputs = (
        random((*rows, width), dtype, kernel_device, layout),
        random((width,), FP32, kernel_device),
    )
    assert_agree(
        lambda x, bias: activations.activation(x, None, bias, kind, False),
        lambda x, bias: GATES[kind][1](x + bias),
        inputs,
        layout,
    )


@examples(30)
@given(
    st.sampled_from([(), (1,), (5,), (2, 3)]),
    st.sampled_from([1, 7, 256, 1000, 8192, 17001]),
    dtypes,
    layouts,
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([-100, 1, 2**40]),
    st.sampled_from([0.0, 0.1]),
)
def test_cross_entropy(kernel_device, rows, classes, dtype, layout, reduction, ignored, smoothing):
    logits = random((*rows, classes), dtype, kernel_device, layout, scale=4.0, mean=50.0)
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}

    def reference(logits, target):
        loss = F.cross_entropy(logits.reshape(-1, classes), target.flatten(), **options)
        return loss.view(rows) if reduction == "none" else loss

    inputs = logits, targets_for(rows, classes, ignored, kernel_device)
    got = assert_agree(partial(kernels.cross_entropy, **options), reference, inputs, layout)
    assert got[0].dtype == FP32


def test_a_gradient_from_forward_is_given_away_once_and_scaled_in_one_rounding(kernel_device):
    logits = random((3, 5000), BF16, kernel_device).requires_grad_()
    target = targets_for((3,), 5000, -100, kernel_device)
    (want,) = torch.autograd.grad(F.cross_entropy(logits.double(), target), logits)
    for scales in ((1, 1), (3, 1)):
        early, late = (
            kernels.cross_entropy(logits, target, gradient_in_forward=asked)
            for asked in (True, False)
        )
        assert early.grad_fn.ready.shape == logits.shape and late.grad_fn.ready is None
        for scale in scales:
            got = [torch.autograd.grad(x * scale, logits, retain_graph=True) for x in (early, late)]
            torch.testing.assert_close(*got, rtol=2**-7, atol=0)
            assert_near(got[0][0], scale * want.double(), roundings=2)
            got[0][0].zero_()


def both_losses(logits, target, **options):
    """The loss and the logits' gradient from each of the two functions."""
    identity = torch.eye(len(logits), device=logits.device)
    plain, _ = results(lambda x: kernels.cross_entropy(x, target, **options), [logits])
    fused, _ = results(
        lambda x: kernels.linear_cross_entropy(identity, x.T, target, **options), [logits]
    )
    return plain, fused


def test_masked_logits_and_ignored_rows_of_rubbish(kernel_device):
    logits = random((3, 9000), FP32, kernel_device)
    logits[0, :8500], logits[1], logits[2, ::2] = -math.inf, math.nan, torch.finfo(FP32).min
    target = torch.tensor([8999, -100, 1], device=kernel_device)
    (loss, gradient), _ = results(lambda x: kernels.cross_entropy(x, target), [logits])
    assert loss.item() == pytest.approx(F.cross_entropy(logits[::2], target[::2]).item())
    assert gradient.isfinite().all() and not gradient[1].any() and not gradient[0, :8500].any()


def test_a_batch_with_every_token_ignored_is_as_in_torch(kernel_device):
    target = torch.full((4,), -100, device=kernel_device)
    for loss, gradient in both_losses(random((4, 9), FP32, kernel_device), target):
        assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("wrong", [-1, 9, 2**32 + 1])
def test_a_target_that_is_no_class_gives_nan(kernel_device, wrong):
    target = torch.tensor([0, wrong], device=kernel_device)
    for loss, gradient in both_losses(random((2, 9), FP32, kernel_device), target):
        assert loss.isnan() and gradient[1].isnan().all()


@examples(20)
@given(
    st.sampled_from([(1,), (11,), (2, 3)]),
    st.sampled_from([7, 256, 1001, 16400]),
    dtypes,
    layouts,
    st.sampled_from([None, 1, 4]),
    st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum"]),
            "label_smoothing": st.sampled_from([0, 0.1]),
        }
    ),
    flags,
    flags,
)
def test_linear_cross_entropy(
    kernel_device, rows, classes, dtype, layout, chunk, options, biased, wide
):
    make = partial(random, dtype=dtype, device=kernel_device, layout=layout)
    x, weight = make((*rows, 24)), make((classes, 24), seed=1, scale=0.2)
    bias, target = (
        make((classes,), seed=2) if biased else None,
        targets_for(rows, classes, 2, x.device),
    )

    def kernel(x, weight, bias):
        own = {"chunk_tokens": chunk, "fp32_accumulation": wide, "bias": bias}
        return kernels.linear_cross_entropy(x, weight, target, ignore_index=2, **own, **options)

    def reference(x, weight, bias):
        logits = F.linear(x, weight, bias).reshape(-1, classes)
        return F.cross_entropy(logits, target.flatten(), ignore_index=2, **options)

    assert_agree(kernel, reference, (x, weight, bias), roundings=4, dtype=dtype)


def test_fp32_accumulation_has_the_smaller_error(kernel_device):
    x, weight = (random((n, 16), BF16, kernel_device, seed=n, scale=0.5) for n in (64, 8))
    target, errors = targets_for((64,), 8, 0, kernel_device), []
    (*_, true), _ = results(lambda w: F.cross_entropy(x.double() @ w.T, target), [weight.double()])
    for wide in (False, True):
        loss = partial(kernels.linear_cross_entropy, chunk_tokens=1, fp32_accumulation=wide)
        (_, gradient), _ = results(partial(loss, x, target=target), [weight])
        errors.append((gradient - true).norm() / true.norm())
    assert errors[1] < 2**-8 and errors[1] < errors[0] / 2


def test_small_gradients_survive_float16_under_a_loss_scale(kernel_device):
    # Most logits have a gradient of 1e-8 before scaling, which float16 cannot hold.
    x, weight = torch.ones(50, 8, device=kernel_device), torch.zeros(2000, 8, device=kernel_device)
    weight[0] = 1.75
    target, scale = torch.zeros(50, dtype=torch.long, device=x.device), x.new_tensor(1024)
    with torch.autocast(kernel_device, torch.float16):
        (_, got), _ = results(
            lambda w: kernels.linear_cross_entropy(x, w, target), [weight], [scale]
        )
    assert got[1:].flatten().tolist() == pytest.approx(
        [1024 / (math.exp(14) + 1999)] * 15992, rel=0.01
    )


def test_the_fused_loss_can_go_backward_twice_and_skips_what_is_frozen(kernel_device):
    x, weight = (random((n, 8), FP32, kernel_device, seed=n) for n in (5, 9))
    target = targets_for((5,), 9, -100, kernel_device)
    loss = kernels.linear_cross_entropy(x.requires_grad_(), weight, target)
    (want,) = torch.autograd.grad(F.cross_entropy(x @ weight.T, target), x)
    got = [torch.autograd.grad(loss * n, x, retain_graph=True)[0] for n in (2, 1, 3)]
    torch.testing.assert_close(got, [2 * want, want, 3 * want])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)
    with torch.no_grad():
        assert kernels.linear_cross_entropy(x, weight, target) == loss


@given(st.integers(1, 10**6), st.integers(1, 10**6), st.sampled_from([2, 4]))
def test_chunks_stay_in_their_budget_and_are_few(tokens, classes, itemsize):
    size = chunk_size(tokens, classes, itemsize)
    assert size % 256 == 0 and size * classes * itemsize <= 2**30
    most = 2**30 // (classes * itemsize) // 256 * 256
    assert math.ceil(tokens / size) == math.ceil(tokens / most)


def test_the_chunks_of_llama_and_gpt2():
    assert [chunk_size(n, 128256, 2) for n in (4096, 5000, 32768)] == [4096, 2560, 4096]
    assert chunk_size(32768, 50304, 2) == 8192


@examples(20)
@given(
    st.sampled_from([(1, 1), (4, 2), (5, 5), (33, 3)]),
    st.sampled_from([(2, 2), (64, 64), (80, 20), (7, 6)]),
    dtypes,
    st.sampled_from(["dense", "padded", "transposed", "gapped", "tokens first"]),
    st.sampled_from([(), (1,), (2,)]),
    flags,
)
def test_rope(kernel_device, counts, sizes, dtype, layout, batch, wide_angles):
    size, rotated = sizes
    q, k = (random((2, n, 3, size), dtype, kernel_device, layout, seed=n) for n in counts)
    if layout == "tokens first":
        q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
    # Not equal in their halves, so that the formula is tested and not only the rotation.
    shape, kind = (*batch, 3, rotated), FP32 if wide_angles else dtype
    cos, sin = random(shape, kind, q.device, layout, seed=7), random(shape, kind, q.device, seed=8)

    def reference(*inputs):
        angles = (each.double().unsqueeze(-3) for each in (cos, sin))
        parts = rotate(*(x[..., :rotated] for x in inputs), *angles)
        return tuple(
            torch.cat([a, x[..., rotated:]], -1) for a, x in zip(parts, inputs, strict=True)
        )

    assert_agree(lambda q, k: kernels.rope(q, k, cos, sin), reference, (q, k), layout)


@pytest.mark.parametrize("rotated", [False, True])
def test_a_joined_projection_and_its_heads(kernel_device, rotated):
    make = partial(random, dtype=FP32, device=kernel_device)
    counts = (4, 2, 2) if rotated else (4, 4, 4)
    weights = [make((count * 6, 10), seed=n) for n, count in enumerate(counts)]
    x, bias = make((2, 5 if rotated else 70, 10), seed=4), make((6 * sum(counts),), seed=5)
    cos, sin = make((5, 6), seed=6), make((5, 6), seed=7)

    def kernel(x, bias, *weights):
        with torch.autocast(kernel_device, BF16):
            if not rotated:
                return heads.split_heads(linear.linear(x, weights, bias.detach()), bias, 4, 6)
            angles = (each.unflatten(1, (2, 3)) for each in (cos, sin))
            return heads.split_and_rope(linear.linear(x, weights, bias), *angles, 4, 6)

    def reference(x, bias, *weights):
        joined = F.linear(x, torch.cat(weights), bias).unflatten(2, (-1, 6)).transpose(1, 2)
        q, k, v = joined.split(counts, 1)
        return (*rotate(q, k, cos, sin), v) if rotated else (q, k, v)

    got = assert_agree(kernel, reference, (x, bias, *weights), roundings=3, dtype=BF16)
    assert [each.dtype for each in got] == [BF16] * 3 + [FP32] * 5


@examples(12)
@given(
    st.sampled_from([(1, 1), (4, 2), (3, 1), (2, 2)]),
    st.sampled_from([(6, 5), (128, 19), (80, 9)]),
    dtypes,
    layouts,
    st.sampled_from([(), (1,), (2,)]),
)
def test_heads_with_their_norms(kernel_device, counts, sizes, dtype, layout, batch):
    (queries, keys), (size, length) = counts, sizes
    make = partial(random, dtype=dtype, device=kernel_device, layout=layout)
    joined = make((2, length, (queries + 2 * keys) * size), scale=0.1)
    gains = [make((size,), seed=n, mean=1.0) for n in (1, 2)]
    angles = [make((*batch, length, size), seed=n) for n in (3, 4)]

    def kernel(*inputs):
        halves = (each.unflatten(-1, (2, -1)) for each in angles)
        return split_norm_and_rope(*inputs, *halves, queries, 1e-3)

    def reference(joined, q_gain, k_gain):
        q, k, v = joined.unflatten(2, (-1, size)).transpose(1, 2).split([queries, keys, keys], 1)
        q, k = plain_norm(q, q_gain, None, False), plain_norm(k, k_gain, None, False)
        return *rotate(q, k, *(each.double().unsqueeze(-3) for each in angles)), v

    assert_agree(kernel, reference, (joined, *gains), layout)


@examples(25)
@given(
    st.sampled_from([(1, 1), (5, 300), (2, 70, 129), (130, 256)]),
    st.sampled_from([None, (1, 128), (128, 128), (3, 20), (64, 1)]),
    dtypes,
    layouts,
    flags,
    flags,
)
def test_fp8_quantise(kernel_device, shape, block, dtype, layout, power_of_two, column_major):
    x = random(shape, dtype, kernel_device, layout)
    x[..., :3, :] *= 1e-3
    x[..., 4:5, :] = 0
    options = {"power_of_two": power_of_two, "column_major": column_major}
    values, scales = kernels.fp8_quantise(x, block, **options)
    want, true_scales = quantise(
        x.cpu(), (1,) * (x.ndim - 2) + (block or (1, shape[-1])), **options
    )
    torch.testing.assert_close(scales.cpu(), true_scales, rtol=2e-7, atol=0)
    assert (scales.mT if column_major else scales).is_contiguous() and values.dtype == want.dtype
    # It multiplies where torch divides, so a tie may go the other way.
    codes = [each.cpu().view(torch.uint8).int() for each in (values, want)]
    apart = (codes[0] - codes[1]).abs().where(want.float() != 0, values.cpu().float().abs() * 512)
    assert apart.max() <= (0 if power_of_two else 1) and apart.float().mean() < 0.01


def test_adamw_follows_torchs(kernel_device, monkeypatch):
    monkeypatch.setattr(adamw, "LARGE", 100)
    finals = []
    for kind in (adamw.AdamW, torch.optim.AdamW):
        weights = [random((n,), FP32, kernel_device).requires_grad_() for n in (5, 2500, 200)]
        optimizer = kind(weights, lr=0.1, fused=True)
        for step in range(12):
            # The last one has no gradient at first, so it counts its own steps.
            for weight in weights[: 2 if step < 3 else 3]:
                weight.grad = random(weight.shape, FP32, kernel_device, seed=step, scale=1e-7)
            optimizer.step()
        assert getattr(optimizer, "taken", 2) == 2
        finals.append([weights, [optimizer.state[weight] for weight in weights]])
    torch.testing.assert_close(finals[0][1], finals[1][1], rtol=1e-4, atol=1e-14)
    for own, true in zip(finals[0][0], finals[1][0], strict=True):
        assert_near(own.detach(), true.detach().double(), roundings=0)
