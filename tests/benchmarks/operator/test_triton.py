"""The triton variant of each operator, and what is reported of a kernel that was interpreted."""

import pytest
from msgspec.structs import asdict

from orchestrator.benchmarks.operator.plan import plan_operator
from orchestrator.plan.request import read_config

from ...cases import machine
from ...product import MODELS
from .test_catalogue import NAMES, assert_ok, phases, small

# NumPy warns of overflows that the interpreted kernels mean to have.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
WITH_TRITON = [name for name in NAMES if "triton" in read_config([f"op={name}"], []).op.variants]


@pytest.mark.parametrize("name", WITH_TRITON)
def test_it_passes_the_gate_and_is_timed_only_on_a_gpu(measure, kernel_device, name):
    spec, words = small(name)
    own = [variant for variant in spec.variants if variant.startswith("triton")]
    words += f" dtypes=[bf16] phase={phases(spec)[-1]} variants=[eager,{','.join(own)}]"
    results = measure(words, kernel_device)
    assert_ok(results)
    assert results["eager"].summary.step_ms_median > 0 and not results["eager"].interpreted
    for result in map(results.get, own):
        assert result.check["error"] in result.check["errors"].values()
        assert result.interpreted == (kernel_device == "cpu")
        if result.interpreted:
            assert set(asdict(result.summary).values()) == {None} and not result.ranks[0].step_ms
        else:
            assert result.summary.speedup > 0
            assert "same_kernels" not in [notice.code for notice in result.notices]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("op=rms_norm shapes=[[1,65537]]", "widths up to 65536"),
        ("op=swiglu shapes=[[8]] dtypes=[float64]", "float32, bfloat16 and float16"),
        ("op=fp8_quant shapes=[[4,8,8]] op.tile=[2,4,4]", "2-D tiles"),
    ],
)
def test_what_it_does_not_take_is_skipped(measure, kernel_device, words, reason):
    result = measure(f"{words} variants=[eager,triton]", kernel_device)["triton"]
    assert result.status == "skipped" and reason in result.reason


@pytest.mark.parametrize(
    ("words", "on", "reason"),
    [
        ("", machine(0), "needs a GPU, or TRITON_INTERPRET=1"),
        ("env.TRITON_INTERPRET=0", machine(0, interprets_triton=True), "needs a GPU"),
        ("", machine(1, versions={"triton": None}), "pip install triton"),
        ("env.TRITON_INTERPRET=1", machine(0), None),
    ],
)
def test_where_it_can_run(words, on, reason):
    config = read_config(f"op=rms_norm shapes=8x8 variants=[eager,triton] {words}".split(), [])
    (group,) = plan_operator(config, on)[1].groups
    assert ("triton" in group.variants) == (reason is None)
    assert reason is None or reason in group.skipped["triton"]


def test_your_own_interpreted_kernel_is_checked_and_never_timed(product):
    words = ("op=file", f"op.path={MODELS / 'interpreted.py'}:make", "shapes=[[100]]", "steps=3")
    run = product.run(*words, "replicates=2", "env.TRITON_INTERPRET=1")
    torch, right, wrong = run.records[:3]
    assert (torch["status"], right["status"], wrong["status"]) == ("ok", "ok", "incorrect")
    assert torch["summary"]["step_ms_median"] > 0 and right["interpreted"]
    assert set(right["summary"].values()) == {None}
    assert "correct; not timed" in run.stdout
