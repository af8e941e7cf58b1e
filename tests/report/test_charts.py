"""The charts of each kind of result, and how the page looks on a phone and in the dark."""

import json

import pytest

from orchestrator.results.burn_in import BurnInWindow, RankWindow
from orchestrator.results.files import to_json
from orchestrator.results.warnings import warning

from ..stored import (
    CPU_RUN,
    GPU_RUN,
    around,
    emulated,
    launches,
    planned,
    printed,
    save,
    with_warnings,
)
from .pages import IN_CHROMIUM, cards, column, named_traces, traces, words

pytestmark = IN_CHROMIUM
# The texts of charts that are cut off by the plot's edge, or that cover one another.
BADLY_PLACED = """() => [...document.querySelectorAll(".plot")].flatMap((plot) => {
  const frame = plot.getBoundingClientRect();
  const all = "text[class$=title], .legendtext, .annotation-text, [class$=tick] text";
  const texts = [...plot.querySelectorAll(all)].filter((one) => one.textContent.trim())
    .map((one) => [one.textContent, one.getBoundingClientRect()]);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return texts.filter(([, box], at) => box.left < frame.left - 1 || box.right > frame.right + 1
    || box.top < frame.top - 2 || box.bottom > frame.bottom + 2
    || texts.slice(0, at).some(([, other]) => overlap(box, other)))
    .map(([text]) => `${plot.parentNode.id}: ${text}`);
})"""


def script(load_ms):
    parts = {"data_wait_ms": load_ms, "forward_ms": 5.0, "backward_ms": 8.0, "other_ms": 1.0}
    own = {"step_ms_mean": load_ms + 14, "bound_by": "input" if load_ms > 5 else "compute"}
    words = f"script=train script_args=[--load,{load_ms:g}]"
    return planned(words, summary=parts | own, global_batch_size=1)


def generating(batch, ttft_ms, tpot_ms):
    summary = {"ttft_ms": around(ttft_ms), "tpot_ms": around(tpot_ms), "tpot_ms_p99": 2 * tpot_ms}
    return planned(f"model=llama3-8b phase=generate batch_size={batch}", around(900), summary)


def pairs(slow_ms):
    """Two nodes of two GPUs, where 1 GB takes 10 ms within a node."""
    words = "collective=all_reduce collective.span=pairs world_size=4 sizes=[1GB]"
    fault = {"hosts": ["a", "b"], "text": "the link is slow"}
    (record,) = planned(words, global_batch_size=1, summary={"faults": [[fault]]})
    times = [{1: 10, 2: 40}, {0: 10, 3: slow_ms}, {3: 20, 0: 40}, {2: 20, 1: slow_ms}]
    record["ranks"] = [
        record["ranks"][0] | {"rank": rank, "host": "ab"[rank // 2], "pair_ms": own}
        for rank, own in enumerate(times)
    ]
    return [record]


def burning(run, medians_ms):
    """Saves a case whose first try was killed, and whose file ends in a torn line."""
    (record,) = planned("model=gpt2 duration_s=40")
    slow = warning("burn_in_slowdown", "From 20 s, steps were slow.")
    lines = []
    for at, ms in [(0, 1.0), *enumerate(medians_ms)]:
        times = {
            "mean_ms": ms,
            "median_ms": ms,
            "longest_ms": ms + 5,
            "work_ms": None,
            "probe_ms": 1,
        }
        rank = RankWindow(host="a", changed=False, min_sm_clock_mhz=2000 - int(ms), **times)
        window = BurnInWindow(start_s=10 * at, end_s=10 * at + 10, steps=9, ranks=[rank])
        lines.append(to_json(window))
    (run / "burn_in").mkdir(parents=True)
    (run / f"burn_in/gpt2_{record['id'][:8]}.0.jsonl").write_text("\n".join([*lines, '{"sta']))
    return [with_warnings(record, slow)]


def powered(batch, ms, watts):
    joules = watts * ms / 1e3
    summary = {"energy_j": around(joules), "power_w": watts, "tokens_per_j": batch * 1024 / joules}
    return planned(f"model=gpt2-large batch_size={batch}", around(ms), summary)


@pytest.fixture
def new_kinds(tmp_path):
    run, strips = tmp_path / "run", {"0": "FFBBB--O..", "1": ".FFBBB--O."}
    loads = {"expert_load": 1.8, "expert_rank_load": 1.25}
    return save(
        run,
        *(script(1.0), script(20.0), generating(1, 30, 7), generating(8, 200, 7.01), pairs(100)),
        planned("model=mixtral-8x7b model.layers=2", summary=loads),
        emulated("world_size=8 network=h100_ib400", 200.0, summary={"forecast_timeline": strips}),
        burning(run, [100.0, 100.0, 130.0, 131.0]),
        *(powered(8, 100, 500), powered(16, 150, 600)),
        planned("model=gpt2-large batch_size=1", summary={"no_energy": "it was too short"}),
    )


def test_each_new_kind_of_result_has_its_chart(report, new_kinds):
    page = report(new_kinds)

    def drawn(chart, key="x"):
        return {name: own[key] for name, own in named_traces(page, chart).items()}

    assert drawn("step-parts") == {
        "input": [1, 20], "forward": [5, 5], "backward": [8, 8], "other": [1, 1],
        "whole step": [15, 34],
    }  # fmt: skip
    generation = drawn("generation")
    assert generation["first token"] == pytest.approx([30, 200])
    assert generation["later token"] == pytest.approx([7, 7.01])
    (card,) = (own for own in cards(page) if "generate" in own)
    assert "LOWEST TTFT eager batch_size=1 30.00 ms" in card and "LOWEST TPOT: NO WINNER" in card
    assert drawn("experts") == {"busiest expert": [1.8], "busiest rank's experts": [1.25]}

    assert drawn("timeline", "base")["exposed communication"] == [100, 120]
    assert drawn("timeline")["backward"] == [60, 60] and "Not measured" in words(page, "#timeline")

    assert traces(page, "links")[0]["z"] == [[None, 10], [10, None]]
    assert "The slowest is between a and b, at 10.0 GB/s" in words(page, "#links")
    page.select_option("#links select", index=1)
    assert traces(page, "links")[0]["z"] == [[None, 50], [50, None]]
    assert traces(page, "links")[0]["x"] == ["rank 2", "rank 3"]
    assert "a and b: the link is slow" in words(page, "#failures")

    assert drawn("burn-in", "y") == {
        "median step": [100, 100, 130, 131], "longest step": [105, 105, 135, 136],
        "lowest SM clock": [1900, 1900, 1870, 1869],
    }  # fmt: skip
    assert "4 windows in 40 s. From 20 s, steps were slow." in words(page, "#burn-in")

    assert drawn("energy")["energy"] == pytest.approx([50, 90])
    assert "no reading: it was too short" in words(page, "#energy")
    (card,) = (own for own in cards(page) if "gpt2-large" in own)
    # The larger batch takes more for a step, and less for a token.
    assert "LEAST ENERGY eager batch_size=16 182.0 tokens/J 90.00 J per step, at 600.0 W" in card
    assert "163.8" in column(page, "Tokens/J")
    assert "50.05 J per step at 500.0 W, 163.8 tokens/J" in printed(powered(8, 100, 500)[:1])


def test_links_that_were_not_tested_are_named(report, tmp_path):
    (devices,) = planned("collective=device_copy", global_batch_size=1, summary={"faults": [[]]})
    devices["ranks"] = [devices["ranks"][0] | {"rank": n, "host": "ab"[n]} for n in range(2)]
    missed = [pairs(100)[0] | {"status": "timeout", "ranks": [], "summary": {}}]
    page = report(save(tmp_path / "run", [devices], missed))
    assert "INCOMPLETE: the links of a, b were not tested" in words(page, "#failures")


def test_a_real_burn_in_is_drawn(report, product):
    run = product.run("collective=all_reduce", "sizes=[1024]", "world_size=2", "duration_s=2")
    (file,) = (run.out / "burn_in").iterdir()
    ends = [json.loads(line)["end_s"] for line in file.read_text().splitlines()]
    assert traces(report(run.out), "burn-in")[0]["x"] == ends


@pytest.mark.parametrize("width", [420, 1280])
def test_no_text_of_a_chart_is_cut_off_or_covered(report, new_kinds, width):
    page = report(new_kinds, CPU_RUN, GPU_RUN, width=width)
    assert page.locator("section.chart").count() == 16
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(BADLY_PLACED) == []


@pytest.mark.parametrize("width", [420, 700, 1101, 1280])
def test_the_time_is_in_sight_beside_long_names_of_runs(report, tmp_path, width):
    deep = save(tmp_path / ("experiments_" * 15) / "run", launches([1]))
    page = report(deep, CPU_RUN, GPU_RUN, width=width)
    assert any("experiments_" * 15 in name for name in column(page, "Run"))
    time = page.locator("#table th:has(:text-is('Time'))").bounding_box()
    frame = page.locator(".scroll:has(#table)").bounding_box()
    assert time["x"] + time["width"] <= frame["x"] + frame["width"]


def test_the_page_and_its_charts_follow_the_theme(report, tmp_path):
    def brightness(selector, name):
        colour = page.eval_on_selector(selector, f"one => getComputedStyle(one).{name}")
        return sum(map(int, colour[4:-1].split(","))) / 3

    parts = {"forward_ms": 30.0, "backward_ms": 60.0}
    page = report(save(tmp_path / "run", launches([100], summary=parts)))
    for theme in ("dark", "light"):
        with page.expect_console_message(lambda said: said.text.startswith("Drawn after")):
            page.emulate_media(color_scheme=theme)
        behind = [brightness(own, "backgroundColor") for own in ("section", ".main-svg")]
        inks = [".xtick text", "#time-breakdown .scatterlayer .point"]
        before = [brightness("h2", "color"), *(brightness(own, "fill") for own in inks)]
        dark, light = (behind, before) if theme == "dark" else (before, behind)
        assert max(dark) < 50 and min(light) > 200


def test_a_name_stands_below_its_menu_only_if_the_menu_cuts_it_off(report, tmp_path):
    name = "i" * 130
    run = save(tmp_path / "run", *(launches([1], workload=name, seed=seed) for seed in (0, 1)))
    assert report(run).locator("#ranks .chosen").is_hidden()
    assert words(report(run, width=420), "#ranks .chosen") == f"{name} eager seed=0"
