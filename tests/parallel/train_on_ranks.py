"""Run under torchrun: steps the product's runtime for several configs, and saves what came out.

Arguments: a folder, then a JSON object that maps a name to a list of overrides.
"""

import json
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import torch

from orchestrator import torch_internals
from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.launch import variables
from orchestrator.launch.placement import Allocation
from orchestrator.launch.protocol import Scratch, WorkerJob
from orchestrator.measure.heartbeat import Heartbeat
from orchestrator.measure.loop import CLOCKS, Waits
from orchestrator.measure.machine import probe_machine
from orchestrator.parallel.mesh import file_store, join, own_device
from orchestrator.plan.request import read_config
from tests.cases import plan_config, workers_of


def full(tensor):
    tensor = tensor.detach().to(world.device)
    return (
        (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).float().cpu().clone()
    )


def step_case(case):
    torch.compiler.reset()
    graphs = torch_internals.compiler_counts().graphs
    model = build_model(case, world)
    parallel = parallelise(model, case, world)
    waits = Waits(CLOCKS[world.device.type], Heartbeat())
    waits.watch(parallel.module)
    step = make_step(Passes(parallel, case, waits.backward), world)
    # Several steps, so that gradients left over from an earlier one would show.
    for _ in range(3):
        if step.prepare:
            step.prepare()
        waits.take()
        loss = step.run()
    marks = len(waits.take())
    parallel.reshard()
    named = dict(model.module.named_parameters())
    return {
        "losses": world.gather(loss.item()),
        "weights": {name: full(p) for name, p in named.items()},
        "gradients": {name: full(p.grad) for name, p in named.items() if p.grad is not None},
        "graphs": torch_internals.compiler_counts().graphs - graphs,
        "recompiles": torch_internals.compiler_counts().recompiles,
        "units": sum(hasattr(module, "reshard") for module in model.module.modules()),
        "wait_marks": marks,
        "warnings": [notice.text for notice in (*parallel.warnings, *parallel.hooks.warnings())],
    }


if __name__ == "__main__":
    folder, machine = Path(sys.argv[1]), probe_machine()
    size = int(os.environ["WORLD_SIZE"])
    plans = {
        name: plan_config(replace(read_config(words, []), world_size=size), machine)[1]
        for name, words in json.loads(sys.argv[2]).items()
    }
    first = next(iter(plans.values()))
    placements = Allocation.of(machine).place(first.case.device == "cuda", size)
    job, rank = WorkerJob(workers_of(first.case), str(folder), placements), int(os.environ["RANK"])
    os.environ.update(variables.for_worker(job, rank, Scratch(folder), os.environ))
    world = join(own_device(first.case.device), file_store(folder))
    results = {}
    for name, plan in plans.items():
        try:
            results[name] = step_case(plan.case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    if world.rank == 0:
        torch.save(results, folder / "results.pt")
    world.barrier()
    world.leave()
