"""`compare` gives the released JSON, and a policy file means what it meant."""

import json
from contextlib import chdir
from copy import deepcopy
from pathlib import Path

import pytest

from .support import (
    RUNS,
    assert_as_released,
    changed,
    command,
    copy_run,
    launches,
    records_of,
    released,
    save,
)

H100 = records_of(RUNS["format1-h100.jsonl"])
COMPILED, CAPTURED, TRITON = H100[:3]
SWIGLU = H100[14:18]
COLLECTIVE = next(r for r in records_of(RUNS["sweep"]) if r["case"]["workload"] == "all_reduce")
# A step of 100 ms with 1 GiB, 100 s of compilation, and a loss of 5.
ROUND = changed(
    COMPILED,
    time=100 / COMPILED["summary"]["step_ms_mean"],
    memory=2**30 / COMPILED["summary"]["peak_allocated_bytes"],
    compile=100 / COMPILED["summary"]["compile_s"],
    loss=5 / COMPILED["summary"]["final_loss"],
)
# By 10 ms, 128 MiB, 30 s and 5%.
WORSE = {"time": 1.1, "memory": 1.125, "compile": 1.3, "loss": 1.05}


def ended(records, status):
    return [record | {"status": status, "reason": "It ended so."} for record in records]


def elsewhere(records):
    records = deepcopy(records)
    for record in records:
        record["environment"] |= {"device": "NVIDIA H200", "git_commit": "0" * 40}
        record["environment"]["versions"]["torch"] = "2.14.0"
        record["environment"]["variables"]["NCCL_ALGO"] = "Ring"
    return records


def write_runs():
    """The runs that the released comparisons name."""
    for name in RUNS:
        copy_run(name)
    eager, compiled, liger, triton = SWIGLU
    runs = {
        "base": map(launches, (COMPILED, CAPTURED, TRITON, *SWIGLU)),
        "new": [
            launches(COMPILED, time=1.1, memory=1.05, compile=1.5, loss=1.2),
            launches(CAPTURED, time=0.9, memory=0.9),
            launches(TRITON, time=1.02, noise=0.03),
            launches(eager),
            ended(launches(compiled), "incorrect"),
            ended(launches(liger), "skipped"),
            launches(COLLECTIVE),
        ],
        "five": [launches(COMPILED)],
        "two": [launches(COMPILED, 2, time=1.3)],
        "one": [launches(COMPILED, 1)],
        "one-slower": [launches(COMPILED, 1, time=1.3)],
        "moved": [elsewhere(launches(COMPILED))],
        "triton": [launches(TRITON)],
        "models": map(launches, H100[:4]),
        "variants": [*map(launches, (eager, compiled, liger)), launches(triton, noise=0.01)],
    }
    for name, cases in runs.items():
        save(name, [record for case in cases for record in case])
    Path("defaults.yaml").write_text("{}")
    Path("strict.yaml").write_text(
        "thresholds: {time: 0.1%, compile: off}\n"
        "fail_on: [cant_tell, missing, changed_loss, different_hardware]\n"
        "cases: [{match: {executor: compile}, quarantine: it is noisy}]\n"
    )


def comparison(words):
    said = command(f"compare {words} format=json")
    found = said.json
    found["differences"] = {entry.pop("name"): entry for entry in found["differences"]}
    return {"status": said.status, "json": found}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("runs")):
        write_runs()
        return Path.cwd()


@pytest.mark.parametrize("words", released("comparisons"))
def test_a_comparison_has_the_released_json_and_status_in_every_format(runs, words):
    old = released("comparisons")[words]
    with chdir(runs):
        assert_as_released(old, comparison(words))
        for form in ("", "format=markdown"):
            said = command(f"compare {words} {form}")
            assert said.status == old["status"] and said.out


def test_a_paired_folder_is_judged_by_its_own_policy_unless_another_is_given():
    (copy_run("paired") / "paired-policy.yaml").write_text("fail_on: [cant_tell]")
    Path("defaults.yaml").write_text("{}")
    assert command("compare paired").status == 1
    assert command("compare paired policy=defaults.yaml").status == 0


def gate(policy, new, base=None):
    """Whether the gate passes, which the exit status and the JSON must agree on."""
    save("base", base or launches(ROUND))
    save("new", new)
    Path("policy.yaml").write_text(policy)
    said = command("compare base new policy=policy.yaml --json")
    assert (said.status, said.json["passed"]) in ((0, True), (1, False))
    assert bool(said.json["faults"]) != said.json["passed"]
    return said.json["passed"]


def worse(figure):
    return launches(ROUND, **{figure: WORSE[figure]})


@pytest.mark.parametrize(
    ("figure", "within", "beyond"),
    [
        ("time", 1.015, 1.025),
        ("memory", 1.015, 1.025),
        ("compile", 1.09, 1.11),
        ("loss", 1.009, 1.011),
    ],
)
def test_the_default_thresholds(figure, within, beyond):
    policy = "fail_on: {changed_loss: true}"
    assert gate(policy, launches(ROUND, **{figure: within}))
    assert not gate(policy, launches(ROUND, **{figure: beyond}))


@pytest.mark.parametrize(("figure", "unit"), [("memory", 2**-10), ("compile", 0.01)])
def test_the_default_floors_are_a_mebibyte_and_a_second(figure, unit):
    base = launches(ROUND, **{figure: unit})
    assert gate("{}", launches(ROUND, **{figure: unit * 1.9}), base)
    assert not gate("{}", launches(ROUND, **{figure: unit * 2.1}), base)


@pytest.mark.parametrize(
    ("section", "figure", "below", "above"),
    [
        ("thresholds", "time", "9%", "11%"),
        ("thresholds", "time", "0.09", "0.11"),
        ("thresholds", "time", ".09", "11e-2"),
        ("thresholds", "time", "9.5 %", "'10,5%'"),
        ("thresholds", "time", "0", "off"),
        ("thresholds", "time", "0%", "false"),
        ("thresholds", "time", "'9%'", "No"),
        ("thresholds", "memory", "12%", "13%"),
        ("thresholds", "memory", "0.12", "off"),
        ("thresholds", "compile", "29%", "31%"),
        ("thresholds", "compile", "0.29", "off"),
        ("thresholds", "loss", "4%", "6%"),
        ("thresholds", "loss", "0.04", "off"),
        ("floors", "time", "9e6 ns", "11e6 ns"),
        ("floors", "time", "9000 us", "11000 us"),
        ("floors", "time", "9000 \N{MICRO SIGN}s", "11000 \N{GREEK SMALL LETTER MU}s"),
        ("floors", "time", "9ms", "11 MS"),
        ("floors", "time", "0.009 s", "0.011s"),
        ("floors", "time", "0.00016 min", "0.00017 min"),
        ("floors", "time", "0", "'10,5 ms'"),
        ("floors", "memory", "134000000 B", "135000000 B"),
        ("floors", "memory", "131000 KiB", "132000 KiB"),
        ("floors", "memory", "127 MiB", "129mib"),
        ("floors", "memory", "0.124 GiB", "0.126 GiB"),
        ("floors", "memory", "134000 kB", "135000 KB"),
        ("floors", "memory", "134 MB", "135 MB"),
        ("floors", "memory", "0.134 GB", "0.135 GB"),
        ("floors", "compile", "29 s", "31 s"),
        ("floors", "compile", "0.49 min", "0.51 min"),
        ("floors", "compile", "29000 ms", "31000 ms"),
        ("floors", "compile", "29e6 us", "31e9 ns"),
    ],
)
def test_a_change_fails_the_gate_only_beyond_its_limit(section, figure, below, above):
    policy = f"fail_on: [changed_loss]\n{section}:\n  {figure}: "
    assert not gate(policy + below, worse(figure))
    assert gate(policy + above, worse(figure))


@pytest.mark.parametrize(
    ("key", "new"),
    [
        ("cant_tell", [*launches(ROUND, noise=0.05), *launches(CAPTURED)]),
        ("missing", launches(ROUND)),
        ("missing", [*launches(ROUND), *ended(launches(CAPTURED), "skipped")]),
        ("changed_loss", [*worse("loss"), *launches(CAPTURED)]),
        ("different_hardware", elsewhere([*launches(ROUND), *launches(CAPTURED)])),
    ],
)
def test_what_fail_on_names_fails_the_gate_only_on_request(key, new):
    base = [*launches(ROUND), *launches(CAPTURED)]
    for policy in ("{}", *(f"fail_on: {{{key}: {no}}}" for no in ("false", "no", "Off"))):
        assert gate(policy, new, base)
    for policy in (
        f"fail_on: [{key}]",
        *(f"fail_on: {{{key}: {y}}}" for y in ("true", "yes", "On")),
    ):
        assert not gate(policy, new, base)


MATCHED = {
    "model": ROUND,
    "operator": SWIGLU[3],
    "collective": COLLECTIVE,
    "ddp": records_of(RUNS["sweep"])[0],
    "emulation": next(record for record in records_of(RUNS["sweep"]) if record["emulated"]),
    "tuned": ROUND | {"case": ROUND["case"] | {"env": {"NCCL_ALGO": "Ring"}, "grad_clip": 1.0}},
}


@pytest.mark.parametrize(
    ("case", "key", "hit", "miss"),
    [
        ("model", "model", "gpt2", "gpt"),
        ("model", "model", "GPT*", "gpt?"),
        ("model", "model.layers", "12", "1"),
        ("model", "workload", "[llama*, gpt2]", "[llama*, mm]"),
        ("model", "id", ROUND["id"], CAPTURED["id"]),
        ("model", "strategy", "single", "ddp"),
        ("model", "executor", "[compile, triton]", "eager"),
        ("model", "executor.mode", "default", "max-autotune"),
        ("model", "phase", "train", "forward"),
        ("model", "device", "cuda", "cpu"),
        ("model", "precision", "bf16-mixed", "bf16"),
        ("model", "world_size", "1", "2"),
        ("model", "batch_size", "32", "3"),
        ("model", "global_batch_size", "32", "64"),
        ("model", "seq_len", "1024", "512"),
        ("model", "grad_accum", "1", "2"),
        ("model", "checkpointing", "none", "full"),
        ("model", "optimizer", "adamw", "adam"),
        ("model", "optimizer_impl", "fused", "foreach"),
        ("model", "lr", "1e-4", "1e-3"),
        ("model", "warmup", "49", "50"),
        ("model", "steps", "50", "49"),
        ("model", "seed", "0", "1"),
        ("tuned", "grad_clip", "1", "2"),
        ("tuned", "env.NCCL_ALGO", "ring", "Tree"),
        ("ddp", "strategy.static_graph", "false", "true"),
        ("emulation", "emulate", "true", "false"),
        ("operator", "op", "swiglu", "geglu"),
        ("operator", "op.packed", "false", "true"),
        ("operator", "workload", "*glu", "glu"),
        ("operator", "variant", "triton", "eager"),
        ("operator", "dtype", "bfloat16", "float16"),
        ("operator", "timer", "kernel", "wall"),
        ("operator", "timer.cache", "cold", "hot"),
        ("operator", "shape", "[2048, 8192]", "[2048]"),
        ("operator", "shape", "2048x8192", "8192x2048"),
        ("operator", "shape", "[[1, 1], [2048, '*']]", "[[1, 1], [4096, '*']]"),
        ("collective", "collective", "all_reduce", "all_gather"),
        ("collective", "size", "1 KiB", "64KiB"),
    ],
)
def test_a_rule_applies_to_the_cases_that_it_matches(case, key, hit, miss):
    def passes(value):
        value = f"'{value}'" if value.startswith("*") else value
        policy = f"cases:\n- match:\n    {key}: {value}\n  quarantine: true\n"
        return gate(policy, launches(MATCHED[case], memory=2, time=2), launches(MATCHED[case]))

    assert passes(hit) and not passes(miss)


GPT2 = {"model": "gpt2"}


@pytest.mark.parametrize(
    ("rules", "passes"),
    [
        ([{"match": GPT2, "thresholds": {"time": "20%"}}], True),
        ([{"match": GPT2, "floors": {"time": "20 ms"}}], True),
        ([{"match": GPT2, "thresholds": {"memory": "20%"}}], False),
        ([{"match": GPT2 | {"executor": "eager"}, "quarantine": True}], False),
        ([{"match": GPT2, "quarantine": "it is noisy"}], True),
        ([{"match": GPT2, "quarantine": True}, {"match": GPT2, "quarantine": False}], False),
        ([{"match": GPT2, "thresholds": {"time": share}} for share in (0.2, 0.05)], False),
        ([{"match": GPT2, "thresholds": {"time": share}} for share in (0.05, 0.2)], True),
        ([{"match": GPT2, "thresholds": {figure: 0.2}} for figure in ("time", "memory")], True),
    ],
)
def test_all_rules_of_a_policy_in_json_apply_in_their_order(rules, passes):
    assert gate(json.dumps({"cases": rules}), worse("time")) == passes


@pytest.mark.parametrize("status", ["error", "oom", "crashed", "timeout", "incorrect"])
def test_a_new_failure_fails_the_gate_even_in_quarantine_and_an_old_one_does_not(status):
    base = [*launches(CAPTURED), *launches(ROUND)]
    new = [*base[:-1], *ended(base[-1:], status)]
    assert not gate("cases: [{match: {model: gpt2}, quarantine: true}]", new, base)
    assert gate("{}", new, base=new)


@pytest.mark.parametrize(
    "policy",
    [
        "",
        "[1]",
        "thresholds: {",
        "threshold: {time: 5%}",
        "thresholds: {speed: 5%}",
        "thresholds: {time: 5}",
        "thresholds: {time: 5 ms}",
        "thresholds: {time: -5%}",
        "floors: {time: 5}",
        "floors: {time: 5 MiB}",
        "floors: {loss: 0}",
        "fail_on: {slower: true}",
        "fail_on: {missing: perhaps}",
        "cases: {match: {model: gpt2}}",
        "cases: [{quarantine: true}]",
        "cases: [{match: {model: gpt2}}]",
        "cases: [{match: {modle: gpt2}, quarantine: true}]",
    ],
)
def test_a_bad_policy_is_exit_status_2(policy):
    save("run", launches(ROUND))
    Path("policy.yaml").write_text(policy)
    said = command("compare run run policy=policy.yaml")
    assert said.status == 2 and said.err and not said.out
