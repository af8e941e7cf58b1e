"""What precision, checkpointing and the phases really do, seen from inside the model."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.measure.memory import MemoryWatch

from ...cases import machine, plan
from ...product import MODELS


def assembled(words, device="cpu"):
    words = f"model=gpt2-tiny model.vocab_size=128 batch_size=2 seq_len=32 {words}"
    case = plan(words, machine(gpus=int(device == "cuda"))).case
    world = SimpleNamespace(rank=0, size=1, device=torch.device(device), align=lambda: None)
    model = build_model(case, world)
    return model.module, make_step(Passes(parallelise(model, case, world), case), world)


@pytest.mark.parametrize(
    ("precision", "weights", "products"),
    [
        ("fp32", torch.float32, torch.float32),
        ("bf16-mixed", torch.float32, torch.bfloat16),
        ("fp16-mixed", torch.float32, torch.float16),
        ("bf16", torch.bfloat16, torch.bfloat16),
    ],
)
def test_precisions(device, precision, weights, products):
    module, step = assembled(f"precision={precision}", device)
    seen = []
    module.head.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    step.run()
    assert {parameter.dtype for parameter in module.parameters()} == {weights}
    assert seen == [products] and module.head.weight is module.tokens.weight


@pytest.mark.gpu
def test_tf32_is_on_only_when_asked_for():
    value = torch.full((256, 256), 1 + 2**-15, device="cuda")
    for precision, exact in (("tf32", False), ("fp32", True)):
        assembled(f"precision={precision}", "cuda")
        assert torch.equal(value @ torch.eye(256, device="cuda"), value) == exact
        assert torch.backends.cudnn.allow_tf32 != exact


@pytest.mark.parametrize(
    ("phase", "training", "gradients", "moves"),
    [
        ("inference", False, False, False),
        ("forward", True, False, False),
        ("backward", True, True, False),
        ("forward_backward", True, True, False),
        ("train", True, False, True),
    ],
)
def test_phases(phase, training, gradients, moves):
    module, step = assembled(f"phase={phase}")
    before, timed, calls = module.norm.bias.clone(), False, []
    module.register_forward_hook(lambda *_: calls.append((timed, torch.is_grad_enabled())))
    if step.prepare:
        step.prepare()
    timed = True
    step.run()
    assert calls == [(phase != "backward", training)] and module.training == training
    assert (module.norm.bias.grad is not None) == gradients
    assert torch.equal(module.norm.bias, before) != moves


def test_full_checkpointing_repeats_the_matmuls_and_selective_only_the_rest():
    def work(kind):
        module, step = assembled(f"phase=forward_backward checkpointing={kind}")
        norms = []
        module.blocks[0].mlp_norm.register_forward_hook(lambda *_: norms.append(1))
        with FlopCounterMode(display=False) as counter:
            step.run()
        return counter.get_total_flops(), len(norms)

    flops, norms = work("none")
    assert norms == 1 and work("selective") == (flops, 2)
    # Backward has no use for the output of a block's last layer, so 8 of its 12 W² are repeated.
    assert work("full") == (flops + 2 * 64 * 2 * 8 * 64**2, 2)


@pytest.mark.parametrize(
    ("words", "squares"),
    [
        # Of qkv, attention's projection, and the MLP's two layers, the second and the unused last.
        ("checkpointing=per_op", 3 * 1),
        ("checkpointing=full checkpoint_every=2", 1 * 8),
    ],
)
def test_lighter_checkpointing_repeats_only_its_share(words, squares):
    def flops(words):
        step = assembled(f"phase=forward_backward model.layers=3 {words}")[1]
        with FlopCounterMode(display=False) as counter:
            step.run()
        return counter.get_total_flops()

    assert flops(words) - flops("") == 64 * 2 * squares * 64**2


def test_master_weights_keep_the_updates_that_bf16_loses():
    def moved(precision):
        module, step = assembled(f"precision={precision} lr=3e-4")
        for _ in range(30):
            step.run()
        assert module.norm.weight.dtype == torch.bfloat16
        return bool((module.norm.weight != 1).any())

    assert moved("bf16-master") and not moved("bf16")


def test_the_peak_is_that_of_the_window(device):
    def peak(watch):
        peaks = watch.peaks()
        return peaks["peak_allocated_bytes" if device == "cuda" else "peak_resident_bytes"]

    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    torch.ones(2**27, device=place)
    watch = MemoryWatch(place)
    before = peak(watch)
    torch.ones(2**26, device=place)
    assert peak(watch) - before == pytest.approx(2**28, rel=0.05)
    assert watch.earlier_peak_bytes > peak(watch)


def everyday(name, words):
    torch.compiler.reset()
    case = plan(f"model=file model.path={MODELS / 'everyday.py'}:{name} {words}").case
    world = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"))
    model = build_model(case, world)
    parallel = parallelise(model, case, world)
    step = make_step(Passes(parallel, case), world)
    return parallel, [step.run().item() for _ in range(2)]


@pytest.mark.parametrize(("name", "kind"), [("convolutions", "selective"), ("llama", "full")])
def test_checkpointing_keeps_the_loss_of_everyday_models(name, kind):
    if name == "llama":
        pytest.importorskip("transformers")
    assert everyday(name, f"checkpointing={kind}")[1] == pytest.approx(everyday(name, "")[1])


def test_a_part_that_the_user_put_in_eval_mode_stays_there():
    module = everyday("convolutions", "")[0].module
    assert [block[2].num_batches_tracked for block in module] == [0, 2]


@pytest.mark.parametrize("scope", ["model", "block"])
def test_blocks_that_a_graph_break_leaves_eager_are_said(scope):
    words = f"executor=compile executor.backend=aot_eager executor.scope={scope}"
    assert everyday("breaking", words)[0].hooks.warnings() == []
    (warning,) = everyday("breaking", f"{words} checkpointing=full")[0].hooks.warnings()
    assert warning.text.startswith("2 of the model's blocks ran outside compiled graphs")
