"""Several processes that run the same command: the user's own torchrun, and nodes by hand."""

import signal
import socket
import subprocess
import sys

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


def test_one_torchrun_with_virtual_local_ranks(product):
    launcher = torchrun("--nproc-per-node=2", "--virtual-local-rank")
    record = product.run(*PROBES, "+strategy=ddp", launcher=launcher).record
    assert (record["status"], len(record["ranks"])) == ("ok", 2)
    assert record["environment"]["topology"]["nodes"] == 1


def test_one_script_starts_two_runs_at_one_endpoint(product):
    (product.folder / "twice.py").write_text(
        "import sys, orchestrator\n"
        "for seed in range(2):\n"
        "    frame = orchestrator.run([*sys.argv[1:], f'seed={seed}', f'out=run{seed}'])\n"
        "    print(*frame['status'], *frame['seed'], len(frame['ranks'][0]))\n"
    )
    command = [sys.executable, "twice.py", *PROBES, "+strategy=ddp", "device=cpu", *by_hand()]
    options = {"cwd": product.folder, "env": product.environ(), "stdout": subprocess.PIPE}
    for node in [subprocess.Popen(command, text=True, **options) for _ in range(2)]:
        assert node.communicate(timeout=300)[0].splitlines() == ["ok 0 2", "ok 1 2"]


def test_another_id_is_refused_and_another_programs_port_is_waited_for(product):
    words = (*PROBES, *by_hand())
    leader = product.start(*words)
    wait_for_leader(leader)
    other = product.run(*words, "launcher.rdzv_id=other")
    assert other.status == 2 and "endpoint of run 'none of 2 nodes'" in other.stderr
    leader.send_signal(signal.SIGINT)
    assert product.finish(leader).status == 130
    with socket.create_server(("127.0.0.1", int(words[-1].rpartition(":")[2]))):
        alone = product.run(*words, "launcher.join_timeout_s=2")
    assert alone.status == 1 and "waiting for the leading node at 127.0.0.1:" in alone.stderr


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
    assert run.records[0]["warning_codes"][0]["code"] == "shared_host"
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


@pytest.mark.gpu
def test_two_nodes_on_one_gpu_give_the_loss_of_one_node(product):
    words = ("+model=gpt2", "+strategy=fsdp", "world_size=2", "batch_size=2", "seq_len=128")
    words += ("warmup=1", "steps=3")
    endpoint, out = by_hand(), product.folder / "nodes"
    nodes = [product.start(*words, *endpoint, device="cuda", out=out) for _ in range(2)]
    one = product.run(*words, device="cuda")
    assert [run.status for run in map(product.finish, nodes)] == [0, 0]
    (two,) = records_in(out)
    print("losses:", two["summary"]["final_loss"], one.summary["final_loss"])
    assert two["summary"]["final_loss"] == pytest.approx(one.summary["final_loss"], rel=1e-4)
    topology = two["environment"]["topology"]
    assert (topology["nodes"], topology["backend"], two["shared_device"]) == (2, "nccl", True)
