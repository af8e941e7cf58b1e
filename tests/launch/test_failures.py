"""A rank that fails gives a record with the status, the rank and the cause."""

import os
import signal

import pytest

from ..product import PROBES, wait_until

COMMON = (*PROBES, "world_size=2", "warmup=1", "steps=5")
# One call counts the FLOPs, one is the first step and one is the warm-up.
IN_TIMED_STEP_2 = {"rank": 1, "after": 4}


@pytest.mark.parametrize(
    ("action", "strategy", "status", "cause"),
    [
        ("raise", "ddp", "error", "ValueError: bad [bold]batch[/bold]"),
        ("segfault", "fsdp", "crashed", "SIGSEGV"),
        ("exit", "ddp", "crashed", "exited with status 0"),
        ("oom", "fsdp", "oom", "ran out of memory"),
        ("hang", "ddp", "timeout", "in misbehave"),
        ("stop", "fsdp", "timeout", "stopped by a signal"),
    ],
)
def test_the_failing_rank_is_named(product, device, action, strategy, status, cause):
    limit = ["timeout_s=6" if device == "cpu" else "timeout_s=25"] if status == "timeout" else []
    probe = IN_TIMED_STEP_2 | {"action": action}
    run = product.run(*COMMON, f"+strategy={strategy}", *limit, device=device, probe=probe)
    record = run.record
    assert (run.status, record["status"], record["failed_rank"]) == (1, status, 1), record["reason"]
    assert record["reason"].startswith("Rank 1 ") and "timed step 2" in record["reason"]
    assert cause in record["reason"] and cause in " ".join(run.stdout.split())
    assert set(record["summary"].values()) == {None}
    assert "Traceback" not in run.stdout + run.stderr and "rank1.log" in run.stdout
    if action in ("raise", "segfault", "hang"):
        assert "in misbehave" in (run.out / "logs/rank1.log").read_text()


def test_a_hang_in_the_backward_of_rank_0(product):
    probe = {"rank": 0, "after": 4, "action": "hang", "in_backward": True}
    record = product.run(*COMMON, "+strategy=ddp", "timeout_s=6", probe=probe).record
    assert (record["status"], record["failed_rank"]) == ("timeout", 0)


def test_sys_exit_in_the_model_is_no_success(product):
    record = product.run(*PROBES, probe={"rank": 0, "action": "sys.exit"}).record
    assert record["status"] == "error" and "SystemExit: set DATA_DIR" in record["reason"]


def hanging_run(product):
    process = product.start(*COMMON, "+strategy=ddp", probe=IN_TIMED_STEP_2 | {"action": "hang"})
    log = process.out / "logs/rank1.log"
    wait_until(lambda: log.exists() and "hanging" in log.read_text())
    return process


def test_ctrl_c_leaves_nothing_and_nothing_listened_beyond_loopback(product):
    process = hanging_run(product)
    sockets = [c for p in product.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    os.killpg(process.pid, signal.SIGINT)
    run = product.finish(process)
    assert run.status == 130 and "Traceback" not in run.stderr
    assert not (run.out / "results.jsonl").exists()


def test_nothing_outlives_a_killed_supervisor(product):
    process = hanging_run(product)
    process.kill()
    product.finish(process)
    wait_until(lambda: not product.processes(), seconds=10)


def test_a_killed_torchrun_is_a_crash(product):
    process = hanging_run(product)
    (agent,) = (p for p in product.processes() if "orchestrator.agent" in p.cmdline())
    agent.kill()
    record = product.finish(process).record
    assert record["status"] == "crashed" and "torchrun was killed" in record["reason"]
    wait_until(lambda: not product.processes(), seconds=10)
