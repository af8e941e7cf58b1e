"""Timelines with known answers, and those that FSDP's streams give."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.emulation.replay import BUBBLE, CONTENTION, Conditions, replay
from orchestrator.benchmarks.model.breakdown import memory_and_traffic
from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.measure import step_trace
from orchestrator.parallel.mesh import emulated_world
from orchestrator.parallel.pipeline_parallel import pass_orders, receive_leads
from orchestrator.results.timeline import Message, Moment, StepPiece, StepTimeline

from ...cases import machine, plan


def conditions(message_ms=10.0, hand_over_ms=0.0, **more):
    return Conditions(lambda _: message_ms, lambda own: own.kind, lambda *_: hand_over_ms, **more)


def alone(*moments, groups=1):
    messages = tuple(Message("all_gather", 2, stride, 0, 1) for stride in range(1, groups + 1))
    return StepTimeline(
        messages, (StepPiece("forward", 0, tuple(Moment(*m) for m in moments)),), {"0": (0,)}
    )


@pytest.mark.parametrize(
    ("beside_ms", "contention", "step_ms"),
    [(0, 0, 16), (4, 0, 16), (30, 0, 36), (30, 0.2, 38), (4, 0.2, 16), (30, 1, 46)],
)
def test_a_collective_is_hidden_by_the_compute_before_its_wait(beside_ms, contention, step_ms):
    timeline = alone((5, 1, 0, (1,)), (beside_ms, 2, None, (1,)), (1, 3, None, ()))
    (rank,) = replay([timeline], conditions(contention=contention))
    assert rank.now == pytest.approx(step_ms) == rank.compute_ms + sum(rank.lost.values())


@pytest.mark.parametrize(("second", "step_ms"), [(0, 20), (1, 10)])
def test_a_group_sends_one_message_at_a_time(second, step_ms):
    timeline = alone((0, 1, 0, (1,)), (0, 2, second, (2,)), (0, 3, None, (1, 2)), groups=2)
    assert replay([timeline], conditions())[0].now == step_ms


def test_a_host_that_is_ahead_starts_a_collective_as_soon_as_its_stream_may():
    timeline = alone((1, 1, None, ()), (20, 2, 0, (1,)), (0, 3, None, (2,)))
    (rank,) = replay([timeline], conditions(contention=0.1))
    assert rank.now == pytest.approx(22) and rank.lost[CONTENTION] == pytest.approx(1)


def pipeline(schedule, ranks, chunks, micro_batches):
    """Forward takes 1 ms on a rank, and backward 2."""
    ms = {"forward": 1, "input_backward": 1, "backward": 1 if schedule == "zero_bubble" else 2}
    orders = pass_orders(schedule, ranks, chunks, micro_batches)
    kinds = sorted(set(orders[0]))
    pieces = tuple(
        StepPiece(p, chunk, (Moment(ms[p] / chunks, 0, None, ()),)) for p, chunk in kinds
    )
    own = {str(rank): tuple(map(kinds.index, order)) for rank, order in enumerate(orders)}
    leads = receive_leads(schedule, ranks, chunks, micro_batches)
    return StepTimeline((), pieces, own, leads=dict(zip(own, leads, strict=True)))


@given(
    st.sampled_from(
        [("gpipe", 1, 1), ("1f1b", 1, 1), ("interleaved_1f1b", 2, 2), ("zero_bubble", 2, 6)]
    ),
    st.integers(2, 6),
    st.integers(2, 4),
)
def test_equal_stages_have_the_bubble_of_the_formula(kind, ranks, rounds):
    schedule, chunks, divisor = kind
    found = replay([pipeline(schedule, ranks, chunks, rounds * ranks)], conditions())
    assert [rank.lost[BUBBLE] for rank in found] == pytest.approx(
        [3 * (ranks - 1) / divisor] * ranks
    )


def test_a_send_is_exposed_unless_the_schedule_asks_for_it_early():
    def added_ms(timeline):
        slow, fast = (replay([timeline], conditions(hand_over_ms=ms))[0].now for ms in (0.1, 0))
        return slow - fast

    early = pipeline("interleaved_1f1b", 4, 2, 32)
    late = early.replace(leads={rank: [0] * len(own) for rank, own in early.leads.items()})
    assert added_ms(pipeline("1f1b", 4, 1, 32)) > 2 * 32 * 0.1
    assert added_ms(late) > added_ms(early) > 0


@pytest.fixture
def streams(monkeypatch, device):
    """On the CPU, torch's streams get the methods of CUDA's, and the host counts as ahead."""
    if device == "cuda":
        return

    def record_event(stream):
        (event := torch.cpu.Event()).record(stream)
        return event

    methods = {
        "record_event": record_event,
        "wait_event": lambda stream, event: event.wait(stream),
        "wait_stream": lambda stream, other: other.record_event().wait(stream),
    }
    for name, method in methods.items():
        monkeypatch.setattr(torch.cpu.Stream, name, method)
    monkeypatch.setattr(step_trace, "CAUGHT_UP_MS", -1e9)


@pytest.mark.parametrize(("strategy", "hidden"), [("fsdp", True), ("ddp", True), ("tp", False)])
def test_overlap_follows_from_what_the_code_does(streams, device, strategy, hidden):
    sizes = {"cpu": "model.width=256 seq_len=256", "cuda": "model.width=4096 seq_len=4096"}[device]
    words = f"model=llama-tiny model.layers=8 model.vocab_size=256 {sizes} batch_size=2"
    words += f" model.heads=32 strategy={strategy} world_size=2 emulate=true"
    words += " strategy.bucket_cap_mb=1" * (strategy == "ddp")
    case = plan(words, machine(int(device == "cuda"))).case
    with emulated_world(0, 2, torch.device(device, 0 if device == "cuda" else None)) as world:
        passes = Passes(parallelise(build_model(case, world), case, world), case)
        step = make_step(passes, world)
        step(), step()
        found = memory_and_traffic(step, passes, world)
    timeline = found["timeline"]
    timeline = timeline.replace(orders={"0": tuple(range(len(timeline.pieces)))})
    count = sum(own["count"] for own in found["collectives"])
    each_ms = sum(piece.ms for piece in timeline.pieces) / count / 2
    (rank,) = replay([timeline], conditions(each_ms))
    exposed = sum(rank.lost.values()) / (count * each_ms)
    assert exposed < 0.45 if hidden else exposed > 0.6, exposed
    # Nothing can run before the first all-gather. DDP's last buckets may hide behind its copies.
    assert exposed > 0 or strategy == "ddp"


@pytest.mark.parametrize(("size", "in_place"), [(8, False), (8, True), (7, False), (7, True)])
def test_an_emulated_gather_repeats_the_ranks_own_part(size, in_place):
    whole, values = torch.zeros(4, size).bfloat16(), torch.randn(size).bfloat16()
    with emulated_world(2, 4, torch.device("cpu")):
        own = whole[2].copy_(values) if in_place else values
        torch.distributed.all_gather_into_tensor(whole.view(-1), own)
    assert torch.equal(whole, values.expand(4, size))
