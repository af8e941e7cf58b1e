import functools
from dataclasses import replace

import pytest
import torch

from orchestrator.benchmarks.operator.context import OperatorContext
from orchestrator.benchmarks.operator.plan import plan_operator
from orchestrator.benchmarks.operator.summary import RunContext, results_of
from orchestrator.benchmarks.operator.worker import measure_group
from orchestrator.measure.heartbeat import Heartbeat
from orchestrator.measure.machine import probe_machine
from orchestrator.plan.request import read_config
from orchestrator.results.files import from_json, to_json
from orchestrator.results.plan import CaseGroup


@pytest.fixture(scope="session")
def measure():
    """Does a worker's job in this process, and gives the results by variant for each group."""
    machine = probe_machine()
    context_on = functools.cache(
        lambda name: OperatorContext(
            torch.device("cuda:0" if name == "cuda" else name), Heartbeat()
        )
    )

    def measure(words, device="cpu"):
        config = read_config([*words.split(), f"device={device}"], [])
        if config.steps == "auto" and "timer.t" not in words:
            config = replace(config, steps=3, warmup=1)
        groups = []
        for group in plan_operator(config, machine)[1].groups:
            # As a worker gets it.
            group = from_json(to_json(group), CaseGroup)
            results = results_of(
                group, measure_group(context_on(device), group), RunContext("now", {})
            )
            groups.append({result.case.variant: result for result in results})
        return groups[0] if len(groups) == 1 else groups

    return measure
