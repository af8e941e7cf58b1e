"""One device that emulates a job finds what the job's real ranks find."""

import json
import shlex
import subprocess
import sys

import pytest

import orchestrator
from scripts.benchmarks import forecast_error

from ...cases import plan
from ...conftest import DEVICES
from ...product import MODELS, ROOT, Product, records_in
from ...stored import codes_of, command
from . import test_nccl_logs

RELEASED = ROOT / "tests/released/data/runs/sweep"

# A variable gets them new workers. Reused ones keep the groups of earlier meshes, in host memory.
EXPERTS = "mesh, strategy.expert: 2, model.mlp: moe, model.routing: balanced, env.NEW: 1"
EXPERTS_AND_HEADS = f"{EXPERTS}1, strategy.tensor: 2"
STAGED = "pp, model.layers: 4, grad_accum: 8, strategy.schedule"
HF = f"model: hf, model.id: {MODELS / 'qwen3.json'}, batch_size: 2, seq_len: 64"
LAYOUTS = {
    2: [
        *("ddp", "fsdp", "fsdp, grad_accum: 5, checkpointing: full", "fsdp1", "tp", "pp", "cp"),
        "zero1, precision: bf16-master",
        f"{STAGED}: interleaved_1f1b",
        f"{STAGED}: zero_bubble, strategy.balance: cost",
        # What one stage hands the next is as large as the tied weight.
        "pp, model.tied: true, batch_size: 4, grad_accum: 5",
        f"tp, {HF}",
        f"pp, {HF}",
    ],
    4: [
        f"{EXPERTS}, checkpointing: per_op",
        EXPERTS_AND_HEADS,
        "mesh, strategy.pipeline: 2, grad_accum: 6, env.NEW: 2",
        "fsdp",
        "hsdp",
        "fsdp_tp",
        "mesh, strategy.pipeline: 2, strategy.tensor: 2, strategy.schedule: gpipe",
    ],
}
NAMES = [f"{layout}, world_size: {ranks}" for ranks, own in LAYOUTS.items() for layout in own]
# Context parallelism has no CPU path. The others are left out there for the time that they take.
ONLY_ON_A_GPU = [f"{name}, world_size: 2" for name in ("cp", "tp", "fsdp1")]
ONLY_ON_A_GPU += [f"{name}, world_size: 4" for name in ("fsdp", "fsdp_tp")]
SIZES = {
    "cpu": "model.width=128 model.vocab_size=256 batch_size=2 seq_len=64",
    # Large enough for the 64 MiB of cuBLAS's workspaces to be a small part of the peak.
    "cuda": "model.width=1024 model.mlp_width=2048 model.vocab_size=8192 batch_size=8 seq_len=1024",
}


@pytest.fixture(scope="module", params=DEVICES)
def pairs(request, tmp_path_factory):
    """For each layout, its real record and its emulated one."""
    product = Product(tmp_path_factory.mktemp("emulation"))
    chosen = [
        (n, name)
        for n, name in enumerate(NAMES)
        if request.param == "cuda" or name not in ONLY_ON_A_GPU
    ]
    llama = f"model=llama-tiny {SIZES[request.param]} ".replace(" ", ", ").replace("=", ": ")
    llama = f"<<: {{{llama}}}, "
    rows = (f"{'' if HF in name else llama}strategy: {name}, seed: {n}" for n, name in chosen)
    (product.folder / "all.yaml").write_text("include:" + "".join(f"\n- {{{r}}}" for r in rows))
    words = ("warmup=1", "steps=1", "breakdown=true", "emulate=false,true")
    run = product.run("suite=all.yaml", *words, device=request.param)
    assert run.status == 0, run.stdout
    assert "EMULATED" in run.stdout
    by_seed = {(record["case"]["seed"], record["emulated"]): record for record in run.records}
    return {name: (by_seed[seed, False], by_seed[seed, True]) for seed, name in chosen}


@pytest.mark.xdist_group("emulation")
@pytest.mark.parametrize("name", NAMES)
def test_traffic_and_memory_are_those_of_real_ranks(pairs, name):
    if name not in pairs:
        pytest.skip("no GPU")
    real, emulated = pairs[name]
    assert len(emulated["ranks"]) == real["case"]["strategy_args"].get("pipeline", 1)
    for stage in emulated["ranks"]:
        rank = real["ranks"][stage["rank"]]
        assert (
            rank["collectives"]
            and [m | {"nodes": 1} for m in rank["collectives"]] == stage["collectives"]
        )
        for key in ("parameter_bytes", "gradient_bytes", "optimizer_bytes"):
            assert stage[key] == rank[key] > 0
        assert stage["activation_bytes"] == pytest.approx(rank["activation_bytes"], rel=0.15)
        peak = "peak_allocated_bytes" if real["case"]["device"] == "cuda" else "peak_resident_bytes"
        assert stage[peak] == pytest.approx(rank[peak], rel=0.05)
        assert "memory_left_over" not in codes_of(stage)
        assert stage["tokens_per_step"] == rank["tokens_per_step"]
    summary = emulated["summary"]
    assert summary["compute_ms"] > 0
    assert {summary[key] for key in ("step_ms_mean", "tokens_per_s", "final_loss", "mfu")} == {None}


@pytest.mark.xdist_group("emulation")
def test_the_breakdown_is_what_the_model_implies(pairs):
    ddp, fsdp, pipeline = (pairs[f"{name}, world_size: 2"][0] for name in ("ddp", "fsdp", "pp"))
    weights = 4 * ddp["summary"]["parameters"]
    assert ddp["summary"]["collectives"].keys() == {"all_reduce"}
    assert ddp["summary"]["collectives"]["all_reduce"]["bytes"] == weights
    assert (ddp["summary"]["parameter_bytes"], ddp["summary"]["gradient_bytes"]) == (weights,) * 2
    summary, own = fsdp["summary"], fsdp["case"]["workload_args"]
    assert (summary["parameter_bytes"], summary["gradient_bytes"]) == (weights / 2,) * 2
    assert summary["optimizer_bytes"] == pytest.approx(weights, rel=1e-3)
    # Both blocks are gathered twice, and the rest stays gathered for backward.
    rest = 4 * own["width"] * (2 * own["vocab_size"] + 1)
    assert summary["collectives"] == {
        "all_gather": {"count": 5, "bytes": 2 * weights - rest},
        "reduce_scatter": {"count": 3, "bytes": weights},
    }
    # Gathered weights are not activations.
    assert summary["activation_bytes"] == pytest.approx(ddp["summary"]["activation_bytes"], rel=0.1)
    recomputed = pairs["fsdp, grad_accum: 5, checkpointing: full, world_size: 2"][0]["summary"]
    assert recomputed["activation_bytes"] < 0.6 * summary["activation_bytes"]
    handed_on = 4 * own["width"] * fsdp["case"]["batch_size"] * fsdp["case"]["seq_len"]
    each_way = {"count": 8, "bytes": 8 * handed_on}
    assert pipeline["summary"]["collectives"] == {"send": each_way, "recv": each_way}
    staged = pairs[NAMES[-1]][0]["ranks"][0]["collectives"]
    assert [m["once"] for m in pipeline["ranks"][0]["collectives"]] == [False, False]
    # Without data parallelism, only the norms' gradients are summed once a step.
    assert {m["kind"] for m in staged if m["once"]} == {"all_reduce"}
    for rank in fsdp["ranks"]:
        parts = [rank[f"{part}_ms"] for part in ("forward", "backward", "optimizer")]
        assert min(parts) > 0 and sum(parts) <= rank["step_ms"][0]


@pytest.mark.xdist_group("emulation")
def test_zero1_keeps_a_share_of_the_state_beside_whole_weights(pairs):
    summary = pairs["zero1, precision: bf16-master, world_size: 2"][0]["summary"]
    count = summary["parameters"]
    held = [summary[f"{part}_bytes"] / count for part in ("parameter", "gradient", "optimizer")]
    assert held == pytest.approx([2, 2, 12 / 2], rel=0.01)
    sent = {kind: own["bytes"] / count for kind, own in summary["collectives"].items()}
    assert sent == pytest.approx({"all_reduce": 2, "all_gather": 2}, rel=0.01)


@pytest.mark.xdist_group("emulation")
def test_experts_exchange_each_routed_token_and_their_load_is_recorded(pairs):
    real, emulated = pairs[f"{EXPERTS_AND_HEADS}, world_size: 4"]
    case, summary = real["case"], real["summary"]
    own, rows = case["workload_args"], case["batch_size"] * case["seq_len"] // 2
    routed = rows * own["top_k"] * own["width"] * (2 if case["dtype"] == "bfloat16" else 4)
    # There and back, in forward and in backward, and once the counts.
    assert summary["collectives"]["all_to_all"] == {
        "count": 5 * own["layers"],
        "bytes": own["layers"] * (4 * routed + 8 * own["experts"]),
    }
    assert (summary["expert_load"], summary["expert_rank_load"]) == (1, 1)
    assert "mean_expert_load" not in codes_of(emulated)


def test_a_search_over_layouts_names_the_best_forecast(tmp_path):
    words = ["model=llama-tiny", "model.vocab_size=256", "seq_len=16", "device=cpu", "steps=1"]
    words += ["warmup=0", "executor=eager", "checkpointing=none", "batch_size=1", "emulate=true"]
    words += ["world_size=16", "global_batch_size=16", "search=best", "search.finalists=0"]
    words += ["network.ranks_per_node=2", "network.intra_gb_per_s=100"]
    # So slow between nodes that a pipeline, which halves the weights to gather, must win.
    frame = orchestrator.run([*words, "network.inter_gb_per_s=1e-6", f"out={tmp_path / 'out'}"])
    degrees = [(own["tensor"], own["pipeline"]) for own in frame["strategy_args"]]
    assert sorted(degrees) == [(1, 1), (1, 2), (2, 1), (2, 2)] and frame["emulated"].all()
    (winner,) = frame.attrs["search"]["winners"]
    assert (
        winner["id"] == frame["id"][frame["forecast_step_ms"].idxmin()]
        and "strategy.pipeline=2" in winner["arguments"]
    )
    assert winner["finding"].startswith("FORECAST")


def test_forecasts_hold_for_real_ranks_with_known_delays(tmp_path):
    manners = {"overlaps": ["ddp", "fsdp", "ep"]}
    rows = list(forecast_error.compare(manners, tmp_path, steps=2, seq_len=8))
    assert [row.layout for row in rows] == manners["overlaps"]
    for row in rows:
        assert row.delays_ms == pytest.approx([row.communication_ms] * 4) and row.delays_ms[0] > 300
        # A sleep never ends early. How much longer the step takes is up to the host.
        assert min(row.real_ms, row.forecast_ms) > row.delays_ms[0]


def test_a_rank_with_a_part_of_the_vocabulary_computes_on_finite_values(product):
    # With so small an epsilon, a few norms do to a row of zeros what those of a deep model do.
    config = json.loads((MODELS / "qwen3.json").read_text())
    config |= {"rms_norm_eps": 1e-36, "tie_word_embeddings": True}
    (product.folder / "tied.json").write_text(json.dumps(config))
    llama = {"model": "llama-tiny", "model.vocab_size": 256, "model.norm_eps": 1e-36}
    points = [llama, {"model": "hf", "model.id": "tied.json"}, llama | {"lr": 1e30}]
    (product.folder / "all.json").write_text(json.dumps({"include": points}))
    words = "strategy=tp world_size=2 emulate=true batch_size=16 seq_len=8 warmup=1 steps=2"
    run = product.run("suite=all.json", *words.split())
    warned = [own["case"]["lr"] for own in run.records if "weights_not_finite" in codes_of(own)]
    assert run.status == 0 and warned == [1e30]


def test_the_load_of_a_router_that_is_one_shard_repeated_is_not_given(product):
    words = "model=mixtral-tiny model.vocab_size=256 world_size=8 emulate=true batch_size=4 steps=1"
    words += " seq_len=8 warmup=0 strategy=ddp,fsdp model.routing=learned,balanced -m"
    records = product.run(*words.split()).records
    (own,) = (own for own in records if "repeated_router" in codes_of(own))
    assert [other for other in records if other["summary"]["expert_load"] is None] == [own]
    assert own["case"]["strategy"] == "fsdp" and own["ranks"][0]["expert_load"] is None
    assert own["case"]["workload_args"].get("routing") != "balanced"


def test_an_interpreted_emulation_has_no_loss(product):
    words = "model=llama-tiny model.vocab_size=256 model.layers=4 seq_len=8 batch_size=1 steps=1"
    words += " warmup=0 strategy=pp world_size=4 emulate=true executor=triton"
    run = product.run(*words.split(), "executor.kernels=[norm]", "env.TRITON_INTERPRET=1")
    assert run.status == 0 and run.record["interpreted"] and run.summary["final_loss"] is None


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("stored"))
    words = ["model=llama-tiny", "model.vocab_size=256", "model.layers=10", "seq_len=8", "steps=1"]
    words += ["strategy=mesh", "strategy.pipeline=5", "world_size=20", "grad_accum=64", "warmup=0"]
    words += ["batch_size=1", "emulate=true", "network=h100_ib400", "train_tokens=1e9"]
    run = product.run(*words)
    assert run.status == 0, run.stdout + run.stderr
    return run


@pytest.mark.xdist_group("stored emulation")
def test_only_the_stages_and_micro_batches_that_differ_are_run(stored):
    ranks, summary = stored.record["ranks"], stored.summary
    assert [(own["rank"], own["micro_batches_run"]) for own in ranks] == [(0, 6), (4, 6), (16, 6)]
    assert list(summary["forecast_timeline"]) == list("01234") and "scaled to 64" in stored.stdout
    assert summary["forecast_tokens_per_s"] == pytest.approx(
        4 * 64 * 8e3 / summary["forecast_step_ms"]
    )
    assert summary["forecast_days"] == pytest.approx(
        1e9 / summary["forecast_tokens_per_s"] / 86_400
    )
    assert "network_of_other_devices" in codes_of(stored.record)


@pytest.mark.xdist_group("stored emulation")
def test_a_stored_emulation_is_forecast_again_without_torch(stored, tmp_path):
    def again(*words):
        out = tmp_path / str(len(words))
        program = (
            "import sys; sys.modules['torch'] = None; from orchestrator.cli.main import main; "
            "sys.exit(main(sys.argv[1:]))"
        )
        arguments = [sys.executable, "-c", program, "forecast", stored.out, *words, f"out={out}"]
        done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and "lost to" in done.stdout, done.stderr
        return records_in(out)[0]

    same = again()
    assert (same["id"], same["summary"]) == (stored.record["id"], stored.summary)
    slower = again("network.inter_gb_per_s=1e-4", "network.ranks_per_node=2", "gpu_hour_price=3")
    summary = slower["summary"]
    assert summary["forecast_step_ms"] > 2 * stored.summary["forecast_step_ms"]
    assert "on 2 nodes" in next(iter(summary["forecast_lost_ms"]))
    assert summary["forecast_cost"] == pytest.approx(summary["forecast_days"] * 24 * 20 * 3)
    assert slower["id"] == plan(shlex.join(slower["arguments"])).case.id != same["id"]


@pytest.mark.xdist_group("stored emulation")
def test_a_network_of_your_own_keeps_nothing_of_the_stored_one(stored, tmp_path, capsys):
    (tmp_path / "network").mkdir()
    own = "defaults: [custom]\nintra_gb_per_s: 100\ninter_gb_per_s: 5\n"
    (tmp_path / "network/mine.yaml").write_text(own)
    words = "network=mine", "--config-dir", tmp_path, f"out={tmp_path / 'out'}"
    assert command(capsys, "forecast", stored.out, *words).status == 0
    assert records_in(tmp_path / "out")[0]["case"]["emulation"]["network"] == {
        "intra": {"gb_per_s": 100, "latency_us": 0},
        "inter": {"gb_per_s": 5, "latency_us": 0},
        "curves": [],
    }


def forecast_in_turn(capsys, run, folder, *words):
    """The record after each word, which is applied to the forecast before it."""
    for at, word in enumerate(words):
        assert command(capsys, "forecast", run, word, f"out={folder / str(at)}").status == 0
        yield records_in(run := folder / str(at))[0]


def test_the_warnings_of_measurements_stay_with_them(tmp_path, capsys):
    small = test_nccl_logs.log(nodes=1).splitlines(keepends=True)[:-3]
    (log := tmp_path / "small.txt").write_text("".join(small) + test_nccl_logs.log())
    words = f"network.results={log}", "network.jitter=0", "network=h100_ib400"
    records = forecast_in_turn(capsys, RELEASED, tmp_path, *words)
    assert [codes_of(own).count("small_collectives") for own in records] == [1, 1, 0]


def test_only_a_presets_nics_scale_with_the_port(tmp_path, capsys):
    words = "network=h100_ib400", "network.inter_gb_per_s=24", "network.node_gb_per_s=100"
    records = forecast_in_turn(capsys, RELEASED, tmp_path, *words, "network.inter_gb_per_s=48")
    found = [own["case"]["emulation"]["network"]["node_gb_per_s"] for own in records]
    assert found == [325, 162.5, 100, 100]


@pytest.mark.parametrize("key", ["node_gb_per_s", "jitter", "memory_gib"])
def test_null_removes_a_typed_value_or_a_presets(key, tmp_path, capsys):
    words = "network=h100_ib400", "network.node_gb_per_s=100", "network.jitter=0.2"
    words += f"network.{key}=null", "network.inter_gb_per_s=24"
    *_, before, after, later = (
        own["case"]["emulation"]["network"]
        for own in forecast_in_turn(capsys, RELEASED, tmp_path, *words)
    )
    assert before.pop(key) and after == before and key not in later


@pytest.mark.parametrize(("key", "tokens"), [("gpu_hour_price", 1e9), ("train_tokens", None)])
def test_null_removes_the_price_or_the_whole_training(key, tokens, tmp_path, capsys):
    words = "train_tokens=1e9", "gpu_hour_price=2", f"{key}=null"
    _, before, after = forecast_in_turn(capsys, RELEASED, tmp_path, *words)
    assert before["summary"]["gpu_hour_price"] == 2 and after["summary"]["gpu_hour_price"] is None
    assert after["summary"]["train_tokens"] == tokens
    left = [own for own in after["arguments"] if own.startswith(("train_tokens", "gpu_hour"))]
    assert left == (["train_tokens=1000000000"] if tokens else [])


@pytest.mark.parametrize("key", ["inter_gb_per_s", "intra_latency_us", "ranks_per_node", "results"])
def test_a_null_that_cannot_be_applied_is_refused(key, capsys):
    said = command(capsys, "forecast", RELEASED, f"network.{key}=null")
    assert said.status == 2 and f"network.{key}=null cannot be applied" in said.err
    assert (
        command(capsys, "forecast", RELEASED, "network=h100_efa", f"network.{key}=null").status == 0
    )


def test_a_released_emulation_gets_a_range_again(capsys):
    said = command(capsys, "forecast", RELEASED, "network.intra_gb_per_s=1")
    assert said.status == 0 and "without a timeline" in said.words
    assert command(capsys, "forecast", RELEASED, "network=h100").status == 2
    assert command(capsys, "forecast", RELEASED, "network=h100_efa", "network.gpu=null").status == 0
