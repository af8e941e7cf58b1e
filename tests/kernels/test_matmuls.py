"""Tuned matmuls. On the CPU, an algorithm that counts its calls stands in for cuBLAS's."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily

from orchestrator import kernels
from orchestrator.workloads.kernels import matmuls
from orchestrator.workloads.kernels.cublaslt import Library, Matmul

HALF = torch.bfloat16


def normal(*shape, dtype=HALF, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def exact(a, b, term=0):
    return a.double() @ b.double() + term


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@pytest.fixture
def taken(monkeypatch):
    """The matmuls that did not go to torch."""
    products = []

    def algorithm(product):
        products.append(product)
        a, b, out, bias, adds = product
        out.copy_(exact(a, b, out if adds else 0 if bias is None else bias))

    def choose(product, torchs):
        torchs(product)
        bias = 0 if product.bias is None else product.bias
        assert error(product.out, exact(product.a, product.b, bias)) < 4e-3
        return algorithm

    monkeypatch.setattr(matmuls, "LEAST_FLOPS", 2 * 16 * 24 * 32)
    torch.manual_seed(0)
    with matmuls.Tuner(choose).installed("cpu"):
        yield products


def test_a_linear_layer_and_its_backward_are_taken(taken):
    x, weight, bias = (normal(*size).requires_grad_() for size in ((2, 8, 24), (32, 24), (32,)))
    out, d_out = F.linear(x, weight, bias), normal(2, 8, 32)
    out.backward(d_out)
    assert [product.bias is None for product in taken] == [False, True, True]
    assert error(out, exact(x, weight.T, bias)) < 4e-3
    assert error(x.grad, exact(d_out, weight)) < 4e-3
    assert error(weight.grad, exact(d_out.flatten(0, 1).T, x.flatten(0, 1))) < 4e-3


def test_a_sum_is_never_raced_but_takes_what_is_known(taken):
    a, b, out = normal(16, 24), normal(24, 32), normal(16, 32)
    want = exact(a, b, out)
    assert error(torch.addmm(out, a, b, out=out), want) < 4e-3 and not taken
    assert torch.mm(a, b, out=out) is out
    assert error(torch.addmm(out, a, b, out=out), 2 * exact(a, b)) < 4e-3
    assert [product.adds for product in taken] == [False, True]


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.mm(a[:15], b),
        lambda a, b: torch.mm(a.float(), b.float()),
        lambda a, b: torch.mm(a.repeat(1, 2)[:, ::2], b),
        lambda a, b: torch.mm(a[:1].expand(16, 24), b),
        lambda a, b: torch.mm(a.repeat(1, 2)[:, 1:25], b),
        lambda a, b: torch.mm(a, b, out=a.new_empty(0)),
        lambda a, b: torch.mm(a, b, out=a.new_empty(32, 16).T),
        lambda a, b: torch.addmm(b[:16], a, b),
        lambda a, b: torch.addmm(b[0, :1], a, b),
        lambda a, b: torch.addmm(b.repeat(1, 2)[0, ::2], a, b),
        lambda a, b: torch.addmm(b[0], a, b, alpha=2),
        lambda a, b: torch.addmm(b[0], a, b, beta=0),
    ],
)
def test_all_else_is_left_to_torch(call, monkeypatch):
    monkeypatch.setattr(matmuls, "LEAST_FLOPS", 2 * 16 * 24 * 32)
    a, b, tuner = normal(16, 24), normal(24, 32), matmuls.Tuner(lambda *_: None)
    with tuner.installed("cpu"):
        got = call(a, b)
    assert torch.equal(got, call(a, b)) and not tuner.chosen


@pytest.mark.parametrize("other", [(32, 32, HALF), (24, 32, torch.float16)])
def test_torch_still_refuses_what_it_would(other, request):
    a, b = normal(16, 24), normal(*other[:2], dtype=other[2])
    with pytest.raises(RuntimeError) as plain:
        a @ b
    request.getfixturevalue("taken")
    with pytest.raises(RuntimeError, match=re.escape(str(plain.value))):
        a @ b


def test_an_output_that_is_also_an_input_is_left_to_torch(taken):
    a, b = normal(32, 32), normal(32, 32)
    torch.mm(a, b, out=a)
    torch.addmm(a[0], b, b, out=a)
    assert not taken


def test_the_compilers_own_trials_are_left_to_torch(taken):
    a, b, trials = normal(16, 24).requires_grad_(), normal(24, 32), []
    c = a.detach()

    def compiler(graph, _):
        with unset_fake_temporarily():
            trials.append(c @ b)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler)
    torch.compile(lambda a, b: a @ b, backend=backend)(a, b).backward(normal(16, 32))
    assert len(trials) == 2
    assert [product.out.shape for product in taken] == [(16, 32), (16, 24)]


def test_each_shape_is_raced_once_until_learning_ends(monkeypatch):
    monkeypatch.setattr(matmuls, "LEAST_FLOPS", 1)
    monkeypatch.setattr(matmuls, "MOST_SHAPES", 2)
    raced = []
    tuner, b = matmuls.Tuner(lambda product, _: raced.append(len(product.a))), normal(8, 8)
    with tuner.installed("cpu"):
        for rows, tuner.learns in ((2, True), (2, True), (3, False), (4, True), (5, True)):
            assert (normal(rows, 8) @ b).shape == (rows, 8)
    tuner.chosen.clear()
    normal(6, 8) @ b
    assert raced == [2, 4]


@pytest.mark.parametrize(
    ("proposals", "winner"),
    [
        ({"greedy": (0.90, 1.02), "frugal": (0.98, 0.95), "slow": (1.5, 1.5)}, "frugal"),
        ({"greedy": (0.90, 1.02), "alike": (1.0, 0.998)}, None),
        ({"a": (1.0, 0.97), "b": (1.0, 0.96), "c": (1.0, 0.98)}, "b"),
        ({}, None),
    ],
)
def test_the_time_that_counts_is_that_at_a_settled_clock(monkeypatch, proposals, winner):
    """Each algorithm has the ms of a call in a burst, and those after 50 ms of its own."""
    ms = proposals | {"torch": (1.0, 1.0)}

    def race(algorithms, product, calls, untimed=0):
        return [ms[name][untimed * ms[name][0] > 50] for name in algorithms]

    monkeypatch.setattr(matmuls, "_race", race)
    library = SimpleNamespace(algorithms=lambda _: list(proposals))
    assert matmuls.fastest(library, None, "torch") == winner


def test_a_program_that_asks_for_tuning_runs_on_the_cpu_too():
    a, b = normal(16, 24), normal(24, 32)
    with kernels.tuned_matmuls():
        got = a @ b
    assert torch.equal(got, a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.float16])
@pytest.mark.parametrize("form", ["plain", "bias", "adds", "wide", "wide adds"])
def test_every_algorithm_gives_the_product(dtype, form):
    def matrix(rows, columns, transposed, dtype=dtype):
        if transposed:
            return matrix(columns, rows, False).T
        return normal(rows, columns + 8, dtype=dtype, device="cuda")[:, :columns]

    with Library() as library:
        # The last shape makes cuBLAS split the sum, which needs a workspace.
        for m, k, n in ((1000, 264, 520), (776, 1024, 1001), (256, 16384, 128)):
            for turned in ((False, False), (False, True), (True, False), (True, True)):
                a, b = matrix(m, k, turned[0]), matrix(k, n, turned[1])
                out = matrix(m, n, False, torch.float32 if "wide" in form else dtype)
                bias = normal(n, dtype=dtype, device="cuda") if form == "bias" else None
                algorithms = library.algorithms(Matmul(a, b, out, bias))
                assert algorithms
                for algorithm in algorithms:
                    bias = None if bias is None else 10 * torch.randn_like(bias)
                    out.normal_(std=10) if "adds" in form else out.fill_(torch.nan)
                    want = exact(a, b, out if "adds" in form else 0 if bias is None else bias)
                    algorithm(Matmul(a, b, out, bias, "adds" in form))
                    assert error(out, want) < (1e-4 if "wide" in form else 3e-3)


@pytest.mark.gpu
def test_a_tuned_product_can_be_compiled_and_captured(monkeypatch):
    # Any algorithm is then good enough to take the place of torch's.
    monkeypatch.setattr(matmuls, "GAIN", -1)
    x, weight, bias = (normal(*size, device="cuda") for size in ((8192, 768), (3072, 768), (3072,)))
    graph = torch.cuda.CUDAGraph()
    with matmuls.tuning() as tuner:
        compiled = torch.compile(F.linear)(x, weight, bias)
        assert error(compiled, exact(x, weight.T, bias)) < 3e-3 and len(tuner.chosen) == 1
        with torch.cuda.graph(graph):
            known, new = F.linear(x, weight, bias), F.linear(x, weight)
        assert len(tuner.chosen) == 1
    x.normal_()
    graph.replay()
    assert error(known, exact(x, weight.T, bias)) < 3e-3 > error(new, exact(x, weight.T))
