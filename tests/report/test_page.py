"""The report, in a real Chromium."""

import shlex

import pytest

from ..stored import CPU_RUN, GPU_RUN, HOSTILE, around, failing, launches, lines_of, save
from .pages import IN_CHROMIUM, cards, column, traces

pytestmark = IN_CHROMIUM
CHARTS = [
    "trade-off", "scaling", "ranks", "time-breakdown", "memory-breakdown", "graphs", "latency",
    "roofline", "bandwidth", "trend",
]  # fmt: skip
MARKS = ".plot :is(.scatterlayer .point, .barlayer .point, .heatmaplayer image)"


def test_real_runs_get_every_chart(report, tmp_path):
    later = [record | {"started_at": "2099-01-01T00:00:00+00:00"} for record in lines_of(GPU_RUN)]
    later[0]["summary"]["step_ms_mean"] *= 1.25
    page = report(save(tmp_path / "later", later), CPU_RUN, GPU_RUN)
    sections = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
    assert sections == ["findings", "cases", *CHARTS, "runs"]
    page.select_option("#ranks select", page.inner_text("#ranks option:has-text('uneven')"))
    heat = traces(page, "ranks")[0]["z"]
    assert min(heat[1]) > 30 and "Rank 1 is a straggler" in page.inner_text("#ranks")
    assert "no data" in page.inner_text("#failures") and "straggler" in page.inner_text("#warnings")
    assert traces(page, "trend")[0]["y"] == pytest.approx([1, 1.25])
    low, high = page.eval_on_selector("#trend .plot", "plot => plot.layout.yaxis.range")
    assert low <= 0.95 and high >= 1.25
    for chart in CHARTS:
        for view in range(page.locator(f"#{chart} option").count()):
            page.select_option(f"#{chart} select", index=view)
            assert page.locator(f"#{chart} {MARKS}").count(), (chart, view)
        assert page.locator(f"#{chart} {MARKS}").count(), chart
    assert "FORECAST efficiency" in page.text_content("#scaling")


def test_findings_and_scaling_by_hand(report, tmp_path):
    def job(strategy, ranks, ms, gib, **more):
        sizes = {"strategy": strategy, "world_size": ranks, "global_batch_size": 32 * ranks}
        return launches(around(ms), summary={"peak_allocated_bytes": gib * 2**30}, **sizes, **more)

    shared = job("ddp", 8, 1, 1, record={"shared_device": True})
    wrong = job("fsdp", 8, 1, 1, record={"status": "incorrect", "reason": "Wrong."})
    jobs = [job("ddp", 1, 100, 20), job("ddp", 2, 125, 21), job("ddp", 4, 160, 21)]
    page = report(save(tmp_path / "run", *jobs, job("fsdp", 4, 200, 9), shared, wrong))
    first, second = cards(page)
    assert "FASTEST ddp eager world_size=4 819,200 tokens/s 160.0 ms per step. 25.0% ahead" in first
    assert "LEANEST fsdp eager world_size=4 9 GiB" in first and "SHARED GPU" in second
    efficiency = traces(page, "scaling")[2]
    assert efficiency["x"] == [1, 2, 4] and efficiency["y"] == pytest.approx([1, 0.8, 0.625])


def test_the_best_variant_is_so_over_all_shapes(report, tmp_path):
    times = {"eager": (1, 1, 1), "mine": (0.99, 0.99, 10), "good": (1.1, 0.5, 0.227273)}
    cases = (
        launches([ms], operator=True, variant=variant, shape=[2**at])
        for variant, own in times.items()
        for at, ms in enumerate(own)
    )
    card = " ".join(report(save(tmp_path / "run", *cases)).inner_text("article").split())
    assert (
        "FASTEST good 2.00x eager" in card and "over 3 shapes, and the best at 2 of them." in card
    )
    assert "LEANEST: NO WINNER eager, mine, good" in card


def test_the_table_sorts_filters_and_gives_commands(report, tmp_path):
    times = {seed: 0.5 * 1.2 ** (seed * 7 % 60) for seed in range(60)}
    words = ["model=gpt2", "env.A=two words"]
    cases = [launches([ms], seed=seed, record={"arguments": words}) for seed, ms in times.items()]
    page = report(save(tmp_path / "run", failing(seed=99), *cases))

    def seeds():
        return [int(name.rpartition("=")[2]) for name in column(page, "Case")]

    order = sorted(times, key=times.get)
    for expected in (order, order[::-1]):
        page.click("#table th:has-text('Time')")
        assert seeds() == expected[:50]
        page.click("#next")
        assert seeds() == [*expected[50:], 99]
    page.fill("#filter", "GPT2 seed=5* -seed=55")
    assert sorted(seeds()) == [5, 50, 51, 52, 53, 54, 56, 57, 58, 59]
    page.click("tr.case")
    assert shlex.split(page.inner_text("tr.detail code")) == [
        "python",
        "-m",
        "orchestrator",
        *words,
    ]
    page.fill("#filter", "")
    page.select_option("#status", "oom")
    assert seeds() == [99] and page.inner_text("#count") == "1 case"


def test_names_stay_text(report, tmp_path):
    name = f'{HOSTILE} <a href="https://example.com">link</a> <b>bold</b> &lt;'
    record = {"warnings": [name], "arguments": [name]}
    cases = [
        *(launches([ms], workload=name, executor=name + str(ms), record=record) for ms in (1, 2)),
        *(launches([1], operator=True, workload=name, variant=name, shape=[n]) for n in (1, 9)),
        failing(reason=name),
    ]
    page = report(*(save(tmp_path / f"<img src={n}>", *cases) for n in range(2)))
    page.click("tr.case")
    for place in ("#findings h3", "#failures li", "#warnings li", "td.name", "tr.detail code"):
        assert name in page.locator(place).first.text_content()
    for chart in ("trade-off", "latency", "trend"):
        legend = page.locator(f"#{chart} .legendtext").first.text_content()
        assert name.replace(" ", "") in legend.replace(" ", "")
    page.locator("#trade-off .scatterlayer .point").first.hover(force=True)
    assert "<script>alert(1)" in page.text_content("#trade-off .hovertext")
    assert page.locator("main img, main script, main a[*|href], h1 *").count() == 0
