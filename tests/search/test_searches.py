"""Searches, on made-up scores and on real workers."""

import json
import shlex
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.launch.placement import Allocation
from orchestrator.plan.request import read_request
from orchestrator.plan.schedule import plan_points
from orchestrator.results.files import to_plain
from orchestrator.search.best import Candidate, Score, explore
from orchestrator.search.trials import Trials
from orchestrator.search.verdict import find_largest, search

from ..cases import machine, plan
from ..product import HUGE_PAGES, MODELS
from ..stored import decoded, launches

QUICK = ("+model=file", "warmup=0", "steps=1", "phase=inference")


@dataclass
class Attempt:
    fits: bool
    too_large: bool


@given(st.sets(st.integers(1, 5000), min_size=1), st.integers(0, 5000), st.integers(1, 64))
def test_the_largest_is_exact(sizes, most, first):
    sizes = sorted(sizes)
    found = find_largest(sizes, first, lambda n: Attempt(n <= most, n > most))
    assert found == (
        max((n for n in sizes if n <= most), default=None),
        min((n for n in sizes if n > most), default=None),
    )


@given(st.integers(9, 4096), st.sampled_from([1, 2, 4]))
def test_it_takes_few_trials_and_a_crash_on_the_way_is_no_limit(most, unlucky):
    tried = []

    def attempt(n):
        tried.append(n)
        return Attempt(n <= most and n != unlucky, n > most)

    assert find_largest(range(1, 4097), 1, attempt)[0] == most
    assert len(tried) <= 2 * most.bit_length() + 1 and max(tried) <= 2 * most


def test_a_model_that_never_runs_is_given_up():
    tried = []
    found = find_largest(range(1, 99), 1, lambda n: tried.append(n) or Attempt(False, False))
    assert (found, tried) == ((None, 1), [1, 2])


CANDIDATES = [
    Candidate((("strategy", s), ("checkpointing", c), ("executor", e)), 2**power)
    for s in ("ddp", "fsdp")
    for c in ("none", "selective", "full")
    for e in ("eager", "compile")
    for power in range(10)
]


def made_up(candidate):
    """Speed peaks at a batch of 32, which is not the largest that fits."""
    own, rows = dict(candidate.settings), candidate.batch_size
    if rows > {"none": 64, "selective": 128, "full": 256}[own["checkpointing"]]:
        return Score(None, too_large=True)
    if (own["strategy"], own["executor"]) == ("fsdp", "compile"):
        return Score(None)
    speed = rows / (rows + 8) / (1 + rows / 128) * {"eager": 1, "compile": 1.3}[own["executor"]]
    speed *= {"none": 1, "selective": 0.9, "full": 0.75}[own["checkpointing"]]
    return Score(speed * {"ddp": 1, "fsdp": 0.95}[own["strategy"]])


@pytest.mark.parametrize("seed", range(5))
def test_a_quarter_of_the_space_finds_the_best_despite_failures(seed):
    tried = []
    values = explore(CANDIDATES, lambda c: tried.append(c) or made_up(c), 30, seed)
    assert max(values, key=values.get) == max(CANDIDATES, key=lambda c: made_up(c).value or 0)
    assert len(tried) == len(set(tried)) == 30
    for number, candidate in enumerate(tried):
        assert not [c for c in tried[:number] if made_up(c).too_large and candidate.exceeds(c)]
    assert list(explore(CANDIDATES, made_up, 30, seed)) == list(values)


class StoredTrials(Trials):
    """Answers each launch with a stored record, whose time `step_ms(case, replicate)` gives."""

    def __init__(self, words, step_ms):
        request = read_request(f"model=gpt2 {words}".split(), multirun=True)
        allocation = Allocation.of(machine(gpus=8))
        recorder = SimpleNamespace(find=self._record)
        supervisor = SimpleNamespace(allocation=allocation, recorder=recorder)
        super().__init__(request, plan_points(request, allocation), supervisor)
        self._step_ms, self._points = step_ms, {}

    def plan(self, requested, batch_size):
        point = super().plan(requested, batch_size)
        return self._points.setdefault(point.case.id, point)

    def _record(self, case_id, replicate):
        case = self._points[case_id].case
        ms = self._step_ms(case, replicate)
        summary = {"samples_per_s": case.global_batch_size * 1e3 / ms}
        summary |= {"forecast_step_ms": ms, "forecast_tokens_per_s": 1e6 / ms, "compute_ms": ms}
        summary |= {
            "train_tokens": 864e6,
            "forecast_days": ms / 100,
            "forecast_gpu_hours": ms * 1.92,
        }
        own = {"replicate": replicate, "arguments": self._points[case_id].arguments}
        return decoded(launches([ms], summary=summary, record=own, **to_plain(case)))[0]


@pytest.mark.parametrize(
    ("more", "second_ms", "tie"),
    [
        ("", 110, ""),
        # Significant, and yet within the threshold under which compare calls it the same.
        ("", 101, "cannot tell it from 1 other: ddp eager checkpointing=full."),
        ("search.finalists=0", 110, "cannot tell it from 1 other"),
        ("search.finalists=0", 150, ""),
        ("emulate=true world_size=8 network=h200_ib400", 105, "Its forecast overlaps 1 other"),
        ("emulate=true world_size=8 network=h200_ib400", 115, ""),
    ],
)
def test_the_best_is_clear_only_if_it_can_be_told_from_the_others(more, second_ms, tie):
    def step_ms(case, replicate):
        return (100 if case.checkpointing == "none" else second_ms) * (1 + replicate / 1e4)

    fixed = "search=best strategy=ddp executor=eager batch_size=1 checkpointing=full,none"
    (winner,) = search(StoredTrials(f"{fixed} {more}", step_ms))["winners"]
    assert "checkpointing=none" in winner["arguments"] and tie in winner["finding"]
    assert ("No clear winner." in winner["finding"]) == bool(tie)


def test_the_winners_forecast_is_that_of_all_its_new_launches():
    words = "search=best strategy=ddp executor=eager batch_size=1 checkpointing=none"
    words += " emulate=true world_size=8 network=h200_ib400"
    trials = StoredTrials(words, lambda _, replicate: (10, 100, 200, 300)[replicate])
    (winner,) = search(trials)["winners"]
    assert "tokens/s 5,000," in winner["finding"]
    assert "2.00 days for 864.0M tokens, 384 GPU-hours" in winner["finding"]


@pytest.mark.parametrize(("slower", "titles"), [(1.03, ["largest"]), (2, ["largest", "fastest"])])
def test_a_smaller_batch_is_the_fastest_only_if_it_can_be_told_apart(slower, titles):
    def step_ms(case, replicate):
        return 100 * case.batch_size * (slower if case.batch_size == 2 else 1)

    found = search(StoredTrials("search=batch search.max_batch_size=2", step_ms))
    assert [winner["title"] for winner in found["winners"]] == titles


def test_the_largest_batch_under_a_limit(product, device):
    model = f"model.path={MODELS / 'hungry.py'}:hungry"
    product.variables |= HUGE_PAGES
    run = product.run(
        *QUICK, model, "search=batch", "search.memory_limit_gib=1.2", "batch_size=4", device=device
    )
    winner = json.loads((run.out / "search.json").read_text())["winners"][0]
    peak = "peak_resident_bytes" if device == "cpu" else "peak_allocated_bytes"
    peaks = {r["case"]["batch_size"]: r["summary"][peak] for r in run.records}
    (rows,) = (r["case"]["batch_size"] for r in run.records if r["id"] == winner["id"])
    assert run.status == 0 and peaks[rows] <= 1.2 * 2**30 < peaks[rows + 1]
    assert f"largest: batch_size={rows}," in run.stdout and "over the limit" in run.stdout


def test_the_best_is_not_the_largest_and_its_command_gives_the_same_case(product):
    model = f"model.path={MODELS / 'hungry.py'}:moody"
    fixed = ("strategy=single", "executor=eager", "search.max_batch_size=8", "search.finalists=1")
    run = product.run(*QUICK, model, "search=best", "search.objective=samples_per_s", *fixed)
    first = {r["case"]["batch_size"]: r["status"] for r in run.records if r["replicate"] == 0}
    assert run.status == 0 and first == dict.fromkeys([1, 3, 4, 6, 8], "ok") | {2: "error"}
    (command,) = (line for line in run.stdout.splitlines() if "-m orchestrator" in line)
    case = plan(" ".join(shlex.split(command)[3:])).case
    assert case.batch_size == 4 and [r["id"] for r in run.records].count(case.id) == 4
    assert product.resume(run.out, "dry_run=true").stdout == ""
    # Without its verdict, the search retraces its steps through the records.
    (run.out / "search.json").unlink()
    again = product.resume(run.out)
    assert again.stdout == run.stdout and again.records == run.records


def test_a_layout_that_probably_does_not_fit_is_tried_late():
    def order(limit_gib):
        words = (
            "emulate=true world_size=8 network=h100_ib400 search=best strategy=mesh batch_size=64"
        )
        words += " strategy.pipeline=1 strategy.tensor=1 executor=eager checkpointing=none,full"
        trials = StoredTrials(f"{words} search.memory_limit_gib={limit_gib}", lambda *_: 100)
        search(trials)
        return list(dict.fromkeys(own.point.case.checkpointing for own in trials.done.values()))

    assert (order(70), order(20)) == (["none", "full"], ["full", "none"])


def test_trials_that_end_early_do_not_make_the_next_seem_short(monkeypatch):
    trials = StoredTrials("search=best search.budget_s=200 batch_size=1", lambda *_: 100)
    now, stored, ended = [time.monotonic()], trials._record, {}

    def run_tasks(tasks, _):
        (task,) = tasks
        status, seconds = ("oom", 10) if len(ended) < 3 else ("ok", 100)
        ended[task.case.id] = stored(task.case.id, 0).replace(status=status)
        now[0] += seconds

    monkeypatch.setattr("orchestrator.search.trials.run_tasks", run_tasks)
    monkeypatch.setattr(
        "orchestrator.search.trials.time", SimpleNamespace(monotonic=lambda: now[0])
    )
    trials._supervisor.recorder.find = lambda case_id, _: ended.get(case_id)
    *first, last = (trials.plan(trials.request.points[0], batch) for batch in range(1, 6))
    for point in first:
        assert trials.has_time_for([point])
        trials.run(point)
    assert not trials.has_time_for([last])
