"""What executor.coalesce saves, on an emulated rank. test_layouts.py checks it on real ones."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.measure import has_marked_waits
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.errors import RequestError
from orchestrator.parallel.coalesced_fsdp import _Scatter, _tiled
from orchestrator.parallel.intercept import intercepted
from orchestrator.parallel.mesh import emulated_world

from ..cases import machine, plan
from .test_triton import LLAMA, WITH_TORCHAO

WORDS = " ".join(f"{key}={value}" for key, value in LLAMA.items())
WORDS += " executor=triton batch_size=1 seq_len=4 strategy=fsdp world_size=4"
GATHERED = "strategy.param_dtype=bfloat16 strategy.reduce_dtype=float32"


class Copies(TorchDispatchMode):
    """FSDP's own, and the shapes that are widened to float32."""

    def __init__(self):
        super().__init__()
        self.of_fsdp, self.widened = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fsdp":
            self.of_fsdp.add(operator.__name__.removesuffix(".default"))
        if operator.__name__ == "_to_copy.default" and kwargs.get("dtype") == torch.float32:
            self.widened.add(tuple(args[0].shape))
        return operator(*args, **kwargs or {})


def one_pass(device, words):
    """Its collectives, among them a None where a block starts, and its copies and gradients."""
    case = plan(f"{WORDS} {words} emulate=true", WITH_TORCHAO).case.replace(device=device)
    with emulated_world(0, 4, torch.device(device)) as world:
        parallel, calls = parallelise(build_model(case, world), case, world), []
        for block in parallel.blocks:
            block.attention.register_forward_pre_hook(lambda *_: calls.append(None))
        copies = Copies()
        with parallel.hooks.context(), intercepted(mute=True, on_call=calls.append), copies:
            Passes(parallel, case).accumulate()
        gradients = [weight.grad.to_local() for weight in parallel.plain.parameters()]
    return calls, copies, gradients


@pytest.mark.parametrize("precision", ["precision=bf16-fsdp", f"precision=fp8 {GATHERED}"])
def test_the_same_bytes_are_sent_without_the_copies(kernel_device, precision):
    calls, copies, gradients = one_pass(kernel_device, precision)
    own_calls, own_copies, own = one_pass(kernel_device, f"{precision} executor.coalesce=true")
    assert list(filter(None, own_calls)) == list(filter(None, calls))
    assert copies.of_fsdp == {"all_gather_copy_in", "split_with_sizes_copy", "chunk_cat"}
    assert own_copies.of_fsdp == set()
    # The root and both blocks are on their way before the first block computes.
    assert own_calls.index(None) == 3
    # A layer's gradient is never rounded to bfloat16, and so needs no cast. The embedding's is.
    assert not own_copies.widened & {(32, 32), (16, 32), (48, 32), (32, 48)}
    assert (96, 32) in own_copies.widened
    assert sum(not torch.equal(one, one.bfloat16().float()) for one in own) == 14
    for one, true in zip(own, gradients, strict=True):
        torch.testing.assert_close(one.bfloat16(), true.bfloat16(), rtol=1e-2, atol=1e-8)


@pytest.mark.parametrize(
    "words",
    [
        "precision=bf16-mixed grad_clip=0.1 model.tied=true",
        "precision=bf16-mixed grad_accum=2 strategy.reduce_dtype=bfloat16",
        "precision=bf16-fsdp checkpointing=full",
    ],
)
def test_a_lone_rank_trains_as_before_without_copies(kernel_device, words):
    def train(coalesce):
        own = f"{WORDS} {words} world_size=1 executor.coalesce={coalesce}"
        own += " executor.kernels=[linear,rope]"
        case = plan(own, WITH_TORCHAO).case.replace(device=kernel_device)
        with emulated_world(0, 1, torch.device(kernel_device)) as world:
            parallel = parallelise(build_model(case, world), case, world)
            step, seen = make_step(Passes(parallel, case), world), []
            layer = parallel.blocks[0].mlp.project
            layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.data_ptr()))
            with parallel.hooks.context():
                losses = [step.run().item() for _ in range(3)]
            weights = [own.to_local() for own in parallel.plain.parameters()]
            return losses, weights, set(seen) == {layer.weight.to_local().data_ptr()}

    (losses, weights, in_place), before = train(True), train(False)
    assert losses == pytest.approx(before[0], rel=1e-5) and losses[-1] < losses[0]
    torch.testing.assert_close(weights, before[1])
    assert (in_place, before[2]) == ("mixed" in words, False)


@pytest.mark.parametrize(
    ("spans", "apart"),
    [
        ([(0, 8)], True),
        ([(3, 8), (0, 3)], True),
        ([(0, 3)], False),
        ([(3, 8)], False),
        ([(0, 8), (0, 8)], False),
        ([(0, 2), (2, 8), (0, 4), (4, 8)], False),
    ],
)
def test_a_lone_rank_keeps_no_gradient_that_overlaps_another_or_holds_more_memory(spans, apart):
    whole, other = torch.zeros(8), torch.zeros(2, 2)
    found = _tiled([*(whole[start:end] for start, end in spans), other, torch.zeros(2, 3).T])
    assert found == {other.data_ptr()} | ({whole.data_ptr()} if apart else set())


def test_gradients_that_share_memory_are_divided_once():
    gradient = torch.full((4, 2), 8.0)
    scatter, out = _Scatter([gradient, gradient.view(8)], 2), torch.empty(8)
    scatter.div_(2)
    with emulated_world(0, 2, torch.device("cpu")), intercepted(mute=True):
        scatter(out, scatter, dist.group.WORLD, dist.ReduceOp.SUM)
    assert out.tolist() == [4] * 8


def test_a_straggler_is_not_judged_by_waits_that_miss_the_prefetch():
    words = f"{WORDS} world_size=2 executor.coalesce="
    cases = [plan(words + own, machine(2)).case for own in ("false", "true")]
    assert list(map(has_marked_waits, cases)) == [True, False]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=ddp", "needs FSDP2"),
        ("strategy=fsdp1", "needs FSDP2"),
        ("strategy=tp", "to shard the weights"),
        ("strategy=mesh world_size=1", "to shard the weights"),
        ("strategy=mesh strategy.pipeline=2 world_size=4", "does not go with a pipeline"),
        ("model=mixtral-tiny strategy=mesh strategy.expert=2", "not go with strategy.expert"),
        ("strategy=fsdp strategy.cpu_offload=true", "not go with strategy.cpu_offload"),
        ("strategy=fsdp strategy.wrap=size", "not go with strategy.wrap=size"),
        ("strategy=fsdp precision=fp8 precision.all_gather=true", "with precision.all_gather"),
        ("strategy=fsdp executor.compile=true", "does not go with executor.compile"),
    ],
)
def test_it_is_refused_where_it_would_not_apply(words, message):
    asked = "model=llama-tiny executor=triton executor.coalesce=true world_size=2 emulate=true"
    with pytest.raises(RequestError, match=message):
        plan(f"{asked} {words}", WITH_TORCHAO)


@pytest.mark.gpu
def test_a_forecast_sees_its_gathers_beside_the_compute(product):
    words = "+model=llama3-1b model.layers=8 model.vocab_size=1024 batch_size=4 seq_len=2048"
    words += " +strategy=fsdp precision=bf16-fsdp world_size=8 emulate=true network=h100_ib400"
    words += " executor=triton executor.coalesce=false,true warmup=2 steps=3 -m"
    flat, own = (record["summary"] for record in product.run(*words.split(), device="cuda").records)
    exposed = sum(ms for cause, ms in own["forecast_lost_ms"].items() if "all_gather" in cause)
    assert exposed < 0.15 * own["forecast_communication_ms"]
    assert own["forecast_lost_ms"]["slower beside collectives"] > 0
    assert own["forecast_communication_ms"] == pytest.approx(flat["forecast_communication_ms"])
