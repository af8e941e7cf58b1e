"""What only a GPU can show. Tests that take `device` run on it too."""

import pytest

from .product import MODELS, PROBES, TINY

pytestmark = pytest.mark.gpu
SMALL = ("+model=gpt2-tiny", "batch_size=8", "seq_len=256", "warmup=3", "steps=5")
# Logits in bfloat16, their log-softmax and its float32 copy all live at once.
LOGITS_BYTES = 8 * 256 * 50304 * 2


def test_a_gpu_is_the_default(product):
    run = product.run(*SMALL, "+strategy=fsdp", device=None)
    summary, record = run.summary, run.record
    rank = record["ranks"][0]
    assert (record["case"]["precision"], rank["device"]) == ("bf16-mixed", "cuda:0")
    assert 3 * LOGITS_BYTES < rank["peak_allocated_bytes"] <= rank["peak_reserved_bytes"]
    assert rank["alloc_retries"] == 0 and rank["launch_ms"] > 0
    assert 0 < rank["sm_clock_mhz"] <= rank["max_sm_clock_mhz"]
    assert record["environment"]["driver"] and not record["shared_device"]
    if "H100" in rank["device_name"] or "H200" in rank["device_name"]:
        assert 0 < summary["mfu"] < 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp_compile"])
def test_two_nccl_ranks_share_one_gpu(product, strategy):
    common = (*TINY, "warmup=1", "steps=4", "lr=0.001")
    options = {"device": "cuda", "CUDA_VISIBLE_DEVICES": "0"}
    pair = product.start(*common, f"+strategy={strategy}", "world_size=2", **options)
    alone = product.run(*common, "batch_size=4", **options)
    pair = product.finish(pair)
    assert pair.summary["final_loss"] == pytest.approx(alone.summary["final_loss"], rel=2e-3)
    assert pair.record["shared_device"] and "SHARING" in pair.stdout
    assert pair.record["environment"]["topology"]["backend"] == "nccl"
    assert pair.summary["mfu"] is None and pair.summary["tokens_per_s_per_device"] is None


@pytest.mark.parametrize("extra", ["grad_accum=1", "grad_accum=2", "phase=backward"])
def test_cuda_graphs_keep_the_loss_and_their_memory_is_counted(product, extra):
    common = (*SMALL, "executor=compile", extra)
    graphed = product.start(*common, "executor.mode=reduce-overhead", device="cuda")
    plain = product.run(*common, device="cuda").summary
    graphed = product.finish(graphed).summary
    assert graphed["final_loss"] == pytest.approx(plain["final_loss"], rel=1e-3)
    assert 0.9 < graphed["peak_allocated_bytes"] / plain["peak_allocated_bytes"] < 2


def test_cpu_offload_keeps_the_loss_and_frees_the_gpu(product):
    common = (*TINY, "model.width=512", "model.layers=8", "+strategy=fsdp", "world_size=2")
    common += ("grad_clip=0.5", "warmup=1", "steps=2")
    offloaded = product.start(*common, "strategy.cpu_offload=true", device="cuda")
    plain = product.run(*common, device="cuda").summary
    offloaded = product.finish(offloaded).summary
    assert offloaded["final_loss"] == pytest.approx(plain["final_loss"], rel=1e-3)
    # Half of the weights and of two moments, in float32.
    assert (
        plain["peak_allocated_bytes"] - offloaded["peak_allocated_bytes"] > 6 * plain["parameters"]
    )


def test_a_device_side_assert_is_an_error(product):
    run = product.run(*PROBES, device="cuda", probe={"rank": 0, "action": "assert", "after": 3})
    assert (run.record["status"], run.record["failed_rank"]) == ("error", 0)
    assert "device-side assert" in run.record["reason"]


def test_the_path_of_other_vendors_gives_what_cuda_does(product):
    rows = (
        "{model: gpt2-tiny, strategy: fsdp_compile, world_size: 1, executor.backend: aot_eager}",
    )
    rows += (f"{{model: file, model.path: '{MODELS / 'probes.py'}'}}",)
    rows += ("{op: mm, shapes: [[8192, 8192, 8192]], variants: [eager], timer: wall}",)
    (product.folder / "all.yaml").write_text("include:\n" + "".join(f"  - {row}\n" for row in rows))
    run = product.run("suite=all.yaml", "device=accelerator,cuda", *SMALL[1:], device=None)
    assert run.status == 0, run.stdout
    for generic, cuda in zip(run.records[::2], run.records[1::2], strict=True):
        assert (generic["case"]["device"], generic["ranks"][0]["device"]) == (
            "accelerator",
            "cuda:0",
        )
        for key in ("final_loss", "peak_allocated_bytes"):
            assert generic["summary"][key] == pytest.approx(cuda["summary"][key], rel=1e-2)
    # A clock that did not wait for the device would be far beyond its peak.
    assert run.records[-2]["summary"]["tflops_per_s"] < 2500
