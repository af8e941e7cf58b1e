"""ORCHESTRATOR_FORK=1, under which most other tests run too."""

import signal

import pytest

from orchestrator.launch import variables
from orchestrator.launch.placement import Allocation
from orchestrator.launch.protocol import WorkerJob, WorkerSpec

from ..cases import machine
from ..conftest import FORKING
from ..product import wait_until
from .test_failures import hanging_run


@pytest.mark.parametrize(
    ("environ", "need", "forks"),
    [
        (FORKING, {}, True),
        (FORKING | {"ORCHESTRATOR_FORK": "0"}, {}, False),
        ({"ORCHESTRATOR_FORK": "1"}, {}, False),
        (FORKING, {"env": (("LD_PRELOAD", "mine.so"),)}, False),
        (FORKING, {"cold_cache": True}, False),
    ],
)
def test_ranks_that_need_other_variables_start_afresh(unforked, monkeypatch, environ, need, forks):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    placement = Allocation.of(machine(0)).place(False, 2)[0]
    job = WorkerJob(WorkerSpec(module="worker", device="cpu", world_size=2, **need), ".")
    assert variables.allow_forking(job, placement) == forks


def test_a_killed_reaper_is_blamed_and_kill_9_leaves_no_forked_rank(product):
    product.variables |= FORKING
    process = hanging_run(product, "-m", "seed=0,2")
    assert not [p for p in product.processes() if "orchestrator.launch.worker" in p.cmdline()]
    (sleeper,) = (p for p in product.processes() if p.name() == "sleep")
    sleeper.parent().parent().send_signal(signal.SIGKILL)
    log = process.out / "logs/rank0.log"
    wait_until(lambda: log.read_text().count("hanging") == 2)
    process.kill()
    record = product.finish(process).record
    assert (record["status"], record["failed_rank"]) == ("crashed", 0)
    assert "SIGKILL" in record["reason"]
    assert record["environment"]["variables"]["ORCHESTRATOR_FORK"] == "1"
    wait_until(lambda: not product.processes())
