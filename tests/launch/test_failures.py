"""A rank that fails gives a record with the status, the rank and the cause."""

import os
import signal

import pytest

from ..product import PROBES, wait_until

COMMON = (*PROBES, "world_size=2", "warmup=1", "steps=5")
# One call counts the FLOPs, one is the first step and one is the warm-up.
IN_TIMED_STEP_2 = {"rank": 1, "after": 4}
FAULTS = {
    "ddp": [
        ("raise", "error", "ValueError: bad [bold]batch[/bold]"),
        ("exit", "crashed", "exited with status 0"),
        ("hang", "timeout", "in misbehave"),
        ("sys.exit", "error", "SystemExit: set DATA_DIR"),
    ],
    "fsdp": [
        ("segfault", "crashed", "SIGSEGV"),
        ("oom", "oom", "ran out of memory"),
        ("kill", "crashed", "SIGKILL"),
        ("stop", "timeout", "stopped by a signal"),
    ],
}


@pytest.mark.parametrize("strategy", FAULTS)
def test_a_sweep_outlives_every_fault_and_names_its_rank(product, device, strategy):
    faults = FAULTS[strategy] + [("assert", "error", "device-side assert")] * (device == "cuda")
    # Each fault is followed by a healthy case, which is in turn followed by a fault.
    probe = {str(2 * n): IN_TIMED_STEP_2 | {"action": f[0]} for n, f in enumerate(faults)}
    words = (f"seed=range({2 * len(faults)})", f"timeout_s={10 if device == 'cpu' else 25}")
    run = product.run(
        "-m", *COMMON, f"strategy={strategy}", *words, device=device, probe={"seeds": probe}
    )
    assert run.status == 1 and "Traceback" not in run.stdout + run.stderr
    for number, (_, status, cause) in enumerate(faults):
        record, healthy = run.by_seed[2 * number], run.by_seed[2 * number + 1]
        assert (record["status"], record["failed_rank"]) == (status, 1), record["reason"]
        assert record["reason"].startswith("Rank 1 ") and "timed step 2" in record["reason"]
        assert cause in record["reason"] and cause in " ".join(run.stdout.split())
        assert set(record["summary"].values()) == {None}
        assert (healthy["status"], healthy["reused_workers"]) == ("ok", False)
    assert "rank1.log" in run.stdout and "in misbehave" in (run.out / "logs/rank1.log").read_text()


def test_a_hang_shows_who_waited_for_whom(product):
    probe = {"rank": 0, "after": 4, "action": "hang", "in_backward": True}
    run = product.run(*COMMON, "+strategy=ddp", "timeout_s=8", probe=probe)
    assert (run.record["status"], run.record["failed_rank"]) == ("timeout", 0)
    hung, waiting = (rank["stack"] for rank in run.record["ranks"])
    assert "in misbehave" in hung[0] and "backward" in waiting[0]
    assert run.stdout.index("in misbehave\n") < run.stdout.index("rank 1 ")


def hanging_run(product, *words):
    probe = {"seeds": {"0": IN_TIMED_STEP_2 | {"action": "hang"}}}
    process = product.start(*COMMON, "+strategy=ddp", *words, probe=probe)
    log = process.out / "logs/rank1.log"
    wait_until(lambda: log.exists() and "hanging" in log.read_text())
    return process


def test_ctrl_c_leaves_nothing_and_nothing_listened_beyond_loopback(product):
    process = hanging_run(product)
    sockets = [c for p in product.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    second = product.resume(process.out)
    assert second.status == 2 and "still working" in second.stderr
    os.killpg(process.pid, signal.SIGINT)
    run = product.finish(process)
    assert run.status == 130 and "Traceback" not in run.stderr
    assert not (run.out / "results.jsonl").exists()


def test_a_killed_torchrun_costs_one_case(product):
    process = hanging_run(product, "-m", "seed=0,1")
    agents = [p for p in product.processes() if "orchestrator.agent" in p.cmdline()]
    next(agent for agent in agents if agent.ppid() == process.pid).kill()
    killed, later = product.finish(process).records
    assert killed["status"] == "crashed" and "torchrun was killed" in killed["reason"]
    assert later["status"] == "ok"
