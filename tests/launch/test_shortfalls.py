"""What a Slurm job has, against what the run can use."""

import pytest

from orchestrator.launch.placement import Allocation, Member
from orchestrator.launch.shortfalls import shortfalls
from orchestrator.settings.common import Local

from ..cases import machine

FOUR = {"SLURM_CPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("members", "environ", "expected"),
    [
        ([(0, "0123", FOUR), (1, "0", FOUR)], {}, {"fewer_cpus": ["n1"]}),
        ([(0, "0123", FOUR), (1, "01", {"SLURM_CPUS_ON_NODE": "2"})], {}, {}),
        ([(0, "01", {}), (0, "23", {}), (1, "01", {})], {"SLURM_CPUS_PER_TASK": "2"}, {}),
        ([(0, "01", {}), (0, "01", {})], {"SLURM_CPUS_PER_TASK": "2"}, {"fewer_cpus": ["n0"]}),
        ([(0, "01", {})] * 2, {"SLURM_CPUS_PER_TASK": "2", "TORCHELASTIC_RUN_ID": "x"}, {}),
        ([(0, "0", {}), (1, "0", {"SLURM_GPUS_ON_NODE": "8"})], {}, {"fewer_gpus": ["n1"]}),
        ([(0, "0", {})], {"SLURM_GPUS_PER_NODE": "h100:1,a100:1"}, {"fewer_gpus": ["n0"]}),
    ],
)
def test_each_node_is_held_to_its_own_share(members, environ, expected):
    placed = tuple(
        Member(node, machine(1, host=f"n{node}"), tuple(map(int, cpus)), granted=granted)
        for node, cpus, granted in members
    )
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    found = shortfalls(Allocation(placed), Local(), step | environ, cpu_only=False)
    assert {notice.code: notice.fields["hosts"] for notice in found} == expected
