"""Run under torchrun: steps each layout, and compares it with one process on the global batch."""

import faulthandler
import functools
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.launch import variables
from orchestrator.launch.placement import Allocation
from orchestrator.launch.protocol import Scratch, WorkerJob, WorkerSpec
from orchestrator.measure.machine import probe_machine
from orchestrator.parallel.mesh import NO_TIMEOUT, file_store, join, own_device
from orchestrator.parallel.strategies import layout_of, strategy_of
from orchestrator.plan.request import read_config
from tests.cases import plan_config


def trained(case, world):
    """The loss of the second step, and the weights after it. SGD moves them by their gradients."""
    torch.compiler.reset()
    model = build_model(case, world)
    parallel = parallelise(model, case, world)
    step = make_step(passes := Passes(parallel, case), world)
    with parallel.hooks.context():
        step.run()
        loss = step.run()
    assert ("coalesced" in parallel.hooks.stats()) == ("coalesce" in case.executor_args)
    if world.size > 1:
        check_timeouts(strategy_of(case).meshes(world))
    with FullyShardedDataParallel.summon_full_params(parallel.wrapper), torch.no_grad():
        named = model.module.named_parameters(remove_duplicate=False)
        if case.precision == "bf16-master":
            named = [(name, master(own, passes.optimizer)) for name, own in named]
        weights = {
            name.replace("_fsdp_wrapped_module.", ""): whole(name, parameter, layout_of(case))
            for name, parameter in named
        }
    return None if loss is None else loss.item(), weights


def master(weight, optimizer):
    """Two steps move a bf16 weight by little more than its rounding, or not at all."""
    found = torch.zeros_like(weight, dtype=torch.float32)
    for own, piece in zip(optimizer._updated, optimizer._pieces, strict=True):
        if piece.weight is weight and piece.at is None:
            return own
        if piece.weight is weight:
            found.view(-1)[piece.at] = own
    torch.distributed.all_reduce(found)
    return found


def check_timeouts(meshes):
    """A rank that waits for another's long compilation must not be aborted."""
    for mesh in filter(None, vars(meshes).values()):
        for group in mesh.get_all_groups():
            assert group._get_backend(world.device).options._timeout == NO_TIMEOUT


def whole(name, parameter, layout):
    tensor = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    if ".qkv." in name:
        tensor = tensor.unflatten(0, (layout.tensor, 3, -1)).transpose(0, 1).flatten(0, 2)
    return tensor.clone()


@functools.cache
def on_one_process(*words):
    alone = SimpleNamespace(rank=0, size=1, device=world.device, align=lambda: None)
    return trained(plan_config(read_config(words), machine)[1].case, alone)


def compare(words):
    case = plan_config(read_config([*words, f"world_size={world.size}"]), machine)[1].case
    loss, weights = trained(case, world)
    plain = [
        w
        for w in words
        if not w.startswith(("strategy", "executor", "batch_size", "precision.all"))
    ]
    expected_loss, expected = on_one_process(*plain, "batch_size=8")
    start = on_one_process(*(word for word in plain if "grad_clip" not in word), "lr=0")[1]
    errors = {
        name: ((tensor - expected[name]).norm() / (expected[name] - start[name]).norm()).item()
        for name, tensor in weights.items()
    }
    return {"loss": loss, "expected": expected_loss, "errors": errors, "names": list(expected)}


if __name__ == "__main__":
    folder, machine = Path(sys.argv[1]), probe_machine()
    spec = WorkerSpec(module=__name__, device=sys.argv[2], world_size=int(os.environ["WORLD_SIZE"]))
    placements = Allocation.of(machine).place(spec.device == "cuda", spec.world_size)
    job, rank = WorkerJob(spec, str(folder), placements), int(os.environ["RANK"])
    os.environ.update(variables.for_worker(job, rank, Scratch(folder), os.environ))
    world = join(own_device(spec.device), file_store(folder))
    for number, words in enumerate(json.loads(sys.argv[3])):
        # A rank that fails ends all, or the others would wait for it.
        faulthandler.dump_traceback_later(int(os.getenv("PATIENCE_S", "240")), exit=True)
        found = compare(words)
        (folder / f"{number}.{world.rank}.json").write_text(json.dumps(found))
    world.barrier()
    world.leave()
