"""Several processes that run the same command: the user's own torchrun, and nodes by hand."""

import json
import shutil
import subprocess

import psutil
import pytest

from ..parallel.test_equivalence import plain_training
from ..product import PROBES, TINY, records_in, wait_until
from ..runner.cluster import free_ports


def torchrun(*options):
    address = ("--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}")
    return "-m", "torch.distributed.run", *address, *options


def by_hand():
    endpoint = f"launcher.rdzv_endpoint=127.0.0.1:{free_ports(1)[0]}"
    return "launcher=nodes", "launcher.nodes=2", endpoint


def wait_for_leader(process):
    wait_until(lambda: psutil.Process(process.pid).net_connections())


def test_two_torchrun_nodes_run_a_sweep_over_their_ranks(product):
    launcher = torchrun("--nnodes=2", "--nproc-per-node=1")
    words = ("-m", *TINY[:2], "seq_len=16", "+strategy=fsdp", "global_batch_size=8", "lr=0.01")
    words += ("warmup=0", "steps=2", "world_size=2,1,4")
    nodes = [product.start(*words, launcher=(*launcher, f"--node-rank={n}")) for n in range(2)]
    first, second = map(product.finish, nodes)
    loss, _, _ = plain_training("cpu", "optimizer=adamw lr=0.01")
    two, one, four = first.records
    for record, ranks in ((two, [0, 1]), (one, [0])):
        assert record["summary"]["final_loss"] == pytest.approx(loss, rel=1e-4)
        assert [rank["rank"] for rank in record["ranks"]] == ranks
    assert four["status"] == "skipped" and "the 2 ranks that were started" in four["reason"]
    assert (first.status, second.status, second.stdout, second.out.exists()) == (0, 0, "", False)


def can_mount():
    command = ["unshare", "--map-root-user", "--mount", "true"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


def test_nodes_by_hand_survive_faults_without_a_shared_file_system(product):
    at = {"rank": 1, "after": 3}
    probe = {"seeds": {"1": at | {"action": "segfault"}, "2": at | {"action": "hang"}}}
    points = [{"seed": seed} | ({"timeout_s": 10} if seed == 2 else {}) for seed in range(4)]
    (product.folder / "faults.json").write_text(json.dumps({"include": points}))
    words = ("suite=faults.json", *PROBES, "+strategy=ddp", *by_hand())
    out = product.folder / "private" / "run"
    out.parent.mkdir()
    leader = product.start(*words, probe=probe, out=out)
    wait_for_leader(leader)
    hide = f'mount -t tmpfs -o ro none "{out.parent}" && exec "$@"'
    apart = ("unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh") if can_mount() else ()
    follower = product.run(*words, probe=probe, out=out, wrapper=apart)
    run = product.finish(leader)
    assert (run.status, follower.status, follower.stdout) == (1, 0, "")
    outcomes = [(record["status"], record["failed_rank"]) for record in run.records]
    assert outcomes == [("ok", None), ("crashed", 1), ("timeout", 1), ("ok", None)]
    assert "in misbehave" in run.by_seed[2]["ranks"][1]["stack"][0]
    log = (out / "logs/rank1.log").read_text()
    assert log.count("noise on stdout") == 4 and "Segmentation fault" in log


def test_a_node_that_is_stopped_fails_no_case(product):
    probe = {"seeds": {"1": {"rank": 0, "action": "wait", "file": "open"}}}
    words = ("-m", *PROBES, "+strategy=ddp", "seed=0,1", *by_hand())
    leader = product.start(*words, probe=probe)
    wait_for_leader(leader)
    follower = product.start(*words, probe=probe)
    log = leader.out / "logs/rank0.log"
    wait_until(lambda: log.exists() and "waiting" in log.read_text())
    follower.terminate()
    run = product.finish(leader)
    assert (run.status, product.finish(follower).status) == (1, 143)
    assert "was stopped" in run.stderr and [r["status"] for r in records_in(run.out)] == ["ok"]


@pytest.mark.gpu
def test_on_a_gpu(product):
    words = ("-m", *TINY, "strategy=ddp,fsdp")
    own = product.start(*words, device="cuda", launcher=torchrun("--nproc-per-node=2"))
    words += by_hand()
    nodes = [product.start(*words, device="cuda", out=product.folder / "nodes") for _ in range(2)]
    for run in map(product.finish, [*nodes, own]):
        assert run.status == 0, run.stdout + run.stderr
    for record in (*records_in(own.out), *records_in(nodes[0].out)):
        assert record["summary"]["peak_allocated_bytes"] > 0 and len(record["ranks"]) > 1
