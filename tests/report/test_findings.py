"""What the report claims, and what it refuses to claim."""

import json
import shutil

from orchestrator.benchmarks.registry import cases_of
from orchestrator.report.page import render_page

from ..stored import (
    CPU_RUN,
    around,
    command,
    decoded,
    emulated,
    failing,
    launches,
    lines_of,
    planned,
    printed,
    save,
)
from .pages import IN_CHROMIUM, cards, column, named_traces, words

pytestmark = IN_CHROMIUM
GIB = 2**30
NETWORK = "world_size=8 network=h100_ib400"


def test_forecast_communication_is_drawn_and_called_a_forecast(report, tmp_path):
    summary = {"forecast_communication_ms": 152.0, "forecast_mfu": 0.412}
    page = report(save(tmp_path / "run", emulated(NETWORK, 140.0, summary=summary)))
    drawn = {name: own["x"] for name, own in named_traces(page, "time-breakdown").items()}
    assert drawn == {
        "forward": [30], "backward": [60], "optimizer": [10], "FORECAST step": [140],
        "FORECAST exposed communication": [40], "FORECAST communication in all": [152],
    }  # fmt: skip
    assert "measured without communication" in words(page, "#time-breakdown")
    assert "inside the parts" not in words(page, "#time-breakdown")
    assert "are measured, and a FORECAST is not." in words(page, "#findings")
    # 8 ranks of 1024 tokens in 0.14 s.
    assert column(page, "FORECAST tokens/s") == ["58,514"]
    assert column(page, "FORECAST MFU") == ["41.2%"]


def test_an_emulation_without_a_network_has_no_forecast(report, tmp_path):
    captured = dict.fromkeys(("forward_ms", "backward_ms", "optimizer_ms"))
    runs = emulated("world_size=8"), emulated("world_size=16", compute_ms=50.0, summary=captured)
    page = report(save(tmp_path / "run", *runs))
    said = "Compute and memory are measured; there is no forecast."
    assert said in words(page, "#findings") and "FORECAST" not in words(page, "main")
    assert named_traces(page, "time-breakdown")["compute, undivided"]["x"] == [None, 50]
    assert "COMPUTE 2 cases 50.00 ms to 100.0 ms per step" in cards(page)[0]
    assert said in " ".join(printed([*runs[0], *runs[1]]).split())


def test_a_name_shows_what_was_changed_from_the_preset(report, tmp_path, capsys):
    cases = [
        planned("model=llama3-8b batch_size=1"),
        planned("model=llama3-8b model.layers=4 batch_size=8"),
        # As from a config file of the user's.
        planned("model=mixtral-8x7b model.layers=1", record={"arguments": ["--config-name=own"]}),
    ]
    page = report(run := save(tmp_path / "run", *cases))
    names = [
        "llama3-8b eager batch_size=1", "llama3-8b model.layers=4 eager batch_size=8",
        "mixtral-8x7b model.layers=1 eager",
    ]  # fmt: skip
    assert column(page, "Case") == page.locator("#ranks option").all_inner_texts() == names
    titles = ["llama3-8b", "llama3-8b model.layers=4", "mixtral-8x7b model.layers=1"]
    assert page.locator("article h3").all_inner_texts() == titles
    command(capsys, "export", run, tmp_path / "run.md")
    texts = (
        (tmp_path / "run.md").read_text(),
        printed(lines_of(run)),
        command(capsys, "compare", run, run).out,
    )
    assert all(name in text for name in names for text in texts)
    assert "mixtral-8x7b model.layers=1," in printed(cases[2])


def test_forecasts_get_the_caveats_of_measurements_and_no_winner_if_they_overlap(report, tmp_path):
    large = "world_size=32 network=h100_ib400"
    cases = [emulated(NETWORK, 120.0), emulated(large, 130.0)]
    (card,) = cards(report(save(tmp_path / "apart", *cases)))
    assert "FASTEST FORECAST fsdp eager world_size=32 252,062 tokens/s Not measured." in card
    assert "Not measured. On network=h100_ib400. It leads the next by over 10%." in card
    assert card.endswith("These 2 cases differ in global batch and number of ranks.")
    (card,) = cards(
        report(save(tmp_path / "close", *cases, emulated(f"{large} precision=bf16", 125.0)))
    )
    assert "FASTEST FORECAST: NO WINNER" in card and "252,062 to 262,144 tokens/s" in card
    assert "The forecasts of these 2 overlap." in card and "differ in precision," in card


def test_each_card_names_its_run_and_says_what_differs_between_runs(report, tmp_path):
    def run(name, commit, ms, gib, **case):
        own = {
            "summary": {"peak_allocated_bytes": gib * GIB},
            "environment": {"git_commit": commit},
        }
        return save(tmp_path / name, launches(around(ms), **own, **case))

    runs = run("main", "a" * 40, 100, 9), run("mine", "b" * 40, 200, 5, executor="triton")
    both, lone = cards(report(*runs, run("third", "a" * 40, 1, 1, workload="other")))
    fastest, leanest = both.split("LEANEST")
    assert "FASTEST eager" in fastest and "In main." in fastest
    assert leanest.startswith(" triton 5 GiB") and "In mine." in leanest
    assert "come from 2 runs, which differ in git commit," in both
    assert lone.startswith("other, in third")


def test_an_interrupted_sweep_says_what_is_missing(report, tmp_path, capsys):
    assert report(CPU_RUN).locator("#incomplete").count() == 0
    run = shutil.copytree(CPU_RUN, tmp_path / "run")
    records, plan = lines_of(run), json.loads((run / "plan.json").read_text())
    kept = list(dict.fromkeys(record["id"] for record in records))[:3]
    lines = [record for record in records if record["id"] in kept]
    page = report(save(run, lines[:-1]))
    count = len(plan["cases"])
    missing = f"{count - 3} of {count} planned cases have no result."
    assert missing in words(page, "#incomplete") and "INCOMPLETE" in words(page, "header p")
    assert "1 case has fewer than the 2 planned launches." in words(page, "#incomplete")
    page.click("#incomplete summary")
    assert len(set(page.inner_text("#incomplete pre").splitlines())) == count - 3
    said = command(capsys, "compare", CPU_RUN, run)
    assert said.status == 0 and f"The new run is incomplete. {missing}" in said.words
    assert "INCONCLUSIVE: the run is incomplete." in said.words


def test_a_failed_launch_is_a_failure_and_a_hang_shows_its_stack_and_log(report, tmp_path):
    flaky = launches([10, 10], executor="triton")
    flaky[1] |= {"status": "crashed", "reason": "A signal."}
    (hung,) = failing("timeout", "It hung.", executor="compile")
    hung["failed_rank"], hung["ranks"][0]["stack"] = 0, ['File "/a/b/mine.py", line 7 in forward']
    run = save(
        tmp_path / "run", flaky, [hung], launches(around(100)), launches(around(200), seed=1)
    )
    (run / "logs").mkdir()
    (run / "logs/rank0.log").write_text("A secret.")
    page = report(run)
    assert words(page, "header p").endswith("2 ok, 1 crashed, 1 timeout.")
    assert column(page, "Status") == ["crashed in 1 of 2 launches", "timeout", "ok", "ok"]
    assert "FASTEST eager seed=0" in cards(page)[0] and "1 case is not ranked" in cards(page)[0]
    page.click("tr.case:has-text('timeout')")
    for place in ("#failures li:has-text('hung') pre", "tr.detail pre"):
        assert words(page, place) == f"rank 0: b/mine.py:7 in forward Log: {run}/logs/rank0.log"
    assert "crashed in 1 of 2 launches" in printed(lines_of(run))


def test_memory_that_compare_cannot_tell_apart_has_no_winner(report, tmp_path, capsys):
    def case(executor, *mib):
        summary = {"peak_resident_bytes": [own * 2**20 for own in mib]}
        return launches([100] * 3, executor=executor, device="cpu", summary=summary)

    run = save(tmp_path / "run", case("eager", 400, 401, 460), case("triton", 440, 441, 442))
    found = json.loads(command(capsys, "compare", run, "along=executor", "--json").out)
    assert found["cases"][0]["memory"]["verdict"] == "can't tell"
    (card,) = cards(report(run))
    assert "LEANEST: NO WINNER Both cases 442 MiB to 460 MiB" in card
    assert "FASTEST: NO WINNER Both cases 327,680 tokens/s These 2 are the same" in card


def test_comparisons_come_first(report, tmp_path):
    lone = [launches([1], workload=f"model{n}") for n in range(7)]
    variants = [launches([n], operator=True, variant=f"v{n}") for n in (1, 2, 4, 8)]
    assert "FASTEST v1" in cards(report(save(tmp_path / "run", *lone, *variants)))[0]


def test_networks_are_named_by_their_speeds(report, tmp_path, capsys):
    speeds = {10: 400.0, 25: 200.0, 100: 110.0}
    job = "world_size=16 network=h100_ib400 network.inter_gb_per_s="
    run = save(tmp_path / "run", *(emulated(f"{job}{speed}", ms) for speed, ms in speeds.items()))
    page = report(run)
    names = [f"llama3-8b fsdp eager network.inter_gb_per_s={speed} EMULATED" for speed in speeds]
    assert column(page, "Case") == names
    why = "forecast cause is exposed communication: 100.0 ms against 10.00 ms per step"
    assert why in cards(page)[0] and "network.inter_gb_per_s=25 against 100" in cards(page)[0]
    said = command(capsys, "compare", run, "along=network")
    assert said.words.startswith("base network.inter_gb_per_s=10 in ")


def test_the_same_cases_on_two_devices_are_told_apart(report, tmp_path):
    devices = {"a": "NVIDIA H100", "b": "NVIDIA H200"}
    page = report(
        *(save(tmp_path / n, launches([1], environment={"device": d})) for n, d in devices.items())
    )
    assert column(page, "Device") == list(devices.values())
    menu = page.locator("#ranks option").all_inner_texts()
    assert menu == [f"gpt2 eager on {device}" for device in devices.values()]
    for text in ("h200", "device=H200", "-device=*100"):
        page.fill("#filter", text)
        assert column(page, "Run") == ["b"]
    page.fill("#filter", "")
    page.select_option("#device", "NVIDIA H100")
    assert column(page, "Run") == ["a"]


def test_the_filter_means_what_its_words_say(report, tmp_path):
    cases = [
        launches([1], batch_size=1, executor="triton"),
        launches([2], batch_size=10, record={"warnings": ["Hot."]}),
        launches([3], operator=True, variant="triton"),
        launches([4], operator=True, variant="triton_fp32"),
    ]
    page = report(save(tmp_path / "run", *cases))
    for text, times in {
        "executor=triton": "1", "warning": "2", "triton": "13", "-triton": "24", "trit": "134",
        "batch_size=1": "1", "batch_size=1,10": "12", "variant=triton*": "34", "lr=1e-4": "12",
        "kind=operator -variant=*32": "3", "variant=": "34", "nothing=1": "", "[(": "",
    }.items():  # fmt: skip
        page.fill("#filter", text)
        found = column(page, "Time") if page.locator("tr.case").count() else []
        assert "".join(cell[0] for cell in found) == times, text


def test_the_roofline_names_each_operator_and_dtype_and_what_it_leaves_out(report, tmp_path):
    def case(name, dtype, tflops=1.0):
        rates = {"tflops_per_s": tflops, "gb_per_s": 100.0}
        return launches([1], operator=True, workload=name, dtype=dtype, summary=rates)

    cases = [case(name, dtype) for name in ("one", "two") for dtype in ("float16", "bfloat16")]
    page = report(save(tmp_path / "run", *cases, case("copy", "float16", None)))
    drawn = {k: own for k, own in named_traces(page, "roofline").items() if "peak" not in k}
    assert [(name.split()[0], name.split()[-2]) for name in drawn] == [
        ("one", "float16"), ("one", "bfloat16"), ("two", "float16"), ("two", "bfloat16"),
    ]  # fmt: skip
    assert len({(own["marker"]["color"], own["marker"]["symbol"]) for own in drawn.values()}) == 4
    assert "one " in words(page, "#roofline .heading") and "two " in words(
        page, "#roofline .heading"
    )
    assert "Left out, for lack of FLOPs or bytes: copy" in words(page, "#roofline")


def test_image_and_text_models_each_have_their_throughput(report, tmp_path):
    (images,) = planned("model=resnet50", summary={"tokens_per_s": None, "samples_per_s": 1280.0})
    page = report(save(tmp_path / "run", [images], launches([100])))
    assert column(page, "Samples/s") == ["1,280", "-"]
    assert column(page, "Tokens/s") == ["-", "327,680"]
    assert "1,280" in printed(lines_of(tmp_path / "run"))


def test_ranks_that_shared_a_gpu_have_no_fastest(report, tmp_path):
    shared = {"record": {"shared_device": True}, "world_size": 2}
    jobs = (launches(around(ms), strategy=name, **shared) for name, ms in (("ddp", 1), ("fsdp", 9)))
    (card,) = cards(page := report(save(tmp_path / "run", *jobs)))
    assert "FASTEST" not in card and "LEANEST" in card and "shared one GPU" in card
    assert "say nothing about a real job's speed" in words(page, "#trade-off .caption")


def test_a_variant_that_alone_has_every_shape_is_no_winner(report, tmp_path):
    sizes = (("eager", 1), ("eager", 2), ("mine", 2))
    cases = (launches([1], operator=True, variant=name, shape=[n]) for name, n in sizes)
    (card,) = cards(report(save(tmp_path / "run", *cases)))
    assert "TIME eager 1.000 ms Not ranked, for lack of some shapes: mine." in card
    assert "FASTEST" not in card and "LEANEST" not in card


def test_the_page_names_the_runs_that_it_leaves_out():
    page = render_page([cases_of(decoded(launches([1])), "runs/a")], empty=["runs/<b>"])
    assert "1 run has no results, and is left out: runs/&lt;b&gt;." in page
    assert "1 ok. INCOMPLETE." in page


def test_a_search_has_the_winner_that_the_search_found(report, tmp_path):
    lucky, best = launches([50], batch_size=8), launches(around(100))
    run = save(tmp_path / "run", lucky, best)
    winner = {"title": "best", "id": best[0]["id"], "finding": "It won.", "arguments": []}
    verdict = {"schema": 1, "winners": [winner], "over_limit": [], "notes": []}
    (run / "search.json").write_text(json.dumps(verdict))
    assert cards(report(run)) == ["gpt2 SEARCH: BEST eager batch_size=32 It won."]
