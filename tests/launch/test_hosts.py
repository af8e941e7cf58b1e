"""Runs on really separate hosts, which share neither names, files nor loopback."""

import json
import re
import shutil
import signal
import time

import psutil
import pytest

from scripts.benchmarks import hosts as separate

from ..parallel.test_equivalence import plain_training
from ..product import MODELS, ROOT, TINY, records_in, wait_until

PROBES = ("+model=file", "model.path=probes.py", "batch_size=2", "seq_len=4", "+strategy=ddp")
# The case with seed=1 waits for a file on the leader.
GATED = {"seeds": {"1": {"rank": 0, "action": "wait", "file": "open"}}}


class Site:
    def __init__(self, network, product):
        self.network, self.product = network, product
        self.out = network.hosts[0].files / "run"
        for host in network.hosts:
            shutil.copy(MODELS / "probes.py", host.files)

    def __getitem__(self, number):
        return self.network.hosts[number - 1]

    def start(self, number, *words, nodes=3, at="node1", **options):
        launcher = ("launcher=nodes", f"launcher.nodes={nodes}", f"launcher.rdzv_endpoint={at}")
        process = self.product.start(
            *words, *launcher, out="run", wrapper=self[number].enter, **options
        )
        process.out = self[number].files / "run"
        return process

    def run(self, *words, nodes=3, **options):
        started = [self.start(n, *words, nodes=nodes, **options) for n in range(1, nodes + 1)]
        return list(map(self.product.finish, started))

    def wait_at_gate(self):
        log = self.out / "logs/rank0.log"
        wait_until(lambda: log.exists() and "waiting" in log.read_text())

    def open_gate(self):
        (self[1].files / "open").touch()


def read_until(process, text):
    """What a process has said, up to the line with `text`."""
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(process.stderr.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


@pytest.fixture
def site(product, tmp_path):
    if reason := separate.why_not():
        pytest.skip(reason)
    with separate.network(tmp_path, 3) as network:
        yield Site(network, product)
    wait_until(lambda: not product.processes(), seconds=10)


def test_preflight_fails_the_host_with_a_slow_link_alone(product, tmp_path):
    if reason := separate.why_not():
        pytest.skip(reason)
    with separate.network(tmp_path, 4) as network:
        for host in network.hosts:
            network.limit(host, 20 if host.name == "node3" else 200)
        words = ("+suite=preflight", "sizes=[256KiB]", "steps=5", "warmup=1", "gate=true")
        run = Site(network, product).run(*words, "world_size=4", nodes=4)[0]
    verdicts = dict(re.findall(r"(?m)^(node\d) +(PASS|FAIL)", run.stdout))
    # The hosts share their cores with other tests, so one's device may really be the slower.
    devices = [r for r in run.records if r["case"]["workload"].startswith("device_")]
    bad = {"node3"}.union(*(own["hosts"] for r in devices for own in r["summary"]["faults"]))
    assert verdicts == {h.name: "FAIL" if h.name in bad else "PASS" for h in network.hosts}
    (excluded,) = re.findall(r"sbatch --exclude=(\S+)", run.stdout)
    assert run.status == 1 and sorted(excluded.split(",")) == sorted(bad)
    (pairs,) = (r for r in run.records if r["case"]["workload_args"]["span"] == "pairs")
    assert [own["hosts"] for own in pairs["summary"]["faults"]] == [["node3"]]
    # Half the buffer crosses the link.
    assert min(pairs["ranks"][2]["pair_ms"].values()) > 0.5 * 8 * 2**17 / 20e3


def hosts_of(record):
    return [rank["host"] for rank in record["ranks"]]


def test_ddp_and_fsdp_on_two_hosts_without_names_and_with_a_second_interface(site, unforked):
    for number in (1, 2):
        site[number].knows([])
        # It comes first, has the default route, and leads nowhere.
        site[number].shell(
            "ip link add eth0 type veth peer name dead; ip link set eth0 up; ip link set dead up\n"
            f"ip address add 10.66.0.{number}/24 dev eth0; ip route add default dev eth0"
        )
    words = ("-m", *TINY, "strategy=ddp,fsdp", "warmup=0", "steps=2", "lr=0.01", "batch_size=4")
    leader, follower = site.run(*words, nodes=2, at="10.77.0.1:29500")
    assert (leader.status, follower.status, follower.stdout) == (0, 0, ""), leader.stdout
    loss, _, _ = plain_training("cpu", "optimizer=adamw lr=0.01")
    assert [record["case"]["strategy"] for record in leader.records] == ["ddp", "fsdp"]
    for record in leader.records:
        assert record["summary"]["final_loss"] == pytest.approx(loss, rel=1e-4)
        assert hosts_of(record) == [n["host"] for n in record["environment"]["nodes"]]
        assert hosts_of(record) == ["node1", "node2"]
        assert record["environment"]["variables"]["GLOO_SOCKET_IFNAME"] == "eth1"
        assert "shared_host" not in [own["code"] for own in record["warning_codes"]]
    assert not follower.out.exists() and "frame #" not in leader.stderr + follower.stderr


def test_ranks_go_by_name_and_failures_name_the_host(site):
    at = {"rank": 1, "after": 3}
    actions = {"1": "raise", "2": "segfault", "3": "hang"}
    probe = {"seeds": {seed: at | {"action": action} for seed, action in actions.items()}}
    probe["seeds"]["4"] = {"rank": 2, "action": "pause", "seconds": 0.1}
    points = [{"seed": seed} | ({"timeout_s": 8} if seed == 3 else {}) for seed in range(5)]
    for number in (1, 2, 3):
        (site[number].files / "faults.json").write_text(json.dumps({"include": points}))
    words = ("suite=faults.json", *PROBES)
    third = site.start(3, *words, probe=probe, NCCL_IB_HCA="mlx5_3")
    assert "Waiting for the leading node at node1:29400" in read_until(third, "Waiting")
    first = site.start(1, *words, probe=probe)
    # node2 comes late, and last.
    assert "Waiting for 1 of 3 nodes. Joined: node1, node3." in read_until(first, "node3")
    second = site.start(2, *words, probe=probe)
    leader, follower, _ = map(site.product.finish, (first, second, third))
    assert (leader.status, follower.status) == (1, 0)
    for seed, status in enumerate(["ok", "error", "crashed", "timeout", "ok"]):
        record = leader.by_seed[seed]
        assert (record["status"], hosts_of(record)) == (status, ["node1", "node2", "node3"])
        variables = [
            node["variables"].get("NCCL_IB_HCA") for node in record["environment"]["nodes"]
        ]
        assert variables == [None, None, "mlx5_3"]
        if status != "ok":
            assert record["reason"].startswith("Rank 1 on node2 ") and record["failed_rank"] == 1
            assert record["reason"] in follower.stderr
    assert "Rank 2 on node3 was a straggler" in " ".join(leader.stdout.split())
    assert "Segmentation fault" in (site.out / "logs/rank1.log").read_text()


def test_node_rank_decides_the_order_and_each_node_has_its_own_home(site):
    ranks = {1: 0, 2: 2, 3: 1}
    # Each has the model in a home folder that the others lack.
    for number in ranks:
        (site[number].files / f"home{number}").mkdir()
        (site[number].files / "probes.py").rename(site[number].files / f"home{number}/m.py")
    words = (*PROBES, "model.path='~/m.py:make'")
    started = [
        site.start(n, *words, f"launcher.node_rank={rank}", HOME=str(site[n].work / f"home{n}"))
        for n, rank in ranks.items()
    ]
    leader, *_ = list(map(site.product.finish, started))
    assert hosts_of(leader.record) == ["node1", "node3", "node2"]


def test_another_module_or_version_is_refused_by_name(site):
    for number, text in enumerate(["SCALE = 1", "SCALE = 2", "SCALE = 1"], 1):
        (site[number].files / "helper.py").write_text(text)
        with (site[number].files / "probes.py").open("a") as model:
            model.write("\nimport helper\n")
    # Python runs this at its start, here on node3 alone.
    (other := site[3].files / "other").mkdir()
    (other / "sitecustomize.py").write_text("import torch; torch.__version__ = '2.0.1'")
    path = {3: {"PYTHONPATH": f"{other}:{ROOT}"}}
    started = [site.start(number, *PROBES, **path.get(number, {})) for number in (1, 2, 3)]
    for run in map(site.product.finish, started):
        assert run.status == 2 and "node2 has a different helper.py" in run.stderr
        assert "node3 has torch 2.0.1, not " in run.stderr and not run.out.exists()


def test_other_arguments_or_code_are_refused_by_name(site):
    code = site[3].files / "code/orchestrator"
    shutil.copytree(ROOT / "orchestrator", code)
    with (code / "errors.py").open("a") as source:
        source.write("# changed\n")
    started = [site.start(1, *PROBES), site.start(2, *PROBES, "steps=7")]
    started.append(site.start(3, *PROBES, PYTHONPATH=str(code.parent)))
    leader, second, third = map(site.product.finish, started)
    assert (leader.status, second.status, third.status) == (2, 2, 2) and not site.out.exists()
    for text, follower in (
        ("node2 has steps=7, not auto", second),
        ("node3 has different source", third),
    ):
        assert text in leader.stderr.splitlines()[-1] and text in follower.stderr


def test_a_follower_of_another_command_is_turned_away(site):
    stale = site.start(2, *PROBES, "seed=9")
    started = [site.start(number, *PROBES) for number in (1, 2)]
    away = site.product.finish(stale)
    assert away.status == 2 and "node2 has seed=9, not 0" in away.stderr
    read_until(started[0], "Joined: node1, node2. Turned away: node2.")
    started.append(site.start(3, *PROBES))
    leader, *_ = list(map(site.product.finish, started))
    assert leader.status == 0 and hosts_of(leader.record) == ["node1", "node2", "node3"]


def test_a_node_that_never_joins_is_missed_by_name(site):
    (site[2].files / "probes.py").unlink()
    limits = {1: 15, 2: 15, 3: 60}
    started = [
        site.start(n, *PROBES, f"launcher.join_timeout_s={limit}", f"launcher.node_rank={n - 1}")
        for n, limit in limits.items()
    ]
    leader, second, third = map(site.product.finish, started)
    assert (leader.status, second.status, third.status) == (1, 2, 1)
    for run in (leader, third):
        assert "1 of 3 nodes. Missing: node rank 1. Joined: node1, node3." in run.stderr
        assert "frame #" not in run.stderr and "Traceback" not in run.stderr


def test_a_short_drop_costs_nothing_and_a_cut_ends_all_and_resumes(site):
    probe = {"seeds": GATED["seeds"] | {"2": {"rank": 0, "action": "wait", "file": "later"}}}
    started = [site.start(number, "-m", *PROBES, "seed=0,1,2", probe=probe) for number in (1, 2, 3)]
    site.wait_at_gate()
    site.network.link(site[2], up=False)
    site.open_gate()
    time.sleep(10)
    site.network.link(site[2], up=True)
    wait_until(lambda: (site.out / "results.jsonl").read_text().count("\n") == 2)
    for number in (2, 3):
        site.network.link(site[number], up=False)
    # A signal reaches a process whose store no longer answers.
    time.sleep(2)
    started[2].send_signal(signal.SIGINT)
    wait_until(lambda: not site.product.processes(), seconds=58)
    leader, second, third = map(site.product.finish, started)
    assert (leader.status, second.status, third.status) == (1, 1, 130)
    assert "node2" in leader.stderr and "node3" in leader.stderr and "silent" in leader.stderr
    assert "The leading node, node1, has been silent" in second.stderr
    before = records_in(site.out)
    for number in (2, 3):
        site.network.link(site[number], up=True)
    assert [run.status for run in site.run("resume")] == [0, 0, 0]
    after = records_in(site.out)
    assert after[:2] == before and [r["case"]["seed"] for r in after] == [0, 1, 2]
    assert {(r["status"], *hosts_of(r)) for r in after} == {("ok", "node1", "node2", "node3")}


@pytest.mark.parametrize("victim", [1, 2])
def test_a_killed_node_ends_the_other_and_fails_no_case(site, victim):
    started = [site.start(n, "-m", *PROBES, "seed=0,1", nodes=2, probe=GATED) for n in (1, 2)]
    site.wait_at_gate()
    started[victim - 1].kill()
    site.open_gate()
    wait_until(lambda: not site.product.processes(), seconds=60)
    other = list(map(site.product.finish, started))[2 - victim]
    assert other.status == 1 and f"node{victim}" in other.stderr.splitlines()[-1]
    assert "frame #" not in other.stderr and "Traceback" not in other.stderr
    assert [record["status"] for record in records_in(site.out)] == ["ok"]


def test_a_killed_torchrun_and_a_full_disk_are_blamed_on_their_host(site):
    probe = {
        "seeds": {"0": GATED["seeds"]["1"], "2": {"rank": 0, "action": "wait", "file": "later"}}
    }
    probe["seeds"]["3"] = {"rank": 1, "action": "print"}
    started = [site.start(n, "-m", *PROBES, "seed=0,1,2,3", nodes=2, probe=probe) for n in (1, 2)]
    site.wait_at_gate()
    (agent,) = psutil.Process(started[1].pid).children()
    agent.kill()
    wait_until(lambda: (site.out / "logs/rank0.log").read_text().count("waiting") == 2)
    with site[2].full_disk():
        (site[1].files / "later").touch()
        leader, _ = map(site.product.finish, started)
    killed, later, *rest = leader.records
    assert killed["reason"].startswith("torchrun on node2 was killed") and later["status"] == "ok"
    full = [record["reason"] for record in rest if record["status"] != "ok"] or [leader.stderr]
    assert "on node2 failed" in full[0] and "No space left" in full[0]
