"""What the machine is found to have. The limits of a Slurm job or a container count too."""

import importlib.util

import pytest

from orchestrator.measure import machine


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": "5000000",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/cpu.max": "50000 100000",
                "slurm/job_8/memory.max": "1000",
            },
        ),
        (
            "4:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "5000000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/slurm/cpu.cfs_quota_us": "100000",
                "cpu/slurm/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_the_limits_of_the_own_cgroup(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    probed = machine.probe_machine()
    assert (probed.memory_bytes, probed.cores) == (5_000_000, 1)


def test_a_folder_with_the_name_of_a_package_is_not_that_package(tmp_path, monkeypatch):
    if importlib.util.find_spec("thunder"):
        pytest.skip("Thunder is installed")
    (tmp_path / "thunder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert machine.probe_machine().versions["thunder"] is None
    (tmp_path / "thunder/__init__.py").touch()
    importlib.invalidate_caches()
    assert machine.probe_machine().versions["thunder"] == "unknown"
