"""A rank that fails gives a record with the status, the rank and the cause."""

import json
import os
import signal

from ..product import PROBES, wait_until

COMMON = (*PROBES, "world_size=2", "warmup=1", "steps=5")
# One call counts the FLOPs, one is the first step and one is the warm-up.
IN_TIMED_STEP_2 = {"after": 4}
# The action, the rank that takes it, the strategy, and what is recorded.
FAULTS = [
    ("raise", 1, "ddp", "error", "ValueError: bad [bold]batch[/bold]"),
    ("exit", 1, "ddp", "crashed", "exited with status 0"),
    ("hang", 0, "ddp", "timeout", "in misbehave"),
    ("segfault", 1, "fsdp", "crashed", "SIGSEGV"),
    ("oom", 1, "fsdp", "oom", "ran out of memory"),
    ("kill", 0, "fsdp", "crashed", "SIGKILL"),
    ("stop", 1, "fsdp", "timeout", "stopped by a signal"),
]


def test_a_sweep_outlives_every_fault_and_names_its_rank(product, device):
    faults = FAULTS + [("assert", 1, "ddp", "error", "device-side assert")] * (device == "cuda")
    # Each fault is followed by a healthy case, whose workers then meet the next fault.
    points = [{"seed": seed, "strategy": faults[seed // 2][2]} for seed in range(2 * len(faults))]
    # Only a case that hangs gets a limit, and its workers have been warmed up by the one before.
    for point, (*_, status, _) in zip(points[::2], faults, strict=True):
        point |= {"timeout_s": 10 if device == "cpu" else 25} if status == "timeout" else {}
    (product.folder / "faults.json").write_text(json.dumps({"include": points}))
    seeds = {
        2 * number: IN_TIMED_STEP_2
        | {"action": action, "rank": rank, "in_backward": action == "hang"}
        for number, (action, rank, *_) in enumerate(faults)
    }
    run = product.run("suite=faults.json", *COMMON, device=device, probe={"seeds": seeds})
    assert run.status == 1 and "Traceback" not in run.stdout + run.stderr
    for number, (_, rank, _, status, cause) in enumerate(faults):
        record, healthy = run.by_seed[2 * number], run.by_seed[2 * number + 1]
        assert (record["status"], record["failed_rank"]) == (status, rank), record["reason"]
        assert record["reason"].startswith(f"Rank {rank} ") and "timed step 2" in record["reason"]
        assert set(record["summary"].values()) == {None}
        assert (healthy["status"], healthy["reused_workers"]) == ("ok", False)
        # On a GPU, backward runs in a thread of its own, which only the log shows.
        if (cause, device) != ("in misbehave", "cuda"):
            assert cause in record["reason"] and cause in " ".join(run.stdout.split())
    # A GPU's host runs ahead of its collectives, and waits in the next step.
    waited_in = "backward" if device == "cpu" else "/torch/"
    assert waited_in in run.by_seed[4]["ranks"][1]["stack"][0] and "      rank 1  " in run.stdout
    assert "in misbehave" in (run.out / "logs/rank0.log").read_text()


def hanging_run(product, *words):
    hang = IN_TIMED_STEP_2 | {"action": "hang", "rank": 0}
    probe = {"seeds": {"0": hang, "1": hang | {"action": "sys.exit"}, "2": hang}}
    process = product.start(*COMMON, "+strategy=ddp", *words, probe=probe)
    log = process.out / "logs/rank0.log"
    wait_until(lambda: log.exists() and "hanging" in log.read_text())
    return process


def test_ctrl_c_leaves_nothing_and_nothing_listened_beyond_loopback(product, unforked):
    process = hanging_run(product)
    sockets = [c for p in product.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert sockets and {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    second = product.resume(process.out)
    assert second.status == 2 and "still working" in second.stderr
    os.killpg(process.pid, signal.SIGINT)
    run = product.finish(process)
    assert run.status == 130 and "Traceback" not in run.stderr
    assert not (run.out / "results.jsonl").exists()


def test_a_killed_torchrun_costs_one_case_and_sys_exit_is_no_success(product, unforked):
    process = hanging_run(product, "-m", "seed=0,1", "world_size=1")
    agents = [p for p in product.processes() if "orchestrator.launch.agent" in p.cmdline()]
    next(agent for agent in agents if agent.ppid() == process.pid).kill()
    killed, later = product.finish(process).records
    assert killed["status"] == "crashed" and "torchrun was killed" in killed["reason"]
    assert later["status"] == "error" and "SystemExit: set DATA_DIR" in later["reason"]
