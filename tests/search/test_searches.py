"""Searches, on made-up scores and on real workers."""

import json
import shlex
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.search.best import Candidate, Score, explore
from orchestrator.search.verdict import find_largest

from ..cases import plan
from ..product import HUGE_PAGES, MODELS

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
