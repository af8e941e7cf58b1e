"""The kernels as operators of torch: in the compiler, under autocast, in CUDA graphs, at scale."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from orchestrator import kernels
from orchestrator.executors import triton_builtin  # noqa: F401  It defines the other operators.
from orchestrator.measure.flops import FlopCounter
from orchestrator.workloads.kernels import launching

from ..product import ROOT, without_interpreter
from .reference import assert_near, random, results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BF16, FP32 = torch.bfloat16, torch.float32


def network(x, gain, weight, head, cos, sin, target):
    """Every public function, and what is not differentiable beside the loss."""
    normal = kernels.layer_norm(kernels.rms_norm(x, gain), gain, gain)
    normal, x = kernels.add_rms_norm(F.linear(normal, weight[:16]), x, gain)
    both = F.linear(normal, weight)
    hidden = kernels.swiglu(both) + kernels.geglu(*both.chunk(2, -1))
    split = hidden.unflatten(2, (2, 8)).transpose(1, 2)
    q, k = kernels.rope(split, split[:, :1], cos.detach(), sin.detach())
    normal, _ = kernels.add_layer_norm((q + k).transpose(1, 2).flatten(2), x, gain)
    loss = kernels.linear_cross_entropy(normal, head, target, chunk_tokens=4)
    loss = loss + kernels.cross_entropy(both, target, label_smoothing=0.1)
    return loss + 0 * kernels.fp8_quantise(both, (2, 8), column_major=True)[1].sum()


def inputs_of(device, length=3, seed=0):
    make = partial(random, dtype=FP32, device=device, seed=seed)
    weights = (
        make((2, length, 16)),
        make((16,), mean=1.0),
        make((32, 16), scale=0.3),
        make((21, 16)),
    )
    target = (torch.arange(2 * length, device=device).view(2, -1) + seed) % 21
    return weights, (make((length, 8)).cos(), make((length, 8)).sin(), target)


def step(function, weights, others):
    return results(lambda *leaves: function(*leaves, *others), weights)[0]


@pytest.mark.parametrize("mixed", [False, True])
def test_one_graph_serves_every_length(kernel_device, mixed):
    # Inductor takes half a minute on a CPU. The executor's test has it there.
    backend = "inductor" if kernel_device == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend=backend)
    for length, stance in ((3, "default"), (5, "fail_on_recompile")):
        weights, others = inputs_of(kernel_device, length)
        for tensor, dim in zip((weights[0], *others), (1, 0, 0, 1), strict=True):
            torch._dynamo.mark_dynamic(tensor, dim)
        leaves = [weight.requires_grad_() for weight in weights]
        with torch.autocast(kernel_device, BF16, mixed), torch.compiler.set_stance(stance):
            losses = [function(*leaves, *others) for function in (compiled, network)]
        got, want = ([loss, *torch.autograd.grad(loss, leaves)] for loss in losses)
        for own, true in zip(got, want, strict=True):
            assert_near(own, true.double(), roundings=4, dtype=BF16 if mixed else FP32)


def test_the_dispatcher_is_passed_by_unless_something_watches(kernel_device):
    x = random((2, 8), FP32, kernel_device).requires_grad_()
    plain = kernels.swiglu(x)
    with FlopCounter() as watching:
        watched = kernels.swiglu(x)
    assert torch.equal(plain, watched) and watching.unknown == {"orchestrator::activation"}
    assert type(plain.grad_fn) is not type(watched.grad_fn)
    (gradient,) = torch.autograd.grad(plain.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


def test_a_pending_collective_and_numpys_numbers_are_taken_in_any_place(kernel_device):
    x, y = (random((2, 8), FP32, kernel_device, seed=seed) for seed in range(2))
    assert torch.equal(kernels.swiglu(x, AsyncCollectiveTensor(y)), kernels.swiglu(x, y))
    assert torch.equal(kernels.rms_norm(x, eps=np.float32(0.5)), kernels.rms_norm(x, eps=0.5))
    got, want = (kernels.fp8_quantise(x, block)[1] for block in (np.array([2, 4]), (2, 4)))
    assert torch.equal(got, want)


def test_inductor_need_not_find_out_how_to_call_them(kernel_device):
    from torch._inductor import lowering

    weights, others = inputs_of(kernel_device)
    torch.compiler.reset()
    lowering.FALLBACK_ALLOW_LIST.discard("orchestrator::norm_backward")
    step(torch.compile(network, backend="aot_eager"), weights, others)
    assert {"orchestrator::norm_backward", "orchestrator::linear_cross_entropy"} <= set(
        lowering.FALLBACK_ALLOW_LIST
    )


def test_autocast_multiplies_in_its_dtype_and_returns_gradients_in_the_weights(kernel_device):
    (x, _, _, head), (*_, target) = inputs_of(kernel_device)
    with torch.autocast(kernel_device, BF16):
        got = step(kernels.linear_cross_entropy, (x, head), (target,))
    cast = step(kernels.linear_cross_entropy, (x.bfloat16(), head.bfloat16()), (target,))
    assert got[0] == cast[0] != kernels.linear_cross_entropy(x, head, target)
    assert [each.dtype for each in got] == [FP32] * 3
    assert_near(got[2], cast[2].double(), roundings=2, dtype=BF16)


def test_schemas_and_fake_kernels_are_true(kernel_device):
    ops, make = torch.ops.orchestrator, partial(random, dtype=BF16, device=kernel_device)
    x, wide, gain = make((2, 3, 8), layout="transposed"), make((2, 3, 8), dtype=FP32), make((8,))
    q, angles, target = make((2, 2, 3, 8)), make((3, 2, 4)), torch.ones(2, 3).long().to(x.device)
    joined, out, halves = make((1, 3, 192), layout="transposed"), make((1, 3, 64)), make((3, 32))
    normed = [joined, gain, gain, angles, angles]
    calls = {
        ops.norm: (x, wide, gain, gain, gain, 1e-5, True, BF16),
        ops.activation: (x, None, None, "silu", True),
        ops.cross_entropy: (x, target, -100, "sum", 0.0, True),
        ops.linear_cross_entropy: (
            x, wide[0], None, target, -100, True, 0.0, 4, True, [True, True, False], None,
        ),
        ops.join_weights: ([wide[0], wide[1]], BF16),
        ops.joined_linear: (x, [make((6, 8)), make((2, 8))], gain),
        ops.input_gradient: (x, [make((6, 5)), make((2, 5))]),
        ops.weight_gradient: (x, x, FP32),
        ops.gate_and_largest: (x, "silu"),
        ops.gate_and_largest_backward: (make((2, 3, 4)), x, "silu"),
        ops.fp8_largest: ([x, wide],),
        ops.fp8_cast: ([x], wide.abs().max(), torch.float8_e5m2, True, True),
        ops.rope: (q, q[:, :1], angles, angles, False),
        ops.join_heads: (q, q, q, None, None, True),
        ops.normed_rope: (normed, 20, 1e-6),
        ops.normed_rope_backward: (normed, [make((1, n, 3, 8)) for n in (20, 2, 2)], 20, 1e-6),
        ops.turn_heads: (joined, halves, halves, 1),
        ops.attention: (joined, joined, None, halves, halves, 1),
        ops.attention_backward: (out, joined, out, make((1, 1, 128), dtype=FP32), None, None, True),
        ops.fp8_quantise: (x, 2, 4, False, True),
    }  # fmt: skip
    for operator, arguments in calls.items():
        utils = ("test_schema", "test_faketensor")[operator in (ops.fp8_quantise, ops.fp8_cast) :]
        outcome = torch.library.opcheck(operator, arguments, test_utils=utils)
        assert outcome == dict.fromkeys(utils, "SUCCESS")


@pytest.mark.gpu
def test_a_launch_reuses_a_binary_only_where_triton_would(monkeypatch):
    """Each variant comes after one whose binary would read it wrongly, and then comes again."""
    monkeypatch.setattr(launching, "_COMPILED", {})
    memory = torch.randn(8 * 80, device="cuda")
    halves = memory.bfloat16()
    inputs = [own[:256].view(4, 64) for own in (memory, memory[1:], halves, halves[3:])]
    inputs += [memory[: 4 * stride].view(4, stride)[:, :64] for stride in (80, 67)]
    inputs += [memory[: 64 * rows].view(rows, 64) for rows in (1, 3)]
    for eps in (1e-5, 10.0):
        for x in inputs:
            assert_near(kernels.rms_norm(x, eps=eps), F.rms_norm(x.double(), [64], eps=eps))
        assert len(launching._COMPILED) == len(inputs)
    with pytest.raises(ValueError, match="several devices"):
        kernels.rms_norm(inputs[0], torch.ones(64))


@pytest.mark.gpu
def test_a_cuda_graph_replays_them_on_new_inputs():
    weights, others = inputs_of("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def run():
        leaves = [weight.detach().requires_grad_() for weight in weights]
        with torch.autocast("cuda", BF16, cache_enabled=False):
            loss = network(*leaves, *others)
        return [loss, *torch.autograd.grad(loss * 3, leaves)]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = run()
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    fresh = inputs_of("cuda", seed=1)
    for tensor, values in zip((*weights, *others), (*fresh[0], *fresh[1]), strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)
    assert captured[0] != first[0]


def functions(x):
    """Each takes `x` as a matrix, and gives results with a row for each of its rows."""
    target = torch.ones(len(x), dtype=torch.long, device=x.device)
    angles = random((1, 128), FP32, x.device).expand(len(x), -1)

    def rotated(x):
        heads = x.unflatten(1, (-1, 128))[None].transpose(1, 2)
        return kernels.rope(heads, heads[:, :1], angles, angles)[0][0].transpose(0, 1)

    return [
        kernels.rms_norm,
        lambda x: kernels.add_layer_norm(x, x)[0],
        kernels.swiglu,
        lambda x: kernels.geglu(x, x),
        lambda x: kernels.cross_entropy(x, target, reduction="none"),
        rotated,
    ]


def assert_last_rows_are_right(x):
    small = x[-2:].clone()
    for on_all, on_two in zip(functions(x), functions(small), strict=True):
        got, want = [], []
        for function, source, found in ((on_all, x, got), (on_two, small, want)):
            leaf = source.detach().requires_grad_()
            out = function(leaf)
            found += [
                out[-2:].clone(),
                torch.autograd.grad(out, leaf, out.detach())[0][-2:].clone(),
            ]
            del out
        torch.testing.assert_close(got, want)
    for block in (None, (2, 128)):
        got, want = (kernels.fp8_quantise(each, block) for each in (x, small))
        assert torch.equal(got[0][-2:].float(), want[0].float())
        assert torch.equal(got[1][-1], want[1][-1])


def test_rows_that_lie_beyond_2_to_the_31_elements(kernel_device):
    # Only the pages that are written take memory on the host.
    x = torch.empty_strided((4, 256), (2**30, 1), dtype=BF16, device=kernel_device)
    assert_last_rows_are_right(x.copy_(random(x.shape, BF16, kernel_device)))


@pytest.mark.gpu
def test_tensors_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("it needs 30 GiB on the GPU")
    assert_last_rows_are_right(torch.randn(2**19 + 2, 4096, dtype=BF16, device="cuda"))
    x, head = (torch.randn(n, 64, dtype=BF16, device="cuda") for n in (17000, 128256))
    target = torch.randint(128256, (17000,), device="cuda")
    whole, chunked = (
        step(partial(kernels.linear_cross_entropy, chunk_tokens=size), (x, head), (target,))
        for size in (17000, None)
    )
    for own, true in zip(whole, chunked, strict=True):
        assert_near(own, true.double(), roundings=4)


X, TARGET = torch.ones(2, 4), torch.ones(2, dtype=torch.long)
Q = torch.ones(1, 2, 2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.rms_norm(X.double()), "x must be float32, bfloat16 or float16"),
        (lambda: kernels.rms_norm(X, X[0, :3]), r"weight must have the shape \[4\], not \[3\]"),
        (lambda: kernels.add_layer_norm(X, X[:1]), "residual must have the shape"),
        (lambda: kernels.layer_norm(torch.ones(65537)), "widths from 1 to 65536"),
        (lambda: kernels.swiglu(X[:, :3]), "even width"),
        (lambda: kernels.geglu(X, approximate="erf"), "'tanh' or 'none'"),
        (lambda: kernels.cross_entropy(X, X), "class indices"),
        (lambda: kernels.cross_entropy(X, TARGET[:1]), "target must have the shape"),
        (lambda: kernels.cross_entropy(X, TARGET, label_smoothing=2), "from 0 to 1"),
        (lambda: kernels.linear_cross_entropy(X, X.T, TARGET), "weight must have the shape"),
        (lambda: kernels.linear_cross_entropy(X, X.half(), TARGET), "or use autocast"),
        (lambda: kernels.linear_cross_entropy(X, X, TARGET, reduction="none"), "'mean' or 'sum'"),
        (lambda: kernels.linear_cross_entropy(X, X, TARGET, chunk_tokens=0), "at least 1"),
        (lambda: kernels.rope(Q, Q, X[:1], X[:1]), r"cos must have the shape \[2, 4\]"),
        (lambda: kernels.rope(Q, Q, X[:, :3], X[:, :3]), "even width"),
        (lambda: kernels.rope(Q, Q, X.clone().requires_grad_(), X), "no gradient for cos"),
        (lambda: kernels.fp8_quantise(X, (1, 2, 2)), "two sides"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_they_compile_for_hopper_within_their_budgets_and_refuse_the_cpu():
    code = """
import torch, pytest
from unittest.mock import patch
from orchestrator import kernels
from orchestrator.workloads.kernels import fp8_linear, tiles
from scripts.kernel_resources import compile_for_hopper, leaf, report

loss = lambda: kernels.cross_entropy(leaf(64, 50304), torch.zeros(64).long(), reduction="none")
with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
    kernels.swiglu(torch.ones(2))
# Between them, these have every kernel.
cases = ("gpt2 norm", "gpt2 gelu", "gpt2 loss", "rope", "fp8 by token", "adamw", "1b attention")
cases += ("fp8 swiglu",)
rows = [row for case in cases for row in report(case)]
rows += compile_for_hopper("cross_entropy", loss)
assert len({row.kernel for row in rows}) == 19
# ptxas may put two words aside to fit one more program.
# Under its limit of registers, the keys' kernel spills nothing with Triton 3.6, and 14 with 3.9.
most = lambda row: 64 if row.kernel == "attention_keys" else 8
assert not [row for row in rows if row.stack_bytes > most(row)]
# It loads all through the copy engine.
assert [row.kernel for row in rows if not row.wide] == ["attention_forward"]
# The loop is there, and holds three rows of x and of both gradients ahead.
assert next(row for row in rows if row.kernel == "norm_backward").shared_bytes >= 3 * 1024 * 10
resident = {(row.case, row.kernel): row.resident for row in rows}
assert resident["gpt2 norm", "norm_backward"] >= tiles.norm_backward(768, 10).resident
assert resident["gpt2 gelu", "activation_backward"] >= tiles.elementwise_with_sums(3072).resident
# ptxas 12 may garble an FP8 transpose that shares its casts, which take pairs, with the rows.
tile, wide = tiles.transposing(), leaf(16, 16, dtype=torch.float32).detach()
with patch("scripts.kernel_resources._describe", lambda _, binary: binary.asm["ptx"]):
    cast = lambda: fp8_linear._cast([wide], wide.max(), fp8_linear.FORWARD, True, True)
    (ptx,) = compile_for_hopper("cast", cast)
assert ptx.count("cvt.rn.satfinite.e4m3x2") == tile.rows * tile.columns // (32 * tile.warps)
"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=without_interpreter(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_a_number_may_be_given_as_a_tensor(kernel_device):
    x, target = torch.randn(4, 8, device=kernel_device), torch.arange(4, device=kernel_device)
    loss = {"ignore_index": 1, "label_smoothing": 0.25}
    for function, args, numbers in [
        (kernels.rms_norm, [x], {"eps": 0.5}),
        (kernels.cross_entropy, [x, target], loss),
        (kernels.linear_cross_entropy, [x, x, target], loss | {"chunk_tokens": 2}),
    ]:
        tensors = {name: torch.tensor(number) for name, number in numbers.items()}
        assert torch.equal(function(*args, **tensors), function(*args, **numbers))
