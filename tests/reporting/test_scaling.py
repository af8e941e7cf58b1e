"""Planned sweeps become the lines of the scaling chart."""

import pytest

from orchestrator.benchmarks.cases import entries_of
from orchestrator.benchmarks.model.charts import scaling
from orchestrator.benchmarks.model.plan import resolve
from orchestrator.benchmarks.ranking import ReportCases
from orchestrator.display.charts import Styles
from orchestrator.plan.request import read_request
from orchestrator.results.files import to_plain

from ..cases import machine
from ..stored import launches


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
    for ask in request.asks:
        case = to_plain(resolve(ask.config, machine(gpus=8)).case)
        records += launches([100], record={"arguments": ask.arguments}, **case)
    (view,) = scaling(ReportCases([entries_of(records)]), Styles()).views
    assert [trace["x"] for trace in view.data] == [[2, 4, 8]] * 6
