"""`compare BASE NEW`: verdicts, lists, and the exit status."""

import re

import pytest
from markdown_it import MarkdownIt

from orchestrator.results.warnings import warning

from ..stored import HOSTILE, around, failing, launches, with_warnings

GIB = 2**30
NOISY = [100, 80, 125, 90, 110]


def test_each_verdict_and_its_figures(compare):
    new = [around(110), around(90), around(100.5), [1.05 * ms for ms in NOISY]]
    result = compare(
        [launches(around(100), seed=seed) for seed in range(4)],
        [launches(times, seed=seed) for seed, times in enumerate(new)],
    )
    assert result.verdicts() == ["slower", "faster", "same", "can't tell"]
    time = result.cases[0]["time"]
    assert (time["base"], time["new"], time["ratio"]) == pytest.approx((100, 110, 1.1), rel=1e-5)
    # Each side deviates by 0.158%, and t is 2.306 at eight degrees of freedom.
    assert time["interval"] == pytest.approx([1.1 / 1.002309, 1.1 * 1.002309], rel=1e-5)
    assert "100.0 ms 110.0 ms 1.100 1.097-1.103 5 SLOWER" in result.text
    assert result.status == 1 and result.text.endswith("FAILED: 1 case regressed.")


def test_a_finding_that_stands_alone_does_not_survive_a_hundred_cases(compare):
    base, new = [100, 103, 97, 102, 98], [105, 108, 102, 107, 103]
    assert compare([launches(base)], [launches(new)]).verdicts() == ["slower"]
    rest = [launches(base, seed=seed) for seed in range(1, 100)]
    result = compare([launches(base), *rest], [launches(new), *rest])
    assert result.status == 0 and result.verdicts()[0] == "can't tell"
    assert "corrected for 100 comparisons" in result.text


def test_one_replicate_has_no_interval_and_calls_only_a_gross_change(compare):
    result = compare([launches([100])], [launches([108])])
    assert result.status == 0 and result.verdicts() == ["can't tell"]
    assert result.cases[0]["time"]["interval"] is None
    assert "One replicate proves little" in result.text and "replicates=5" in result.markdown
    assert compare([launches([100])], [launches([100])]).verdicts() == ["can't tell"]
    assert compare([launches([100])], [launches([200])]).status == 1
    # The other side's launches tell how far one may lie off.
    assert compare([launches(around(100))], [launches([108])]).verdicts() == ["slower"]


def test_a_second_replicate_does_not_hide_a_gross_change_and_ties_are_not_exact(compare):
    rest = [launches([98, 102], seed=seed) for seed in range(1, 50)]
    result = compare([launches([98, 102]), *rest], [launches([147, 153]), *rest])
    assert result.verdicts()[0] == "slower" and "if the assumed noise holds" in result.text
    ticks = ([launches([ms] * 2, operator=True)] for ms in (0.001216, 0.001248))
    result = compare(*ticks)
    assert result.verdicts() == ["can't tell"]
    assert result.found["outcome"] == "inconclusive" and "1.026 (0.991 to 1.063)" in result.text


def test_failing_in_a_new_way_or_far_more_often_fails(compare):
    def run(*statuses):
        records = launches(around(100))
        for record, status in zip(records, statuses, strict=False):
            record |= {"status": status, "reason": "Why."}
        return [records, launches(around(100), seed=1)]

    for before, after, status in [
        (["timeout"], ["timeout"] * 2, 0),
        (["timeout"], ["timeout"] * 4, 1),
        (["timeout"], ["error"], 1),
        (["oom"] * 5, ["timeout"] * 5, 0),
        (["oom"] * 5, ["incorrect"] * 5, 1),
    ]:
        result = compare(run(*before), run(*after))
        assert result.status == status and re.search(rf"{after[0]}[^.]*: Why", result.text)


def test_a_lost_loss_counts_whatever_the_steps_and_an_unchecked_one_is_named(compare):
    def judged(loss):
        new = launches(around(100), steps=9, summary={"final_loss": loss})
        return compare([launches(around(100))], [new], policy="fail_on: [changed_loss]")

    assert judged(None).status == 1
    assert judged(9.0).status == 0 and "not checked, as steps differs" in judged(9.0).text


def test_a_searchs_probes_are_neither_failing_nor_missing(compare, tmp_path):
    for run in ("run0", "run1"):
        (tmp_path / run).mkdir()
        verdict = '{"schema": 1, "winners": [], "over_limit": [], "notes": []}'
        (tmp_path / run / "search.json").write_text(verdict)
    base = [launches([1], batch_size=32), launches([1], batch_size=40), failing(batch_size=48)]
    new = [base[0], launches([1], batch_size=48), failing(batch_size=56)]
    assert compare(base, new, policy="fail_on: [missing]").status == 0
    assert compare(new, base).found["faults"] == ["1 case newly failing"]


def test_memory_is_exact_on_a_gpu_and_may_start_from_zero(compare):
    def runs(name, *amounts, **case):
        return ([launches([1], summary={name: amount}, **case)] for amount in amounts)

    result = compare(*runs("peak_allocated_bytes", 10 * GIB, 11 * GIB))
    assert result.status == 1 and "10 GiB 11 GiB 1.100 exact 1 LARGER" in result.text
    on_the_host = runs("peak_resident_bytes", 10 * GIB, 11 * GIB, device="cpu")
    assert compare(*on_the_host).verdicts("memory") == ["can't tell"]
    for amounts, verdict, ratio in [
        ((0, GIB), "larger", None),
        ((GIB, 0), "smaller", 0),
        ((0, 0), "same", 1),
        ((512, 1024), "same", 2),
        ((0, 512), "same", None),
    ]:
        (case,) = compare(*runs("extra_device_bytes", *amounts, operator=True)).cases
        assert (case["memory"]["verdict"], case["memory"]["ratio"]) == (verdict, ratio)


def test_compile_times_compare_only_under_the_same_cache(compare):
    def run(seconds, caches):
        return [launches(around(100), summary={"compile_s": seconds, "compile_cache": caches})]

    warm, caches = [3.0, 3.1, 2.9, 3.05], ["cold", *["warm"] * 4]
    result = compare(run([3.0, *warm], "warm"), run([60.0, *warm], caches))
    assert result.status == 0 and result.cases[0]["compile"]["launches"] == [5, 4]
    assert result.verdicts("compile") == ["same"] and "(warm cache)" in result.text
    result = compare(run([30.0, *warm], caches), run([300.0, *warm], caches))
    assert result.status == 1 and "300 s 10.0 - 1 SLOWER (cold cache)" in result.text
    result = compare(run(around(3), "warm"), run(around(60), "cold"))
    assert result.status == 0 and "cache was warm and then cold" in result.text
    assert compare(run(around(30), "cold"), run(around(60), "cold")).status == 1


def test_missing_failing_and_new_cases_are_listed(compare):
    good = [launches(around(100), seed=seed) for seed in range(6)]
    flaky = [*good[3][:4], failing("crashed", "A signal.", seed=3)[0] | {"replicate": 4}]
    skipped = failing("skipped", "No Liger.", seed=2)
    result = compare(
        [*good[:5], failing(seed=7), failing(seed=8)],
        [good[0], failing(seed=1), skipped, flaky, good[5], failing(seed=7), launches([9], seed=8)],
    )
    listed = {
        name: {item["label"].rpartition("=")[2]: item["detail"] for item in result.found[name]}
        for name in ("newly_failing", "missing", "others")
    }
    assert listed == {
        "newly_failing": {"1": "oom: It ran out.", "3": "crashed in 1 of 5 launches: A signal."},
        "missing": {"2": "skipped: No Liger.", "4": "not run"},
        "others": {
            "5": "no counterpart",
            "7": "Base oom: It ran out. New oom: It ran out.",
            "8": "Base oom: It ran out. New ok.",
        },
    }
    assert result.found["faults"] == ["2 cases newly failing"]


@pytest.mark.parametrize(
    ("key", "new", "words"),
    [
        ("cant_tell", launches(NOISY), "can't tell"),
        ("missing", failing("skipped"), "Missing"),
        ("changed_loss", launches(around(100), summary={"final_loss": 4.0}), "from 3.08925 to 4.0"),
        ("changed_loss", launches(around(100), summary={"final_loss": None}), "to not finite"),
        (
            "different_hardware",
            launches(around(100), environment={"device": "NVIDIA H200"}),
            "NVIDIA H100 80GB HBM3 -> NVIDIA H200",
        ),
    ],
)
def test_the_policy_says_what_else_fails(compare, key, new, words):
    steady = launches(around(100), seed=1)
    runs = [launches(around(100)), steady], [new, steady]
    others = {"cant_tell", "missing", "changed_loss", "different_hardware"} - {key}
    result = compare(*runs, policy=f"fail_on: {sorted(others)}")
    assert result.status == 0 and words in result.text
    assert compare(*runs, policy=f"fail_on:\n  {key}: true").status == 1


def test_thresholds_floors_and_quarantine_for_each_case(compare):
    def run(factor):
        shapes = ([8], [64], [512], [4096], [4096, 4096])
        return [launches(around(factor * 0.01), operator=True, shape=shape) for shape in shapes]

    policy = """
    thresholds: {time: 20%}
    cases:
      - {match: {op: LINEAR*}, thresholds: {time: 0.05}}
      - {match: {shape: [8]}, floors: {time: 2 us}}
      - {match: {shape: 64}, quarantine: shares a bus}
      - {match: {shape: [512x*, "512"]}, thresholds: {time: off}}
      - {match: {shape: [4096, 4096]}, thresholds: {time: 15%}}
      - {match: {op: mn}, quarantine: true}
      - {match: {shape: 4096}, quarantine: null}
    """
    result = compare(run(1), run(1.1), policy=policy)
    assert result.verdicts() == ["same", "slower", "slower", "slower", "same"]
    assert [case["regressed"] for case in result.cases] == [False, False, False, True, False]
    assert "(quarantined: shares a bus)" in result.text
    assert result.found["notes"] == ["Rule 6 of the policy matches no case."]


def test_the_environments_differences_are_listed(compare):
    before = launches([1])[0]["environment"]
    after = {
        "versions": before["versions"] | {"torch": "2.14.0"},
        "variables": before["variables"] | {"NCCL_ALGO": "Tree"},
    }
    result = compare([launches(around(100))], [launches(around(100), environment=after)])
    assert [list(one.values()) for one in result.found["differences"]] == [
        ["torch", "2.11.0+cu130", "2.14.0"],
        ["NCCL_ALGO", "-", "Tree"],
    ]


def test_another_model_under_the_same_settings_is_named(compare):
    sides = ([launches(around(100), summary={"parameters": size})] for size in (1000, 2000))
    assert "built another model" in compare(*sides).text


def test_cases_match_across_checkouts_and_step_counts(compare):
    def run(folder, steps, factor):
        return [
            launches(
                around(factor * ms), steps=steps, workload_args={"family": "file", "path": path}
            )
            for ms, path in ((10, f"{folder}/a.py:make"), (20, f"{folder}/b.py:make"))
        ]

    result = compare(
        run("/ci/main", 50, 1), run("/ci/pr", 20, 1.5)[::-1], policy="fail_on: [missing]"
    )
    assert [case["time"]["ratio"] for case in result.cases] == pytest.approx([1.5, 1.5])
    assert result.found["faults"] == ["2 cases regressed"]


def test_runs_of_two_configurations_are_paired_across_them(compare):
    def run(strategy, factor):
        sizes = [{"batch_size": size, "global_batch_size": size} for size in (8, 16)]
        return [launches(around(factor * s["batch_size"]), strategy=strategy, **s) for s in sizes]

    result = compare(run("ddp", 1), run("fsdp", 0.8))
    assert result.status == 0 and result.verdicts() == ["faster"] * 2
    assert "strategy ddp -> fsdp" in result.text
    assert compare(run("ddp", 1), run("fsdp", 0.8), policy="fail_on: [missing]").status == 1


def test_a_gate_that_compares_nothing_fails(compare):
    result = compare([launches(around(100))], [launches(around(100), workload="llama")])
    assert result.status == 1 and "nothing could be compared" in result.text


def test_emulated_and_shared_figures_are_labelled(compare):
    emulated = {"emulation": {"ranks_per_node": 8}, "record": {"emulated": True}}
    runs = (
        [
            launches([1] * 5, summary={"step_ms_mean": None, "compute_ms": around(ms)}, **emulated),
            launches(around(ms), record={"shared_device": True}),
        ]
        for ms in (100, 110)
    )
    result = compare(*runs)
    assert result.verdicts() == ["slower"] * 2
    for page in (result.text, result.markdown):
        assert "(EMULATED)" in page and "(SHARED GPU)" in page and "There is no forecast" in page
    assert "compute 100.0" in result.text


def test_a_warning_of_many_launches_is_one_line(compare):
    new = launches([100] * 3)
    for record, ms in zip(new, (5, 6, 7), strict=True):
        record |= with_warnings(record, warning("drift", f"It drifted by {ms} ms.", late_ms=ms))
    (case,) = compare([launches([100] * 3)], [new]).cases
    (text,) = case["warnings"]
    assert text.startswith("New: It drifted by 5 ms. Seen in 3 of 3 launches")


def test_markdown_keeps_names_as_text_and_fits_a_comment(compare):
    def run(ms):
        warned = {"warnings": [f"**{HOSTILE}** https://example.com"]}
        return [launches([ms], workload=HOSTILE, seed=n, record=warned) for n in range(300)]

    page = compare(run(100), [*run(200)[1:], failing(reason=HOSTILE, workload=HOSTILE)]).markdown
    assert len(page) <= 65_536 and re.search(r"And \d+ more", page)
    html = MarkdownIt("commonmark").enable("table").render(page)
    assert set(re.findall(r"<(\w+)", html)) <= {
        "h3", "p", "code", "strong", "table", "thead", "tbody", "tr", "th", "td", "ul", "li",
        "blockquote",
    }  # fmt: skip
    assert {row.count("<td") for row in html.split("<tr>")[2:]} == {8}
    assert "`a|b` %{x} @me eager seed=1</code>" in html
    assert not re.search("@me|https://", re.sub("<code>.*?</code>", "", html))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["polcy=x"], "Did you mean policy?"),
        (["format=mardown"], "Did you mean markdown?"),
        (["policy=nowhere.yaml"], "nowhere.yaml is not a file"),
        (["along=executor"], "compare takes two results"),
        (["baseline=eager"], "goes with along="),
    ],
)
def test_bad_requests(compare, words, message):
    result = compare([launches([1])], [launches([1])], words=words)
    assert result.status == 2 and message in result.said.err
