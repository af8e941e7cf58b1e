"""Who wins, why, and under which name."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.benchmarks.cases import PlannedCase
from orchestrator.benchmarks.causes import why_larger, why_slower
from orchestrator.benchmarks.labels import labels
from orchestrator.benchmarks.registry import cases_of, kind_of
from orchestrator.benchmarks.standings import standing
from orchestrator.compare.gate import along_an_axis
from orchestrator.config.sources import options

from ..cases import machine, plan
from ..stored import around, command, decoded, launches, planned, printed, save

MIB = 2**20
times = st.lists(st.floats(0, 0.6).map(lambda x: 100 * math.exp(x)), min_size=1, max_size=4)


def case_of(words, ms=100, **summary):
    return cases_of(decoded(planned(f"model=gpt2 {words}", around(ms), summary)))[0]


@settings(max_examples=60)
@given(st.lists(times, min_size=2, max_size=4))
def test_the_table_has_a_winner_exactly_if_compare_calls_all_others_slower(sweep):
    records = [record for seed, own in enumerate(sweep) for record in launches(own, seed=seed)]
    cases = cases_of(decoded(records))
    found = standing(cases, "time")
    means = [sum(map(math.log, own)) / len(own) for own in sweep]
    assert means[found.leader.case.seed] == pytest.approx(min(means))
    rows = along_an_axis(cases, "seed", str(found.leader.case.seed), None).rows
    assert set(found.tied) == {row.pair.new for row in rows if row.changes[0].verdict != "slower"}
    assert ("Fastest no winner" in printed(records)) == bool(found.tied)


def test_steps_of_scripts_compare_by_the_samples_that_were_counted():
    def script(batch, ms):
        words, rate = f"script=train script_args=[{batch}]", [batch * 1e3 / t for t in around(ms)]
        records = planned(words, around(ms), {"samples_per_s": rate}, global_batch_size=1)
        return [own | {"case": own["case"] | {"global_batch_size": None}} for own in records]

    cases = cases_of(decoded([*script(8, 100), *script(16, 150)]))
    (time, _) = along_an_axis(cases, "script_args", None, None).rows[0].changes
    assert (time.verdict, time.factor) == ("faster", pytest.approx(0.75))


def test_fsdp_is_slower_for_its_collectives_and_the_default_behind_them(tmp_path, capsys):
    def job(strategy, ms, collectives):
        summary = {"exposed_ms": ms - 98.0, "compute_ms": 98.0, "collectives": collectives}
        words = f"model=gpt2 strategy={strategy} world_size=2 grad_accum=8 breakdown=true"
        return planned(words, around(ms), summary)

    sharded = {"all_gather": {"count": 40, "bytes": 9 * MIB}}
    sharded["reduce_scatter"] = {"count": 24, "bytes": 6 * MIB}
    jobs = job("ddp", 100, {"all_reduce": {"count": 1, "bytes": MIB}}), job("fsdp", 300, sharded)
    why = (
        "The largest measured cause is exposed communication: 202.0 ms against 2.000 ms per step, "
        "and the whole gap is 200.0 ms. A step has 64 collectives of 15 MiB in all against 1 "
        "collective of 1 MiB in all. Settings: strategy=fsdp against ddp, "
        "strategy.sync_each_micro_batch=true against false."
    )
    run = save(tmp_path, *jobs)
    assert why in " ".join(printed([*jobs[0], *jobs[1]]).split())
    for form in ("text", "markdown"):
        said = command(capsys, "compare", run, "along=strategy", f"format={form}")
        assert why in said.words.replace("\\", "")
    found = json.loads(command(capsys, "compare", run, "along=strategy", "--json").out)
    assert found["cases"][0]["time"]["why"] == f"New against base: {why}"
    command(capsys, "report", run)
    assert why in (run / "report.html").read_text()


PARTS = {"forward_ms": 30.0, "backward_ms": 60.0, "optimizer_ms": 10.0}


@pytest.mark.parametrize(
    ("slow", "parts", "fast", "said"),
    [
        ("checkpointing=full", PARTS | {"backward_ms": 110.0}, PARTS,
         "recomputation: compute takes 140.0 ms against 90.00 ms per step, and the whole gap is "
         "50.00 ms. Settings: checkpointing=full against none."),
        ("checkpointing=full executor=triton", PARTS | {"backward_ms": 110.0}, PARTS,
         "recomputation: backward takes 110.0 ms against 60.00 ms"),
        ("precision=fp32", PARTS, PARTS, "precision: compute takes 140.0 ms against 90.00 ms"),
        ("precision=fp32 executor=triton", PARTS, PARTS, "cause is compute: 140.0 ms against"),
        ("optimizer=muon", PARTS | {"optimizer_ms": 55.0}, PARTS, "the optimizer: 55.00 ms"),
        ("optimizer=muon", PARTS | {"optimizer_ms": 90.0}, PARTS, "reduce to a gap of 50.00 ms"),
        ("model.fresh_batches=true", {"data_wait_ms": 45.0}, {}, "input wait: 45.00 ms against 0"),
        ("executor=triton", {"gpu_busy_share": 0.6}, {"gpu_busy_share": 0.9},
         "host time: 60.00 ms against 10.00 ms per step, and the whole gap is 50.00 ms. "
         "Settings: executor=triton against eager."),
        ("checkpointing=full", {}, {},
         "No measured part of the step explains it. Settings: checkpointing=full against none. "
         "breakdown=true measures"),
    ],
)  # fmt: skip
def test_the_largest_measured_cause(slow, parts, fast, said):
    assert said in why_slower(case_of(slow, 150, **parts), case_of("", **fast))


def test_no_cause_is_made_up():
    assert why_slower(case_of("", 150), case_of("")) is None
    # Without its communication, the rest of a step is not known to be compute.
    slow, fast = (
        case_of(f"strategy={name} world_size=2", ms, gpu_busy_share=1.0)
        for name, ms in (("tp", 150), ("ddp", 100))
    )
    assert why_slower(slow, fast).startswith("No measured part")


def test_a_cause_is_given_for_the_same_samples_and_for_memory():
    small = case_of("batch_size=1", 40, gpu_busy_share=0.25, activation_bytes=MIB)
    large = case_of("batch_size=4", 60, gpu_busy_share=0.8, activation_bytes=4 * MIB)
    assert "host time: 30.00 ms against 3.000 ms for the same number" in why_slower(small, large)
    assert why_larger(large, small) == (
        "The largest measured cause is activations: 4 MiB against 1 MiB. "
        "Settings: batch_size=4 against 1."
    )


def test_a_cast_by_fsdp_is_not_shown_as_fp32():
    job = "model=gpt2 precision=fp32 world_size=2 strategy="
    records = [*planned(f"{job}ddp"), *planned(f"{job}fsdp strategy.param_dtype=bfloat16")]
    text = " ".join(printed(records).split())
    assert "precision=" not in text.partition("device NVIDIA")[0]
    assert "ddp eager fp32" in text and "bfloat16-on-fp32-shards" in text
    assert "These 2 cases differ in precision." in text
    (row,) = along_an_axis(cases_of(decoded(records)), "strategy", None, None).rows
    assert "precision (fp32, bfloat16-on-fp32-shards)" in row.warnings[0]


def test_a_preset_as_it_is_has_no_changes_in_its_name():
    needs_more = ("file", "hf", "timm", "litgpt", "torchbench", "torch")
    for group in ("model", "op", "collective"):
        for name in options(group, []).keys() - needs_more:
            case = plan(f"{group}={name}", machine(gpus=8)).case
            assert PlannedCase(kind_of(case), case).changed == {}, name


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("model=llama3-8b model.layers=32", "llama3-8b eager"),
        ("model=llama3-8b model.kv_heads=null", "llama3-8b model.kv_heads=null eager"),
        ("model=qwen3-8b model.qk_norm=false", "qwen3-8b model.qk_norm=false eager"),
        ("model=gpt2 model.part=mlp", "gpt2 model.part=mlp eager"),
        ("model=gpt2 strategy=fsdp strategy.wrap=block", "gpt2 fsdp eager"),
        ("model=gpt2 strategy=fsdp strategy.cpu_offload=true", "gpt2 fsdp eager +cpu_offload"),
        (
            "model=gpt2 executor=compile executor.mode=max-autotune",
            "gpt2 compile mode=max-autotune",
        ),
    ],
)
def test_the_name_of_a_lone_case(words, name):
    assert labels(cases_of(decoded(planned(words)))) == [name]


def test_a_name_has_each_typed_setting_that_varies_though_another_tells_it_apart():
    sweep = ("seed=1", "seed=2 grad_accum=5 checkpointing=full", "seed=3 grad_accum=2 env.A=b")
    cases = [case_of(f"batch_size=8 {words}") for words in sweep]
    assert labels(cases) == [
        "gpt2 eager grad_accum=1 checkpointing=none",
        "gpt2 eager grad_accum=5 checkpointing=full",
        "gpt2 eager grad_accum=2 checkpointing=none env.A=b",
    ]


@pytest.mark.parametrize(
    ("slow", "fast", "settings"),
    [
        ("executor=cudagraphs", "executor=compile executor.cudagraphs=true",
         "executor=cudagraphs against compile"),
        ("", "executor=compile executor.mode=reduce-overhead",
         "executor=eager against compile, executor.mode=null against reduce-overhead"),
        ("strategy=pp world_size=2 strategy.balance=cost", "strategy=pp world_size=2",
         "strategy.balance=cost against blocks"),
    ],
)  # fmt: skip
def test_the_settings_behind_a_gap_have_their_true_values(slow, fast, settings):
    assert f"Settings: {settings}." in why_slower(case_of(slow, 150), case_of(fast))


def test_twice_the_gpus_are_not_called_quicker_compute():
    def job(ranks, ms, more=""):
        words = f"strategy=ddp world_size={ranks} batch_size=8 {more}"
        return case_of(words, ms, exposed_ms=ms - 100.0, compute_ms=100.0)

    # A GPU takes 125 ms for the samples that took it 100.
    assert why_slower(job(2, 100), job(4, 125)) == (
        "The largest measured cause is the number of GPUs: 2 against 4. Scaling efficiency "
        "between them is 80%."
    )
    assert "cause is exposed communication" in why_slower(job(4, 300), job(2, 100))
    assert "GPUs" not in why_slower(job(2, 100, "device=cpu"), job(4, 125, "device=cpu"))


def test_a_request_is_slower_for_its_prefill_or_its_decoding():
    fast = case_of("phase=generate executor=cudagraphs", 100, ttft_ms=10.0)
    assert why_slower(case_of("phase=generate", 150, ttft_ms=15.0), fast) == (
        "The largest measured cause is decoding: 135.0 ms against 90.00 ms per request, and the "
        "whole gap is 50.00 ms. Settings: executor=eager against cudagraphs."
    )
    assert "the prefill: 55.00 ms" in why_slower(case_of("phase=generate", 150, ttft_ms=55.0), fast)


def test_host_time_that_only_one_side_measured_is_not_called_compute():
    slow, fast = case_of("executor=triton", 150, gpu_busy_share=0.5, **PARTS), case_of("", **PARTS)
    assert "cause is compute or host time: 140.0 ms against 90.00 ms" in why_slower(slow, fast)


@pytest.mark.parametrize("words", ["", "strategy=fsdp emulate=true world_size=8"])
def test_the_table_of_one_case_says_in_one_row_why_it_has_no_energy(words):
    parts = PARTS | {"compute_ms": 100.0, "no_energy": "other processes used the GPU"}
    lines = printed(planned(f"model=gpt2 {words}", summary=parts)).splitlines()
    assert "energy      - (other processes used the GPU)" in lines
