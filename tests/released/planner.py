"""The one way into the internals: planning for a machine that is not this one."""

from orchestrator.launch.placement import Allocation
from orchestrator.plan.request import read_request
from orchestrator.plan.schedule import plan_points
from orchestrator.results.machine import Gpu, Machine


def planned_cases(words, machine):
    """(id, "planned" or "skipped") for each case of a command, in any order and with repeats.

    `words` are overrides, and perhaps `-m`. `machine` is an entry of data/machines.json.
    """
    gpus = tuple(Gpu(g["name"], g["memory_bytes"], tuple(g["capability"])) for g in machine["gpus"])
    node = Machine(**machine | {"gpus": gpus, "accelerators": tuple(machine["accelerators"])})
    request = read_request([word for word in words if word != "-m"], multirun="-m" in words)
    return [
        (case.id, "skipped" if point.skip or case.variant in group.skipped else "planned")
        for point in plan_points(request, Allocation.of(node))
        for group in point.groups
        for case in group.cases()
    ]
