"""An executor's loss and gradients are compared with eager's."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.model.check import ROUNDINGS, SavedSteps, TensorSample, compare

from ...product import MODELS


def test_each_kind_of_fault_is_found_on_real_ranks(product):
    own = MODELS / "executed.py"
    words = ("model=file", f"model.path={own}", "executor=file", f"executor.path={own}:execute")
    words += ("strategy=fsdp", "lr=0.01", "warmup=3", "steps=2")
    run = product.run("-m", *words, "seed=7,0,1,2,3,4,6,8,9,5")
    right, gradient, loss, stale, random, hungry, frozen = map(run.by_seed.get, range(7))
    assert run.status == 1 and (right["status"], right["check"]["error"]) == ("ok", 0)
    assert right["check"]["steps"] == 4
    patched, wrapped, unseeded = map(run.by_seed.get, range(7, 10))
    assert (wrapped["status"], wrapped["check"]["error"]) == ("ok", 0)
    assert {r["status"] for r in (gradient, loss, stale, frozen, patched)} == {"incorrect"}
    # One of two ranks is 4% off, and their gradients are averaged.
    assert "the gradient of blocks.0" in gradient["reason"]
    assert gradient["reason"] in " ".join(run.stdout.split())
    assert gradient["check"]["error"] == pytest.approx(0.02, rel=0.01)
    assert "the loss of step 1" in loss["reason"] and "the loss of step" in stale["reason"]
    assert "blocks.0" in frozen["reason"] and "is missing" in frozen["reason"]
    for record, cause in (
        (random, "draws random numbers"),
        (hungry, "A smaller batch"),
        (unseeded, "two eager runs differ"),
    ):
        assert (record["status"], record["check"]) == ("ok", None)
        assert record["summary"]["step_ms_mean"] > 0
        assert [text for text in record["warnings"] if "not checked" in text and cause in text]


def saved(losses=(), is_output=False, **tensors):
    samples = {
        name: TensorSample(t.double(), t.norm().item(), t.numel(), is_output)
        for name, t in tensors.items()
    }
    return SavedSteps([torch.tensor(loss) for loss in losses], samples)


def failures(got, expected, *wobbles, dtype="bfloat16", scaled=False):
    findings = compare(got, expected, wobbles, ROUNDINGS[dtype], scaled)
    return [finding.name for finding in findings if finding.excess > 1]


@given(st.floats(-20, 20), st.floats(0, 0.2))
def test_the_verdict_on_a_gradient_does_not_depend_on_its_scale(power, error):
    true = torch.linspace(-1, 2, 100, dtype=torch.float64) * 10**power
    found = failures(saved(w=true * (1 + error)), saved(w=true))
    assert abs(error - 0.05) < 1e-6 or found == ["w"] * (error > 0.05)


def test_a_model_that_rounding_moves_far_gets_that_much_room():
    true = torch.ones(10)
    got, expected = saved(w=true * 1.3), saved(w=true)
    assert failures(got, expected, saved(w=true * 1.07)) == ["w"]
    assert failures(got, expected, saved(w=true * 1.08)) == []


def test_noise_in_a_gradient_that_is_zero_is_no_fault():
    usual = {"a": torch.ones(4), "b": torch.ones(4)}
    expected = saved(**usual, bias=torch.full((4,), 1e-9))
    assert failures(saved(**usual, bias=torch.full((4,), -1e-5)), expected) == []
    assert failures(saved(**usual, bias=torch.full((4,), 1e-2)), expected) == ["bias"]


def test_what_is_not_finite_is_wrong_unless_a_loss_scale_explains_it():
    got = saved([5.0, math.nan], w=torch.tensor([1, math.inf]))
    expected = saved([5.0, 4.0], w=torch.ones(2))
    assert failures(got, expected) == ["w", "the loss of step 2"]
    assert failures(got, expected, dtype="float16", scaled=True) == []


def test_an_output_may_be_missing_only_where_a_loss_stands_for_it():
    tensors = {"logits": torch.ones(4)}
    assert failures(saved(), saved(is_output=True, **tensors)) == ["logits"]
    assert failures(saved([1.0]), saved([1.0], is_output=True, **tensors)) == []
    assert failures(saved([1.0]), saved([1.0], **tensors)) == ["logits"]


def test_a_loss_may_drift_by_a_tenth_of_its_progress():
    expected = saved([10.0, 8.0])
    assert failures(saved([10.0, 8.29]), expected) == []
    assert failures(saved([10.0, 8.31]), expected) == ["the loss of step 2"]
