"""`compare DIR along=KEY`."""

import pytest

from ..stored import around, launches

COMPILED = {"executor": "compile", "executor_args": {"mode": "default"}}


def compiled(times, seconds=(30.0, 3.0, 3.0, 3.0, 3.0), **case):
    summary = {"compile_s": list(seconds), "compile_cache": ["cold", *["warm"] * 4]}
    return launches(times, summary=summary, **COMPILED, **case)


def test_each_case_meets_its_own_baseline_and_compiling_pays(compare):
    small = {"batch_size": 8, "global_batch_size": 8}
    run = [compiled([80] * 5), compiled(around(26), **small)]
    run += [launches(around(25), **small), launches([100] * 5)]
    result = compare(run, words=["along=executor"])
    assert [case["time"]["ratio"] for case in result.cases] == pytest.approx([0.8, 1.04])
    assert [case["payoff"] for case in result.cases] == [
        "Compiling saves 20.00 ms per step and pays after 1,500 steps (30.0 s, cold cache) or "
        "150 steps (3.00 s, warm cache).",
        "Compiling never pays: a step takes longer.",
    ]
    assert not any(case["warnings"] for case in result.cases)
    # That an option is slower is an answer, and fails only a policy.
    assert result.status == 0 and result.found["passed"] is None
    assert compare(run, words=["along=executor"], policy="{}").status == 1
    backwards = compare(run, words=["along=executor", "baseline=compile"])
    assert backwards.verdicts() == ["faster", "slower"] and "after 1,500 steps" in backwards.text


def test_it_warns_of_another_precision_or_global_batch(compare):
    run = [
        launches(around(100)),
        launches(around(125), strategy="ddp", world_size=2, global_batch_size=64),
        launches(around(70), strategy="fsdp", precision="fp8", strategy_args={"wrap": "block"}),
    ]
    ddp, fsdp = compare(run, words=["along=strategy"]).cases
    assert ddp["warnings"] == [
        "The sides also differ in global_batch_size (32, 64), world_size (1, 2)."
    ]
    assert fsdp["warnings"] == ["The sides also differ in precision (bf16-mixed, fp8)."]
    # Its step is longer, and takes in twice as much.
    assert (ddp["time"]["verdict"], ddp["time"]["ratio"]) == ("faster", pytest.approx(0.625))
    assert (
        ddp["time"]["new"] == pytest.approx(125 / 64, 1e-5)
        and "each sample" in ddp["time"]["remark"]
    )


def test_a_floor_for_a_step_does_not_hide_a_change_for_each_sample(compare):
    base, policy = launches(around(100)), "floors: {time: 60 ms}"
    for rows, step_ms, verdict in ((32, 150, "same"), (64, 400, "slower")):
        run = [base, launches(around(step_ms), strategy="ddp", global_batch_size=rows)]
        assert compare(run, words=["along=strategy"], policy=policy).verdicts() == [verdict]


def test_compiling_gets_no_credit_for_a_precision_and_is_compared_only_with_eager(compare):
    for other in (launches([100] * 5, precision="fp32"), launches([100] * 5, executor="triton")):
        (case,) = compare([other, compiled([80] * 5)], words=["along=executor"]).cases
        assert case["time"]["verdict"] == "faster" and case["payoff"] is None


@pytest.mark.parametrize("switch", ["cudagraphs", "tune_matmuls"])
def test_a_switch_is_compared_with_off_and_compiling_gets_no_credit_for_it(compare, switch):
    on = launches([80] * 5, executor="triton", executor_args={switch: True})
    off = launches([100] * 5, executor="triton")
    for words in ([], ["baseline=false"]):
        result = compare([on, off], words=[f"along=executor.{switch}", *words])
        assert result.verdicts() == ["faster"]
    summary = {"compile_s": [3.0] * 5, "compile_cache": ["warm"] * 5}
    both = launches([80] * 5, summary=summary, executor="compile", executor_args={switch: True})
    (case,) = compare([launches([100] * 5), both], words=["along=executor"]).cases
    assert case["payoff"] is None
    assert case["warnings"] == [f"The sides also differ in executor.{switch} (false, true)."]


def test_the_partner_is_the_one_with_the_nearest_command_and_the_same_model(compare):
    def job(ranks, replicate, ms, path="a.py"):
        words = [f"world_size={ranks}", f"strategy.replicate={replicate}"]
        case = {"world_size": ranks, "workload_args": {"family": "file", "path": path}}
        degrees = {"replicate": replicate, "shard": ranks // replicate}
        return launches([ms], record={"arguments": words}, strategy_args=degrees, **case)

    run = [job(4, 2, 10), job(4, 4, 20), job(8, 4, 30), job(8, 2, 40, "b.py")]
    result = compare(run, words=["along=world_size"])
    assert [case["time"]["base"] for case in result.cases] == [20]


def test_variants_that_were_interleaved_are_compared_launch_by_launch(compare):
    levels = [1.0, 1.3, 0.8, 1.1, 0.9]
    mine = [level * factor for level, factor in zip(levels, around(0.95), strict=True)]
    run = [launches(mine, operator=True, variant="mine"), launches(levels, operator=True)]
    (case,) = compare(run, words=["along=variant"]).cases
    assert (case["time"]["basis"], case["time"]["verdict"]) == ("pairs", "faster")
    another = {"group": {"id": "another", "members": [run[0][0]["id"]]}}
    run[0] = launches(mine, operator=True, variant="mine", record=another)
    assert compare(run, words=["along=variant"]).verdicts() == ["can't tell"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["along=exector"], "Did you mean executor?"),
        (["along=strategy"], "strategy does not vary"),
        (["along=executor", "baseline=egaer"], "Did you mean eager?"),
    ],
)
def test_an_axis_that_is_none(compare, words, message):
    result = compare([launches([1]), compiled([1])], words=words)
    assert result.status == 2 and message in result.said.err
