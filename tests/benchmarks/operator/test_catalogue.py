"""Every operator runs, and its variants pass the gate."""

import importlib.util
import math

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.sources import options
from orchestrator.plan.request import read_config
from orchestrator.workloads.formulas import attended_pairs
from orchestrator.workloads.ops.packages import PACKAGES, package_of
from orchestrator.workloads.ops.quantisation import dequantise, quantise

FILES = options("op", [])
NAMES = [name for name in FILES if name not in ("file", "torch")]
SHAPES = {
    "*": [48, 64], "*, width": [48, 128], "N, C, *": [4, 8, 16, 16], "M, N, K": [32, 48, 64],
    "B, M, N, K": [2, 32, 48, 64], "b, m, k, n": [2, 8, 16, 32], "M, N": [48, 64],
    "tokens, V": [64, 512], "tokens, H, V": [64, 32, 512], "B, H, Sq, Skv, D": [1, 4, 128, 128, 64],
    "B, H, Skv, D": [1, 4, 128, 64], "B, H, S, D": [2, 4, 32, 64], "*, M, N": [200, 384],
    "tokens, V, width": [64, 512, 32], "tokens, in, out": [64, 32, 48],
    "tokens, width, inner": [64, 32, 48], "B, S, E": [2, 32, 128],
}  # fmt: skip


def small(name, extra=""):
    spec = read_config([f"op={name}", *extra.split()], []).op
    return spec, f"op={name} shapes=[{SHAPES[spec.layout.dims]}] {extra}".replace(", ", ",")


def assert_ok(results):
    assert results and {name: (r.status, r.reason) for name, r in results.items()} == dict.fromkeys(
        results, ("ok", None)
    )


def phases(spec):
    no_gradient = not spec.differentiable or spec.name in ("eq", "bitwise_and")
    return ["forward"] if no_gradient else ["inference", "forward", "backward", "forward_backward"]


@pytest.mark.parametrize("name", NAMES)
def test_in_every_phase(measure, device, name):
    spec, words = small(name)
    own = [v for v in spec.variants if package_of(v) not in ("compile", "flex", *PACKAGES)]
    if (name, device) == ("adagrad", "cuda"):
        own.remove("fused")  # Not every supported torch has it.
    for phase in phases(spec):
        results = measure(f"{words} phase={phase} variants=[{','.join(own)}]", device)
        assert_ok(results)
        assert all(len(result.ranks[0].step_ms) == 3 for result in results.values())
        codes = {notice.code for result in results.values() for notice in result.notices}
        assert not codes & {"not_finite", "weak_check", "random"}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("rms_norm", "fp8_quant") else pytest.param(name, marks=pytest.mark.gpu)
        for name in (
            "rms_norm", "fp8_quant", "mm", "swiglu", "linear_cross_entropy", "flex_attention",
            "stacked_add",
        )
    ],
)  # fmt: skip
def test_compiled(measure, name):
    spec, words = small(name)
    variant = "flex" if name == "flex_attention" else "compile"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = measure(
        f"{words} dtypes=[bf16] phase={phases(spec)[-1]} variants=[eager,{variant}]", device
    )
    assert_ok(results)
    assert results[variant].summary.graphs == 1 and results[variant].summary.speedup > 0


WITH_PACKAGES = [
    pytest.param(name, package, marks=[pytest.mark.gpu] * PACKAGES[package].needs_gpu)
    for name in NAMES
    # Not through Hydra, which would slow the collection of every run of the tests.
    for package in yaml.safe_load(FILES[name].read_text()).get("extras", ())
    if package_of(package) != "triton"
]


@pytest.mark.parametrize(("name", "package"), WITH_PACKAGES)
def test_optional_packages(measure, name, package):
    if importlib.util.find_spec(PACKAGES[package].module) is None:
        pytest.skip(f"pip install {PACKAGES[package].distribution}")
    packed = package == "flashinfer" and name.endswith("glu")
    spec, words = small(name, "op.packed=true" * packed)
    no_backward = package == "flashinfer" or name == "margin_ranking_loss"
    phase = "inference" if no_backward else phases(spec)[-1]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = measure(f"{words} phase={phase} variants=[eager,{package}]", device)
    assert_ok(results)
    assert "same_kernels" not in [notice.code for notice in results[package].notices]


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("add", "op.form=inplace"), ("add", "op.form=out dtypes=[int32]"),
        ("mul", "op.operands=scalar"),
        ("mul", "dtypes=[complex64]"), ("eq", "dtypes=[bool]"), ("sum", "op.dim=null"),
        ("max", "op.dim=0"), ("torch", "op.function=special.erfc"), ("torch", "op.function=cosh_"),
        ("mm", "op.second=column_major"), ("einsum", "op.equation=bmk,nk->bmn"),
        ("sdpa", "op.kv_heads=2 op.v_head_dim=32 op.out_dtype=float32"),
        ("sdpa", "op.kv_dtype=float8_e4m3fn op.causal=false"),
        ("decode_attention", "op.varied_lengths=true"), ("rope", "op.kv_heads=1"),
        ("fp8_quant", "op.tile=[32,64] op.scale_order=column_major op.power_of_two=true"),
        ("fp8_dequant", "op.tile=[1,0] op.scale_order=column_major"),
    ],
)  # fmt: skip
def test_arguments(measure, device, name, extra):
    assert_ok(measure(f"{small(name, extra)[1]} variants=[eager]", device))


@pytest.mark.parametrize(
    ("words", "flops", "moved"),
    [
        ("op=mm shapes=[[2,3,5]]", 60, 4 * (10 + 15 + 6)),
        ("op=mm shapes=[[2,3,5]] phase=backward", 120, 4 * (6 + 2 * 25)),
        ("op=addmm shapes=[[2,3,5]]", 6 * 11, 4 * (6 + 10 + 15 + 6)),
        ("op=add shapes=[[10]] op.form=out", 10, 120),
        ("op=add shapes=[[10]] op.form=inplace", 10, 120),
        ("op=add shapes=[[10]] phase=backward", None, None),
        ("op=swiglu shapes=[[10]] phase=forward_backward", None, 8 * 40),
        # Five queries over two keys leave 1 + 2 + 2 + 2 + 2 pairs.
        ("op=sdpa shapes=[[1,1,5,2,8]]", 9 * 4 * 8, 4 * 8 * (5 + 2 + 2 + 5)),
        ("op=sdpa shapes=[[2,1,1,8,8]] op.causal=false op.varied_lengths=true", 10 * 32, 32 * 24),
        ("op=torch op.function=t shapes=[[4,4]]", None, None),
    ],
)
def test_flops_and_bytes(measure, words, flops, moved):
    summary = measure(f"{words} variants=[eager]")["eager"].summary
    assert (summary.flops_per_step, summary.bytes_per_step) == (flops, moved)
    if moved:
        assert summary.gb_per_s == pytest.approx(moved / summary.step_ms_median / 1e6)


@given(st.integers(1, 40), st.integers(1, 40))
def test_causal_pairs_are_those_that_the_mask_leaves(queries, keys):
    assert attended_pairs(queries, keys, True) == torch.ones(queries, keys).tril().sum()


@given(st.tuples(*[st.integers(1, 6)] * 3), st.tuples(*[st.integers(1, 4)] * 3), st.booleans())
def test_each_tile_has_the_scale_of_its_own_largest_value(shape, tile, power_of_two):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values, scales = quantise(x, tile, column_major=True, power_of_two=power_of_two)
    assert scales.mT.is_contiguous()
    for index in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        scale = (
            x[tuple(slice(i * t, i * t + t) for i, t in zip(index, tile, strict=True))].abs().max()
            / 448
        )
        expected = 2.0 ** math.ceil(math.log2(scale)) if power_of_two else scale.item()
        assert scales[tuple(index)].item() == pytest.approx(expected)
    torch.testing.assert_close(
        dequantise(values, scales, tile, torch.float32), x, rtol=2**-4, atol=1e-4
    )


def test_a_dtype_that_the_operator_does_not_take_is_skipped(measure):
    result = measure("op=softmax shapes=[[4,4]] dtypes=[int32] variants=[eager]")["eager"]
    assert result.status == "skipped" and result.summary.step_ms_median is None


def test_twelve_shapes_are_all_really_compiled(measure, device):
    shapes = ",".join(f"[{8 * size}]" for size in range(1, 13))
    groups = measure(f"op=relu shapes=[{shapes}] variants=[compile]", device)
    counts = [
        (g["compile"].summary.graphs, g["compile"].summary.recompiles, g["compile"].warnings)
        for g in groups
    ]
    assert counts == [(1, 0, [])] * 12
    assert groups[0]["compile"].summary.speedup is None, "the reference was not timed"


def test_tf32_does_not_leak_into_the_next_case(measure):
    torch.set_float32_matmul_precision("high")
    measure("op=mm shapes=[[2,2,2]] variants=[eager]")
    assert torch.get_float32_matmul_precision() == "highest"
