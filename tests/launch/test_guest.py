"""Inside a torchrun that the user started."""

import socket

import pytest

from ..product import PROBES, TINY
from ..runtime.test_equivalence import plain_training


def torchrun(*options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return (
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *options,
    )


def test_two_nodes_give_one_record_with_the_right_loss(product):
    launcher = torchrun("--nnodes=2", "--nproc-per-node=1")
    words = (*TINY, "+strategy=fsdp", "batch_size=4", "warmup=0", "steps=2", "lr=0.01")
    nodes = [
        product.start(*words, launcher=(*launcher, f"--node-rank={n}"), GLOO_SOCKET_IFNAME="lo")
        for n in range(2)
    ]
    first, second = map(product.finish, nodes)
    loss, _, _ = plain_training("cpu", "optimizer=adamw lr=0.01")
    assert first.summary["final_loss"] == pytest.approx(loss, rel=1e-4)
    assert [rank["rank"] for rank in first.record["ranks"]] == [0, 1]
    assert (second.status, second.stdout, second.out.exists()) == (0, "", False)


@pytest.mark.parametrize(("action", "status"), [("segfault", "crashed"), ("hang", "timeout")])
def test_a_failure_is_recorded(product, action, status):
    probe = {"rank": 1, "after": 3, "action": action}
    launcher = torchrun("--nproc-per-node=2")
    run = product.run(*PROBES, "+strategy=ddp", "timeout_s=6", probe=probe, launcher=launcher)
    assert (run.status, run.record["status"], run.record["failed_rank"]) == (1, status, 1)
    assert run.stdout.count("Results:") == 1


def test_a_world_size_of_its_own_is_refused(product):
    run = product.run(
        *TINY, "+strategy=ddp", "world_size=4", launcher=torchrun("--nproc-per-node=2")
    )
    assert run.status != 0 and "contradicts the 2 ranks" in run.stderr and not run.out.exists()


@pytest.mark.gpu
def test_on_a_gpu(product):
    run = product.run(
        *TINY, "+strategy=fsdp", device="cuda", launcher=torchrun("--nproc-per-node=2")
    )
    assert run.summary["peak_allocated_bytes"] > 0 and len(run.record["ranks"]) == 2
