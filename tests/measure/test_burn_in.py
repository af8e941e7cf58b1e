"""duration_s: windows that are saved as they end, and what they show."""

import json
import pickle

import pytest

from orchestrator import RequestError
from orchestrator.results.burn_in import BurnInWatch, BurnInWindow, RankWindow

from ..cases import plan
from ..product import PROBES, wait_until
from ..stored import codes_of

WORDS = (*PROBES, "+strategy=ddp", "world_size=2", "warmup=1", "steps=2")


def windows_in(out):
    files = list(out.glob("burn_in/*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_a_slowdown_that_starts_half_way_is_reported_with_its_time_and_rank(product, device):
    # Steps of at least 0.1 s, so it starts no sooner than 4 s into the burn-in.
    probe = {"base_seconds": 0.1, "rank": 1, "action": "pause", "seconds": 0.3, "after": 45}
    run = product.run(*WORDS, "duration_s=10", probe=probe, device=device)
    (found,) = (own for own in run.record["warning_codes"] if own["code"] == "burn_in_slowdown")
    assert found["fields"]["rank"] == 1 and 3 < found["fields"]["at_s"] < 9
    windows = windows_in(run.out)
    assert len(windows) == run.summary["burn_in_windows"] and windows[-1]["end_s"] >= 10
    assert len(run.record["ranks"][0]["step_ms"]) == 2 and " left" in run.stderr


def test_a_killed_burn_in_keeps_its_finished_windows(product):
    process = product.start("+collective=all_reduce", "sizes=[1KiB]", "duration_s=40")
    wait_until(lambda: len(windows_in(process.out)) >= 2)
    process.kill()
    product.finish(process)
    wait_until(lambda: not product.processes())
    first, second, *_ = windows_in(process.out)
    assert first["end_s"] == second["start_s"] and not any(own["changed"] for own in first["ranks"])


def test_a_healthy_burn_in_of_each_device_finds_no_changed_result(product, device):
    run = product.run("+collective=device_matmul", "sizes=[64KiB]", "duration_s=1", device=device)
    assert run.summary["burn_in_windows"] and "burn_in_results_changed" not in codes_of(run.record)


def window(number, **of_rank_1):
    usual = {"mean_ms": 100, "median_ms": 100, "longest_ms": 110, "work_ms": None, "probe_ms": 1}
    usual |= {"changed": False, "throttle_reasons": ["power cap"]}
    ranks = [RankWindow(host=f"n{at}", **usual | (of_rank_1 if at == 1 else {})) for at in range(3)]
    return BurnInWindow(start_s=10 * number, end_s=10 * number + 10, steps=100, ranks=ranks)


@pytest.mark.parametrize(
    ("odd", "windows", "expected"),
    [
        ({}, 9, []),
        ({"median_ms": 120, "probe_ms": 1.3}, 1, []),
        ({"median_ms": 120, "probe_ms": 1.3}, 2, [("burn_in_slowdown", 1)]),
        ({"median_ms": 120}, 9, [("burn_in_slowdown", None)]),
        ({"longest_ms": 900}, 1, [("burn_in_stall", None)]),
        ({"throttle_reasons": ["thermal slowdown"]}, 9, [("burn_in_throttled", 1)]),
        ({"ecc_corrected": 3, "ecc_uncorrected": 0}, 1, [("burn_in_ecc_errors", 1)]),
        ({"changed": True}, 1, [("burn_in_results_changed", 1)]),
    ],
)
def test_each_finding_has_its_first_time_and_its_rank(odd, windows, expected):
    watch = BurnInWatch(on_cpu=False)
    for number in range(20):
        watch.add(window(number, **odd if 5 <= number < 5 + windows else {}))
    assert [(own.code, own.fields.get("rank")) for own in watch.findings()] == expected
    assert all(own.fields["at_s"] == 50 for own in watch.findings())


def test_what_is_kept_does_not_grow_with_time():
    def kept(count):
        watch = BurnInWatch(on_cpu=False)
        for number in range(count):
            watch.add(window(number, median_ms=100 + number, changed=True))
        return len(pickle.dumps(watch))

    assert kept(3000) < kept(30) + 20


def test_a_time_limit_that_would_cut_it_short_is_refused():
    with pytest.raises(RequestError, match="would end the burn-in"):
        plan("model=gpt2-tiny duration_s=60 timeout_s=30")
