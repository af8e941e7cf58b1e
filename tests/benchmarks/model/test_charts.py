"""Planned sweeps become the lines of the scaling chart."""

import pytest

from orchestrator.benchmarks.model.charts import scaling
from orchestrator.benchmarks.registry import cases_of
from orchestrator.plan.request import read_request
from orchestrator.results.files import to_plain

from ...cases import machine, plan_config
from ...stored import decoded, launches


@pytest.mark.parametrize(
    "words",
    [
        "strategy=ddp,fsdp global_batch_size=256",
        "strategy=tp,cp",
        "strategy=fsdp optimizer_impl=fused,foreach",
    ],
)
def test_what_follows_from_the_size_does_not_split_a_line(words):
    request = read_request(["model=llama3-1b", "world_size=2,4,8", *words.split()], multirun=True)
    records = []
    for point in request.points:
        case = to_plain(plan_config(point.config, machine(gpus=8))[1].case)
        records += launches([100], record={"arguments": point.arguments}, **case)
    (view,) = scaling(cases_of(decoded(records))).views
    assert [trace["x"] for trace in view.data] == [[2, 4, 8]] * 6
