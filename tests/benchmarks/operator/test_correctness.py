"""Wrong variants are caught, and honest ones are not."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import orchestrator
from orchestrator import Variant

from ...stored import codes_of


def inputs(device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(256, 512, generator=generator), 1 + torch.randn(512, generator=generator) / 4
    return x.to(device, dtype), w.to(device, dtype)


def norm(x, w):
    return F.rms_norm(x, (512,), w, 1e-5)


def verdict(variant, args, reference=norm, **options):
    frame = orchestrator.bench({"reference": reference, "other": variant}, args, steps=3, **options)
    assert frame["status"][0] == "ok"
    return frame.iloc[1]


def stale_by_address():
    seen = {}
    return lambda x, w: seen.setdefault(x.data_ptr(), norm(x, w))


def honest_at_first():
    calls = []
    return lambda x, w: (calls.append(1), norm(x, w) if len(calls) < 3 else torch.zeros_like(x))[1]


def changes_its_input(x, w):
    return x.copy_(norm(x, w))


def scribbles_afterwards(x, w):
    y = norm(x, w)
    w.data[7] = 0
    return y


def edited(edit):
    def variant(x, w):
        y = norm(x, w).clone()
        edit(y)
        return y

    return variant


WRONG = {
    "stale": (stale_by_address, "fresh inputs"),
    "lazy later": (honest_at_first, "fresh inputs"),
    "unwritten": (lambda: lambda x, w: torch.empty_like(x), "Output 0 is wrong"),
    "in place": (lambda: changes_its_input, "consumes_inputs=True"),
    "scribble": (lambda: scribbles_afterwards, "changes input 1"),
    "few": (
        lambda: edited(lambda y: y[200, 9:12].add_(0.5)),
        "wrong in 3 of 131,072 elements; at [200, ",
    ),
    "nan": (lambda: edited(lambda y: y[3, 4].fill_(torch.nan)), "at [3, 4] it is nan"),
    "two percent": (lambda: edited(lambda y: y.mul_(1.02)), "throughout"),
    "shape": (lambda: lambda x, w: norm(x, w)[:1], "has the shape [1, 512]"),
    "dtype": (lambda: lambda x, w: norm(x, w).half(), "is float16, not bfloat16"),
    "nothing": (lambda: lambda x, w: None, "0 outputs"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_wrong_variants(device, kind):
    make, phrase = WRONG[kind]
    args = inputs(device)
    row = verdict(make(), args)
    assert row["status"] == "incorrect" and phrase in row["reason"], row["reason"]
    assert row.isna()["speedup"] and row.isna()["step_ms_median"]
    assert all(map(torch.equal, args, inputs(device))), "the caller's tensors are untouched"


@pytest.mark.parametrize("phase", ["backward", "forward_backward"])
@pytest.mark.parametrize(
    ("variant", "phrase"),
    [
        (lambda x, w: norm(x, w + (w - w.detach()) * 0.1), "gradient of input 1"),
        (lambda x, w: norm(x, w.detach()), "does not compute the gradient of input 1"),
        (lambda x, w: norm(x, w).detach(), "does not compute the gradient of input 0"),
        (changes_its_input, "changes an input"),
    ],
)
def test_wrong_gradients(device, phase, variant, phrase):
    row = verdict(variant, inputs(device), phase=phase)
    assert row["status"] == "incorrect" and phrase in row["reason"], row["reason"]


def in_float32(x, w):
    return norm(x.float(), w.float()).to(x.dtype)


def as_llama_rounds(x, w):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype) * w


def rounded_at_every_step(x, w):
    return x * (x * x).mean(-1, keepdim=True).add(1e-5).rsqrt() * w


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("variant", [in_float32, as_llama_rounds, rounded_at_every_step])
def test_honest_variants(device, dtype, variant):
    row = verdict(variant, inputs(device, dtype), phase="forward_backward")
    assert row["status"] == "ok", row["reason"]
    assert row["check"]["against"] == "higher precision"
    assert 0 < row["check"]["error"] < row["check"]["limit"] < 0.02


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_tolerance_scales_with_the_values(scale):
    x = inputs("cpu")[0] * scale
    assert verdict(lambda x: x + x + x, (x,), lambda x: 3 * x)["status"] == "ok"
    assert verdict(lambda x: 3.2 * x, (x,), lambda x: 3 * x)["status"] == "incorrect"


def test_low_precision_in_a_float32_case_is_wrong():
    row = verdict(lambda x, w: norm(x.half(), w.half()).float(), inputs("cpu", torch.float32))
    assert row["status"] == "incorrect"


@pytest.mark.parametrize("phase", ["forward", "forward_backward"])
def test_a_declared_consumer_gets_its_inputs_back_before_every_call(device, phase):
    sums = []

    def doubling(x):
        sums.append(x.sum().item())
        return x.mul_(2)

    x = torch.ones(8, device=device)
    row = verdict(Variant(doubling, consumes_inputs=True), (x,), lambda x: 2 * x, phase=phase)
    assert row["status"] == "ok" and len(sums) > 5 and set(sums) == {8, 6}


@pytest.mark.parametrize(
    ("phase", "ranked"), [("forward", False), ("backward", False), ("forward_backward", True)]
)
def test_gradients_in_forward_are_ranked_only_with_backward(phase, ranked):
    row = verdict(Variant(in_float32, gradients_in_forward=True), inputs("cpu"), phase=phase)
    assert row["status"] == "ok" and row.isna()["speedup"] != ranked


def test_what_cannot_be_checked_is_said():
    row = verdict(lambda x: F.dropout(x.clone()), inputs("cpu")[:1], F.dropout)
    assert row["status"] == "ok" and codes_of(row)[0] == "random"
    row = verdict(lambda x: x.log(), inputs("cpu")[:1], torch.log)
    assert row["status"] == "ok" and codes_of(row)[0] == "not_finite"
    assert verdict(lambda x: x.abs().log(), inputs("cpu")[:1], torch.log)["status"] == "incorrect"


def test_integers_are_exact_and_structured_inputs_survive():
    big = torch.arange(2**40, 2**40 + 9).flip(0)
    assert (
        verdict(lambda x: (x.float() + 1).long(), (big,), lambda x: x + 1)["status"] == "incorrect"
    )
    matrix = torch.eye(4) * 3 + 1
    assert verdict(torch.linalg.cholesky, (matrix,), torch.linalg.cholesky)["status"] == "ok"
    strides = []
    verdict(
        lambda x: (strides.append(x.stride()), -x)[1],
        (torch.ones(4, 6)[:1, ::2].expand(4, 3),),
        torch.neg,
    )
    assert set(strides) == {(0, 2)}


def test_a_variant_that_raises_costs_only_its_own_row():
    calls = []

    def flaky(x, w):
        calls.append(1)
        return norm(x, w) if len(calls) < 5 else 1 / 0

    row = verdict(flaky, inputs("cpu"))
    assert row["status"] == "error" and "ZeroDivisionError" in row["reason"]
    with pytest.raises(ZeroDivisionError):
        orchestrator.bench(lambda: 1 / 0, device="cpu")


def random(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def textbook_attention(q, k, v):
    hidden = torch.ones(256, 256, dtype=torch.bool).triu(1)
    return (q @ k.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def textbook_softmax(x):
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("reference", "variant", "shapes"),
    [
        (
            partial(F.scaled_dot_product_attention, is_causal=True),
            textbook_attention,
            [(1, 4, 256, 64)] * 3,
        ),
        (lambda x: x.softmax(-1), textbook_softmax, [(256, 1024)]),
        (torch.sum, lambda x: x.sum(0).sum(), [(64, 64)]),
    ],
)
def test_textbook_forms_in_bfloat16_are_honest(reference, variant, shapes, seed):
    args = [random(*shape, seed=10 * seed + n) for n, shape in enumerate(shapes)]
    row = verdict(variant, args, reference, phase="forward_backward", warmup=1)
    assert row["status"] == "ok", row["reason"]


def test_a_buffer_that_variants_share_hides_nothing(device):
    x = random(64).to(device)
    out = torch.empty_like(x)
    others = {
        "same": lambda x: out.copy_(x + x),
        "wrong": lambda x: out.copy_(3 * x),
        "idle": lambda x: out,
    }
    frame = orchestrator.bench({"reference": lambda x: out.copy_(2 * x), **others}, x, steps=3)
    assert list(frame["status"]) == ["ok", "ok", "incorrect", "incorrect"]


def test_the_weights_of_modules_and_closures(device):
    layer = torch.nn.Linear(8, 8, device=device)
    twin, before = copy.deepcopy(layer), layer.weight.clone()
    variants = {
        "module": layer,
        "closure": lambda x: layer(x),
        "twin": lambda x: twin.bias + x @ twin.weight.T,
        "frozen": lambda x: F.linear(x, layer.weight.detach(), layer.bias),
        "scaled": lambda x: F.linear(x, 2 * twin.weight - twin.weight.detach(), twin.bias),
        "vandal": lambda x: (layer(x), layer.weight.data.mul_(0.5))[0],
    }
    frame = orchestrator.bench(variants, random(4, 8).float().to(device), phase="backward", steps=3)
    assert list(frame["status"]) == ["ok"] * 3 + ["incorrect"] * 3, list(frame["reason"])
    assert torch.equal(layer.weight, before) and layer.weight.grad is None


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, -1e9), (torch.bfloat16, -1e4)])
def test_a_mask_value_does_not_set_the_scale(dtype, fill):
    def scaled(by):
        return lambda x: (x * by).masked_fill(torch.ones(32, 32, dtype=torch.bool).triu(1), fill)

    assert (
        verdict(scaled(0), (random(32, 32, dtype=dtype),), scaled(0.125))["status"] == "incorrect"
    )


def test_what_the_reference_writes_to_its_inputs_is_a_result():
    reference = Variant(lambda x, total: total.add_(x).tanh(), consumes_inputs=True)
    row = verdict(lambda x, total: (total + x).tanh(), (random(8), random(8, seed=1)), reference)
    assert row["status"] == "incorrect" and row["reason"].startswith("Input 1 is wrong")


def test_variants_may_rely_on_the_structure_of_their_inputs():
    lower = random(8, 8, dtype=torch.float32).tril()
    assert verdict(lambda a: a.tril() @ a, (lower,), lambda a: a @ a)["status"] == "ok"
    args = (lower, torch.full((8,), 0.125))
    row = verdict(
        lambda a, p: (a * p).sum(1), args, lambda a, p: (a * p).sum(1) / p.sum(), fixed=[1]
    )
    assert row["status"] == "ok"
    assert verdict(torch.neg, (lower.flatten().unfold(0, 4, 2),), torch.neg)["status"] == "ok"


def test_a_result_that_fresh_inputs_do_not_change_is_said():
    row = verdict(lambda x: x.sum(), (torch.tensor([3, 1, 2]),), torch.sum)
    assert codes_of(row)[0] == "insensitive"


def test_a_bias_in_fp8_is_wrong():
    def to_fp8(by):
        return lambda x: (x * by).to(torch.float8_e4m3fn)

    assert verdict(to_fp8(1.1), (random(4096),), to_fp8(1.0))["status"] == "incorrect"


@pytest.mark.gpu
def test_tf32_is_the_callers_choice_and_gets_its_own_tolerance(monkeypatch):
    a = random(512, 512, dtype=torch.float32).cuda()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    row = verdict(lambda a: (a.double() @ a.double()).float(), (a,), lambda a: a @ a)
    assert (row["status"], row["precision"], row["check"]["against"]) == (
        "ok",
        "tf32",
        "higher precision",
    )
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
