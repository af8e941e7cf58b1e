"""Loops as people write them, each with the counts that a reader of the loop would expect."""

import contextlib
import itertools
import queue
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import orchestrator
from orchestrator import torch_internals

from ...product import records_in
from ...stored import codes_of


def sgd(*modules):
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), 1e-3)


@pytest.fixture
def tracked(tmp_path):
    def run(step, steps=12):
        # What an earlier test compiled would keep FLOPs from being counted.
        torch_internals.reset_compiler()
        with orchestrator.track(tmp_path, warmup=3):
            for number in range(steps):
                step(number)
        (record,) = records_in(tmp_path)
        return record["ranks"][0] | {"codes": codes_of(record), "summary": record["summary"]}

    return run


def test_a_gan_has_one_batch_and_two_models(tracked):
    maker, judge = nn.Linear(8, 10), nn.Linear(10, 1)
    making, judging = sgd(maker), sgd(judge)

    def step(_):
        judge(torch.ones(16, 10)).mean().backward()
        fake = maker(torch.ones(16, 8))
        judge(fake.detach()).mean().backward()
        judging.step()
        judge(fake).mean().backward()
        making.step()

    rank = tracked(step)
    assert (rank["samples_per_step"], rank["parameters"]) == (16, 90 + 11)


@pytest.mark.parametrize(("loads", "backwards", "samples"), [(4, 1, 64), (0, 1, None), (1, 4, 16)])
def test_four_calls_are_four_batches_one_or_unknown(tracked, loads, backwards, samples):
    model = nn.Linear(4, 4)
    optimizer, loader = sgd(model), DataLoader(torch.ones(1024, 4), 16)

    def step(_):
        batches = list(itertools.islice(loader, loads)) if loads else [torch.ones(16, 4)]
        losses = [model(batch).mean() for batch in batches * (4 // len(batches))]
        for loss in losses if backwards > 1 else [sum(losses)]:
            loss.backward()
        optimizer.step()

    rank = tracked(step)
    assert rank["samples_per_step"] == samples
    assert ("batches_unknown" in rank["codes"]) == (samples is None)


@pytest.mark.parametrize(("trains_in_eval_mode", "evaluations"), [(False, 1), (True, 0)])
def test_an_evaluation_without_no_grad_is_no_training(tracked, trains_in_eval_mode, evaluations):
    model = nn.Linear(4, 4)
    optimizer, loader = sgd(model), DataLoader(torch.ones(64, 4), 16)

    def step(number):
        for batch in loader if evaluations and number == 8 else ():
            model.eval()(batch)
        model.train(not trains_in_eval_mode)(next(iter(loader))).mean().backward()
        optimizer.step()

    rank = tracked(step)
    assert (rank["samples_per_step"], rank["flops_per_step"]) == (16, 2 * 16 * 32)
    assert rank["pauses"].get("evaluation", {"count": 0})["count"] == evaluations


def test_flops_cover_a_teacher_and_a_head_but_no_optimizer(tracked):
    teacher, student = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.Muon(student.parameters())

    def step(_):
        with torch.no_grad():
            target = teacher(x := torch.ones(2, 4))
        F.mse_loss(F.linear(student(x), student.weight), target).backward()
        optimizer.step()

    rank = tracked(step)
    assert (rank["flops_per_step"], rank["pauses"]) == ((1 + 2 + 3) * 64, {})


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_that_builds_a_graph_counts(tracked):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)

    def step(_):
        model(torch.ones(2, 4)).square().mean().backward(create_graph=True)
        optimizer.step()
        optimizer.zero_grad()

    assert tracked(step)["flops_per_step"] == 2 * 64


@pytest.mark.parametrize("varies", ["length", "depth"])
def test_flops_that_vary_are_said_to(tracked, varies):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)

    def step(number):
        x = model(torch.ones(2, 10 if varies == "length" and number > 3 else 1, 4))
        (x @ x.mT if varies == "depth" and number % 2 else x).mean().backward()
        optimizer.step()

    rank = tracked(step)
    assert "flops_vary" in rank["codes"] and (varies == "depth" or rank["flops_per_step"] == 1280)


@pytest.mark.parametrize("kind", ["jagged", "sparse"])
def test_tensors_without_a_formula_end_nothing(tracked, kind):
    model = nn.Linear(4, 4)
    optimizer = sgd(model)

    def step(_):
        if kind == "sparse":
            output = torch.mm(torch.eye(3).to_sparse(), model(torch.ones(3, 4)))
        else:
            x = torch.nested.nested_tensor(
                [torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged
            )
            output = model(x).values()
        output.mean().backward()
        optimizer.step()

    rank = tracked(step)
    assert len(rank["step_ms"]) == 8 and rank["flops_per_step"] in (None, 2 * 5 * 32)


def test_a_caught_error_a_new_optimizer_and_a_frequent_inference_lose_no_step(tracked):
    model = nn.Linear(4, 4)

    def step(number):
        def closure():
            if number == 6:
                raise MemoryError
            model(torch.ones(2, 4)).mean().backward()

        if number % 5 < 2:
            with torch.no_grad():
                model(torch.ones(2, 4))
        with contextlib.suppress(MemoryError):
            sgd(model).step(closure)

    rank = tracked(step, 30)
    assert (len(rank["step_ms"]), rank["pauses"], rank["samples_per_step"]) == (25, {}, 2)


def test_a_loader_on_another_thread_is_not_a_wait_of_zero(tracked):
    model, batches = nn.Linear(4, 4), queue.Queue()
    optimizer = sgd(model)

    def step(_):
        loader = iter(DataLoader(torch.ones(2, 4), 2))
        threading.Thread(target=lambda: batches.put(next(loader))).start()
        time.sleep(0.01)
        model(batches.get()).mean().backward()
        optimizer.step()

    assert tracked(step)["summary"]["data_wait_ms"] is None


class Force(nn.Linear):
    def forward(self, x):
        force = torch.autograd.grad([F.linear(x, self.weight).sum()], [x], create_graph=True)[0]
        assert force is not None
        return force


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_and_a_clean_exit(tmp_path):
    with pytest.raises(SystemExit), orchestrator.track(tmp_path, warmup=1):
        model = torch.jit.script(Force(4, 4))
        optimizer = sgd(model)
        for _ in range(4):
            model(torch.ones(2, 4, requires_grad=True)).mean().backward()
            optimizer.step()
        sys.exit(0)
    (record,) = records_in(tmp_path)
    assert "unfinished" not in codes_of(record)
