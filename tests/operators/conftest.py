import functools
from dataclasses import replace

import pytest
import torch

from orchestrator.analysis.operators import Context, results_of
from orchestrator.launch.beacon import Beacon
from orchestrator.measure.probe import probe_machine
from orchestrator.operators.groups import measure_group
from orchestrator.operators.rig import Rig
from orchestrator.plan.opplan import plan_operator
from orchestrator.plan.request import read_config
from orchestrator.records.files import to_plain
from orchestrator.records.group import Group


@pytest.fixture(scope="session")
def measure():
    """Does a worker's job in this process, and gives the results by variant for each group."""
    machine = probe_machine()
    rig = functools.cache(
        lambda name: Rig(torch.device("cuda:0" if name == "cuda" else name), Beacon())
    )

    def measure(words, device="cpu"):
        config = read_config([*words.split(), f"device={device}"], [])
        if config.steps == "auto" and "timer.t" not in words:
            config = replace(config, steps=3, warmup=1)
        groups = []
        for group in plan_operator(config, machine).groups:
            # As a worker gets it.
            group = Group.from_json(to_plain(group))
            results = results_of(group, measure_group(rig(device), group), Context("now", {}))
            groups.append({result.case.variant: result for result in results})
        return groups[0] if len(groups) == 1 else groups

    return measure
