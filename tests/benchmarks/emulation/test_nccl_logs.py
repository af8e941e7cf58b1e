"""The output of nccl-tests, as people save it."""

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.emulation import measurements
from orchestrator.benchmarks.emulation.links import links_of
from orchestrator.benchmarks.emulation.measurements import measured
from orchestrator.benchmarks.emulation.nccl_logs import tables_in
from orchestrator.workloads.formulas import bus_factor
from scripts.benchmarks import collective_error

from ...cases import machine, plan
from ...product import ROOT

REAL = ROOT.parent / "shared/data/nccl"
SIZES = (2**10, 2**20, 2**25, 2**30)
MS = tuple(0.05 + size / 2e8 for size in SIZES)
INFO = "node1:4242:4250 [0] NCCL INFO Channel 00/0 : 7[7] -> 0[0] via P2P/CUMEM\n"


def log(kind="all_reduce", nodes=2, columns="sum -1", heading=True, hosts=True, broken=""):
    """`broken` comes between a row's settings and its times."""
    ranks = 8 * nodes
    lines = [f"# Collective test starting: {kind}_perf"] * heading + ["# nThread 1 nGpus 1"]
    lines += [
        f"#  Rank {n:2} Group  0 Pid 77 on node{n // 8} device  {n % 8} [0x9d] NVIDIA H100 PCIe"
        for n in range(ranks * hosts)
    ]
    lines += ["#  size  count  type  redop  root  time  algbw  busbw #wrong"]
    for size, ms in zip(SIZES, MS, strict=True):
        speed = size / ms / 1e6
        times = f"{ms * 1e3:.2f} {speed:.2f} {speed * bus_factor(kind, ranks):.2f} 0"
        lines += [f"{size:12} {size // 4:12}  float {columns} {broken} {times}  {times}"]
    return "\n".join([*lines, *[f"# Collective test concluded: {kind}_perf"] * heading]) + "\n"


def labelled(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (log(), "utf-8"),
        (log().replace("\n", "\r\n"), "utf-16"),
        ("Job für µ\n" + log(), "cp1252"),
        (log(columns="sum", heading=False), "utf-8-sig"),
        (log(heading=False, hosts=False), "utf-8"),
        (log(columns="sum 3"), "utf-8"),
        (labelled(" 0: ", INFO + log(broken=INFO)), "utf-8"),
        (labelled("[1,0]<stdout>:", log()), "utf-8"),
        (labelled("2026-01-02T03:04:05.678Z ", log()), "utf-8"),
        (log(nodes=4).partition("#  size")[0] + log(), "utf-8"),
        (
            log().replace("#  size", "#  Rank 16 Group  1 Pid 7 on n9 device  0 [0x9d] X\n#"),
            "utf-8",
        ),
        (log() + log() + "   2147483648  536870912  float sum -1 ", "utf-8"),
    ],
    ids=lambda own: str(len(own)),
)
def test_every_spelling_gives_the_same_curve(tmp_path, text, encoding):
    (file := tmp_path / "slurm-17.out").write_bytes(text.encode(encoding))
    (curve,) = measured(str(file), "cuda", None).curves
    assert (curve.kind, curve.ranks, curve.nodes, curve.bytes) == ("all_reduce", 16, 2, SIZES)
    assert curve.ms == pytest.approx(MS, rel=1e-3)


@given(st.text("0123456789 .#:-\nfloat sumRank_perf", max_size=200))
def test_noise_between_two_tests_changes_neither(noise):
    tables = list(tables_in(f"{log('all_gather')}{noise}\n{log()}"))
    assert [own.kind for own in (tables[0], tables[-1])] == ["all_gather", "all_reduce"]
    assert list(tables[-1].ms) == list(SIZES)


def test_a_folder_a_list_and_a_preset_for_the_rest(tmp_path):
    (tmp_path / "AllGather.log").write_text(log("all_gather", 1, columns="", heading=False))
    (tmp_path / "across.txt").write_text(log())
    (tmp_path / "job.sh").write_text("srun all_reduce_perf -b 8\n")

    def links(words):
        words = f"model=llama-tiny strategy=fsdp emulate=true world_size=64 {words}"
        return links_of(plan(words, machine(1)).case.emulation)

    both = links(f"network.results={tmp_path}")
    assert both == links(f"network.results=[{tmp_path}/AllGather.log,{tmp_path}/across.txt]")
    assert [own.kind for own in both.curves] == ["all_gather", "all_reduce"]
    assert not links(f"network.results={tmp_path} network.node_gb_per_s=5").curves[1:]
    mixed = links(f"network=a100_efa network.results={tmp_path}/AllGather.log")
    assert (mixed.intra, mixed.inter) == (both.intra, links("network=a100_efa").inter)


def on_a_preset(tmp_path, text, more=""):
    (file := tmp_path / "out.txt").write_text(text)
    words = "model=llama-tiny strategy=fsdp emulate=true world_size=64 network=h100_efa"
    return links_of(plan(f"{words} network.results={file} {more}", machine(1)).case.emulation)


def test_a_presets_nics_scale_from_its_own_port_and_not_from_a_measured_one(tmp_path):
    found = on_a_preset(tmp_path, log(nodes=4), "network.inter_gb_per_s=22.5")
    assert (found.inter.gb_per_s, found.node_gb_per_s) == (22.5, 260 / 2)


@pytest.mark.parametrize(("nodes", "sent"), [(2, 1), (4, 2 * 31 / 32)])
def test_each_of_two_nodes_sends_an_all_reduce_only_once(tmp_path, nodes, sent):
    # The log reduces 200 GB/s, through the eight ports of a node.
    port = on_a_preset(tmp_path, log(nodes=nodes)).inter
    assert port.gb_per_s == pytest.approx(sent * 200 / 8, rel=1e-3)


def test_a_log_that_shows_no_latency_leaves_the_presets(tmp_path):
    # Its 50 us are less than the preset's hops within the nodes.
    assert on_a_preset(tmp_path, log()).inter.latency_us == 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Segmentation fault\n", "no table of nccl-tests"),
        (log("all_gather", columns="none -1", heading=False), "does not say which collective"),
        (log("broadcast", hosts=False), "lacks the lines"),
        (log() * 20, "has over"),
        (log() + log(nodes=1).replace("H100", "A100"), "A100 PCIe and NVIDIA H100"),
        (log() + log().replace("5418.71 198.15", "54187.1 19.81"), "differ by 10.0 times"),
    ],
    ids=["empty", "nameless", "placeless", "large", "two GPUs", "two speeds"],
)
def test_refusals(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(measurements, "MOST_BYTES", 20_000)
    (file := tmp_path / "out.txt").write_text(text)
    with pytest.raises(RequestError, match=message):
        measured(str(file), "cuda", None)


@pytest.mark.skipif(not REAL.exists(), reason="other people's logs are not part of the project")
def test_real_logs_predict_a_shape_that_they_lack():
    names = ("1node_4gpu", "1node_8gpu", "10node_1gpu_each", "10node_8gpu_each", "10node_2gpu_each")
    *fitted, other = (str(REAL / f"h100_{name}_5ops.txt") for name in names)
    links = collective_error.fitted_to(fitted)
    assert (
        len(links.curves) == 20 and statistics.median(collective_error.errors(links, other)) < 0.1
    )
    for own in fitted:
        assert statistics.median(collective_error.errors(links, own, by_formula=True)) < 0.05
    (excerpt,) = measured(str(REAL / "a100_2node_efa_p4de_all_reduce.txt"), "cuda", None).curves
    assert (excerpt.ranks, excerpt.nodes, len(excerpt.ms)) == (16, 2, 29)
