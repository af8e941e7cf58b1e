"""The attention of executor=triton against torch's in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from orchestrator.parallel.activation_checkpoint import apply_checkpointing
from orchestrator.workloads.kernels import attention, tiles
from orchestrator.workloads.kernels.attention import attend, rope_and_attend
from orchestrator.workloads.kernels.launching import LAUNCHED
from orchestrator.workloads.models.decoder import rotate

from .reference import assert_agree, assert_near, examples, layouts, random, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BF16, FP16 = torch.bfloat16, torch.float16


def plain(joined, heads, angles=None):
    others = (joined.shape[-1] // 64 - heads) // 2
    q, k, v = joined.unflatten(2, (-1, 64)).transpose(1, 2).split([heads, others, others], 1)
    if angles is not None:
        q, k = (rotate(x, angles.cos(), angles.sin()) for x in (q, k))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def own(joined, heads, angles=None):
    if angles is None:
        return attend(joined, None, heads)
    return rope_and_attend(joined, angles.cos(), angles.sin(), heads)


def assert_right(device, batch, length, heads, others, rotates, dtype, layout="dense"):
    joined = random((batch, length, (heads + 2 * others) * 64), dtype, device, layout)
    angles = random((length, 32), torch.float32, device, layout) if rotates else None
    functions = (partial(function, heads=heads, angles=angles) for function in (own, plain))
    return assert_agree(*functions, [joined], layout, roundings=3)


@examples(4)
@example(200, (2, 1), True, BF16, "padded")
@example(1, (1, 1), False, FP16, "dense")
@given(
    st.sampled_from([2, 63, 64, 65, 128]), st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    st.booleans(), st.sampled_from([BF16, FP16]), layouts,
)  # fmt: skip
def test_any_length_and_grouping(kernel_device, length, heads, rotates, dtype, layout):
    assert_right(kernel_device, 1, length, *heads, rotates, dtype, layout)


def test_the_bias_gets_the_sums_whichever_heads_go_together(kernel_device, monkeypatch):
    # Two of the three rows at a time, which leaves a smaller last group.
    monkeypatch.setattr(tiles, "heads_together", lambda *_: 2)
    joined, bias = random((3, 70, 192), BF16, kernel_device), torch.zeros(192, device=kernel_device)
    assert_agree(
        lambda joined, bias: attend(joined, bias, 1),
        lambda joined, bias: plain(joined + bias, 1),
        [joined, bias], roundings=3, dtype=BF16,
    )  # fmt: skip


@given(st.integers(1, 4096), st.integers(2, 256), st.integers(256, 2**26), st.integers(1, 600))
def test_heads_go_in_even_groups_that_fill_the_gpu_twice(heads, programs, streamed_bytes, at_once):
    together = tiles.heads_together(heads, programs, streamed_bytes, at_once)
    assert 1 <= together <= heads
    assert together == heads or together * programs >= 2 * at_once
    fills, fits = together * programs <= 4 * (at_once + programs), 2 * tiles.CACHED_BYTES
    assert fills or together * streamed_bytes <= fits


@pytest.mark.parametrize(
    ("major", "hip", "taken"), [(9, None, True), (8, None, False), (9, "7.0", False)]
)
def test_only_hopper_takes_it(monkeypatch, major, hip, taken):
    monkeypatch.setattr(attention, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert attention.is_faster(64, "cuda") == taken


def test_large_scores_do_not_overflow(kernel_device):
    joined = random((1, 130, 192), FP16, kernel_device, scale=8.0)
    assert_agree(partial(own, heads=1), partial(plain, heads=1), [joined], roundings=16)


@pytest.mark.parametrize(("kind", "attended"), [("selective", 1), ("full", 2)])
def test_selective_checkpointing_repeats_only_the_turning(kernel_device, kind, attended):
    joined, angles = (random(shape, BF16, kernel_device) for shape in ((1, 5, 192), (5, 32)))
    block = torch.nn.Module()
    block.forward = partial(own, heads=1, angles=angles)
    want, before = results(block, [joined])[0], LAUNCHED.copy()
    apply_checkpointing(block, [block], kind)
    assert all(map(torch.equal, results(block, [joined])[0], want))
    launched = LAUNCHED - before
    assert launched["attention_rope_kernel"] == 2
    assert launched["attention_forward_kernel"] == attended


def test_one_graph_serves_every_length(kernel_device):
    def both(joined, bias, angles):
        return attend(joined, bias, 1) * own(joined, 1, angles.detach())

    torch.compiler.reset()
    backend = "inductor" if kernel_device == "cuda" else "aot_eager"
    compiled = torch.compile(both, fullgraph=True, backend=backend)
    for length, stance in ((3, "default"), (7, "fail_on_recompile")):
        make = partial(random, dtype=BF16, device=kernel_device)
        inputs = make((1, length, 192)), make((192,), dtype=torch.float32), make((length, 32))
        leaves = [x.requires_grad_() for x in inputs[:2]]
        torch._dynamo.mark_dynamic(inputs[0], 1)
        torch._dynamo.mark_dynamic(inputs[2], 0)
        with torch.compiler.set_stance(stance):
            outputs = [function(*inputs) for function in (compiled, both)]
        got, want = ([out, *torch.autograd.grad(out.sum(), leaves)] for out in outputs)
        for mine, true in zip(got, want, strict=True):
            assert_near(mine, true.double(), roundings=4, dtype=BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2, 2048, 32, 8, True), (9, 1000, 12, 12, False)])
def test_a_real_layer_is_right_and_gives_the_same_bits_again(sizes):
    first, second = (assert_right("cuda", *sizes, BF16) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_a_projection_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("it needs 30 GiB on the GPU")
    joined, found = torch.randn(2**13 + 1, 256, 1024, dtype=BF16, device="cuda"), []
    for rows in (joined, joined[-1:].clone()):
        out = own(rows.requires_grad_(), 8, random((256, 32), torch.float32, "cuda"))
        found.append([x[-1].clone() for x in (out, *torch.autograd.grad(out, rows, out.detach()))])
    assert all(map(torch.equal, *found))
