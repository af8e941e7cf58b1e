"""Binding ranks to NUMA nodes. A machine of two nodes is put in place of this one's /sys."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch.numa import binding

from orchestrator.measure import numa
from orchestrator.measure.machine import describe_rank

from ..product import TINY

ALLOWED = os.sched_getaffinity(0)
CPUS = sorted(ALLOWED)[:2]


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """GPUs 0 and 1 are on node 0, GPU 2 is on node 1, and GPU 3 does not say."""
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    for node, cpus in enumerate([CPUS[:1], CPUS[1:], []]):
        (folder := tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(",".join(map(str, cpus)))
        for cpu in cpus:
            (folder / f"cpu{cpu}").mkdir()
    for gpu, node in enumerate([0, 0, 1, -1]):
        (folder := tmp_path / f"bus/pci/devices/0000:{gpu + 26:02x}:00.0").mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
    monkeypatch.setattr(numa, "NODES", tmp_path / "devices/system/node")
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path / "bus/pci/devices")

    def opened(path):
        return (tmp_path / path.removeprefix("/sys/")).open()

    def properties(gpu):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=gpu + 26, pci_device_id=0)

    monkeypatch.setattr(binding, "open", opened, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    os.sched_setaffinity(0, CPUS)
    yield
    torch.set_num_threads(threads)
    binding._bind_all_threads_in_current_process_to_logical_cpus(logical_cpu_indices=ALLOWED)


@pytest.mark.parametrize(
    ("gpu", "peers", "switch", "usual", "cpus", "node", "threads"),
    [
        (1, [1, 2], "1", 2, CPUS[:1], 0, 1),
        (1, [1, 2], "1", 8, CPUS[:1], 0, 2),
        (2, [1, 2], "1", 8, CPUS[1:], 1, 2),
        # Two ranks would have one CPU.
        (1, [0, 1], "1", 2, CPUS, None, 2),
        (3, [2, 3], "1", 2, CPUS, None, 2),
        (1, [1, 2], "0", 2, CPUS, None, 2),
    ],
)
def test_a_rank_is_bound_and_says_so(
    two_nodes, monkeypatch, gpu, peers, switch, usual, cpus, node, threads
):
    monkeypatch.setenv("ORCHESTRATOR_NUMA_BINDING", switch)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    numa.bind_near(gpu, peers, usual)
    rank = describe_rank(0, torch.device("cpu"))
    assert (sorted(os.sched_getaffinity(0)), rank.numa_node, rank.threads) == (cpus, node, threads)
    assert rank.cpus.startswith(str(cpus[0])) and rank.cpus.endswith(str(cpus[-1]))


def test_a_task_that_slurm_bound_to_the_far_node_stays_there(two_nodes):
    os.sched_setaffinity(0, CPUS[:1])
    numa.bind_near(2, [2], 2)
    assert (sorted(os.sched_getaffinity(0)), numa.own_node()) == (CPUS[:1], 0)


@pytest.mark.gpu
def test_on_a_gpu(product):
    (rank,) = product.run(*TINY, device="cuda").record["ranks"]
    assert rank["cpus"] and rank["numa_node"] == (
        numa._node_of(0) if numa._nodes().keys() - {0} else None
    )
