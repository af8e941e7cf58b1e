"""On four real ranks, every layout gives the loss and the gradients of one process."""

import json
import re
import statistics
import subprocess
from pathlib import Path

import pytest

from orchestrator import RequestError
from orchestrator.benchmarks.model.summary import summarise
from orchestrator.benchmarks.registry import kind_for
from orchestrator.launch.placement import Allocation, Member
from orchestrator.parallel.strategies import layout_of
from orchestrator.plan.request import read_config

from ..cases import gpu_ranks, machine, plan
from ..conftest import DEVICES
from ..product import MODELS, Product, torchrun_on

pytestmark = pytest.mark.xdist_group("layouts")
COMMON = "seq_len=16 global_batch_size=8 optimizer=sgd lr=0.5 precision=fp32"
GPT2, LLAMA = (f"model={name}-tiny model.vocab_size=256" for name in ("gpt2", "llama"))
CLIP, COMPILE = "grad_clip=0.1", "executor=compile executor.backend=aot_eager"
MOE, EP = "model=mixtral-tiny model.vocab_size=256 model.experts=8", "strategy=mesh strategy.expert"
STAGED = "model.layers=4 batch_size=1 strategy=mesh strategy.pipeline=2"
INTERLEAVED, ZERO_BUBBLE = (
    f"{STAGED} strategy.schedule={n}" for n in ("interleaved_1f1b", "zero_bubble")
)
HF_LLAMA, HF_QWEN = (f"model=hf model.id={MODELS}/{name}.json" for name in ("llama", "qwen3"))
PLANNED = f"model=file model.path={MODELS}/planned.py"
# These layers launch no Triton kernel, so the interpreter is only for the planner.
COALESCE = "executor=triton executor.kernels=[linear] executor.coalesce=true env.TRITON_INTERPRET=1"
GATHERED = "precision=bf16-mixed strategy.param_dtype=bfloat16 strategy.reduce_dtype=float32"
LAYOUTS = [
    f"{MOE} {EP}=4 {CLIP}",
    f"{MOE} {EP}=2 checkpointing=full batch_size=1 model.routing=balanced",
    f"{MOE} model.experts=2 {EP}=2 checkpointing=per_op {CLIP}",
    f"{MOE} {EP}=2 strategy.replicate=2",
    f"{MOE} {EP}=4 strategy.tensor=2 {CLIP}",
    f"{MOE} {EP}=2 strategy.tensor=2 {INTERLEAVED} {CLIP}",
    f"{MOE} {EP}=2 {STAGED} {CLIP}",
    f"{MOE} model.layers=1 {EP}=2 {COMPILE} executor.scope=block",
    f"{GPT2} strategy=zero1 optimizer.momentum=0.9",
    f"{LLAMA} strategy=zero1 batch_size=1 {CLIP} optimizer.momentum=0.9",
    f"{LLAMA} strategy=zero1 checkpointing=per_op {COMPILE}",
    f"{LLAMA} strategy=zero1 precision=bf16-master strategy.gradient_as_bucket_view=true",
    f"{LLAMA} strategy=fsdp_tp strategy.shard=1 strategy.pipeline=2 precision=bf16-master",
    f"{GPT2} model.layers=8 strategy=pp strategy.schedule=interleaved_1f1b {CLIP}",
    f"{GPT2} {INTERLEAVED} checkpointing=full checkpoint_every=2 {CLIP}",
    f"{LLAMA} {INTERLEAVED} {COMPILE} model.layers=3 strategy.balance=cost",
    f"{LLAMA} model.layers=5 strategy=pp strategy.schedule=zero_bubble strategy.virtual_stages=1",
    f"{GPT2} {ZERO_BUBBLE} {CLIP}",
    f"{LLAMA} {ZERO_BUBBLE} strategy.tensor=2",
    f"{LLAMA} {ZERO_BUBBLE} strategy.replicate=2",
    f"{LLAMA} model.qk_norm=true strategy=fsdp_tp checkpointing=per_op precision=bf16-mixed",
    f"{HF_LLAMA} strategy=tp {CLIP}",
    f"{HF_QWEN} strategy=fsdp_tp checkpointing=full {CLIP}",
    f"{HF_QWEN} {STAGED} strategy.tensor=2 {CLIP}",
    f"{HF_LLAMA} strategy=pp",
    f"{HF_QWEN} {INTERLEAVED} {CLIP}",
    f"{HF_LLAMA} {ZERO_BUBBLE}",
    f"{PLANNED} strategy=tp batch_size=8 {CLIP}",
    f"{PLANNED} strategy=fsdp_tp batch_size=4 {CLIP}",
    f"{LLAMA} strategy=hsdp batch_size=1 {CLIP}",
    f"{GPT2} model.heads=4 strategy=tp {CLIP}",
    f"{LLAMA} strategy=fsdp_tp batch_size=2 checkpointing=full {CLIP}",
    f"{LLAMA} model.layers=1 strategy=fsdp_tp {COMPILE} executor.scope=block",
    f"{GPT2} model.layers=4 strategy=pp {CLIP}",
    f"{LLAMA} strategy=pp strategy.pipeline=2 strategy.replicate=2 strategy.schedule=gpipe",
    f"{GPT2} strategy=mesh strategy.pipeline=2 {CLIP}",
    f"{LLAMA} strategy=mesh strategy.pipeline=2 strategy.tensor=2 {CLIP}",
    f"{LLAMA} strategy=mesh strategy.pipeline=2 {COMPILE}",
    f"{MOE} strategy=mesh strategy.pipeline=2 checkpointing=selective",
    f"{GPT2} strategy=fsdp1 {CLIP}",
    f"{LLAMA} strategy=fsdp1 strategy.sharding=grad_op strategy.wrap=size strategy.min_params=5000",
    f"{LLAMA} strategy=fsdp1 strategy.sharding=hybrid batch_size=1",
    f"{LLAMA} strategy=fsdp1 strategy.sharding=none strategy.wrap=whole",
    f"{LLAMA} model.vocab_size=255 model.tied=true strategy=fsdp {COALESCE} checkpointing=full",
    f"{LLAMA} strategy=hsdp {COALESCE} batch_size=1 strategy.reduce_dtype=float16",
    f"{LLAMA} strategy=fsdp_tp {COALESCE} strategy.reshard_after_forward=false",
    f"{LLAMA} strategy=fsdp {COALESCE} {GATHERED} checkpointing=per_op {CLIP}",
    f"{HF_QWEN} strategy=fsdp {COALESCE} {GATHERED} batch_size=1 "
    "strategy.sync_each_micro_batch=false",
]
ONLY_ON_A_GPU = [
    f"{LLAMA} strategy=fsdp precision=fp8 precision.all_gather=true",
    f"{LLAMA} strategy=fsdp_tp precision=fp8 precision.all_gather=true",
    f"{MOE} {EP}=2 model.routing=balanced precision=bf16-mixed",
    f"{GPT2} strategy=cp seq_len=256",
    f"{LLAMA} strategy=mesh strategy.context=2 seq_len=256 {CLIP}",
    f"{LLAMA} strategy=mesh strategy.context=2 strategy.tensor=2 seq_len=256 precision=bf16-mixed",
    f"{GPT2} strategy=mesh strategy.context=2 strategy.pipeline=2 seq_len=256 precision=bf16-mixed",
]


def on_four_ranks(folder, device, names):
    cases = [f"{COMMON} device={device} {name}".split() for name in names]
    torchrun = [*torchrun_on(device, 4, folder), Path(__file__).with_name("layouts_on_ranks.py")]
    environ = Product(folder).environ(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    command = [*torchrun, folder, device, json.dumps(cases)]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    found = {}
    for number, name in enumerate(names):
        files = [folder / f"{number}.{rank}.json" for rank in range(4)]
        if not all(file.exists() for file in files):
            (folder / "rest").mkdir()
            rest = names[number + 1 :] and on_four_ranks(
                folder / "rest", device, names[number + 1 :]
            )
            return found | {name: [{"error": done.stderr}]} | dict(rest)
        found[name] = [json.loads(file.read_text()) for file in files]
    return found


@pytest.fixture(scope="module", params=DEVICES)
def found(request, tmp_path_factory):
    names = LAYOUTS + ONLY_ON_A_GPU * (request.param == "cuda")
    return on_four_ranks(tmp_path_factory.mktemp("layouts"), request.param, names)


@pytest.mark.parametrize(
    "words", LAYOUTS + ONLY_ON_A_GPU, ids=lambda own: own.replace(str(MODELS), "")
)
def test_loss_and_every_gradient(found, words):
    if words not in found:
        pytest.skip("FP8, grouped GEMMs and torch's context parallelism have no CPU path")
    ranks, exact = found[words], "bf16" not in words and "fp8" not in words
    for rank in ranks:
        assert "error" not in rank, rank["error"]
        limit = 0.005 if exact else 0.3 if "fp8" in words else 0.1
        assert {name: own for name, own in rank["errors"].items() if not own < limit} == {}
    assert {name for rank in ranks for name in rank["errors"]} == set(ranks[0]["names"])
    loss = statistics.mean(rank["loss"] for rank in ranks if rank["loss"] is not None)
    assert loss == pytest.approx(ranks[0]["expected"], rel=1e-5 if exact else 5e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=hsdp world_size=3", "not a multiple of the 2 ranks of replicate 2"),
        ("strategy=tp strategy.tensor=2 world_size=4", "is not the 2 ranks of tensor 2"),
        ("strategy=tp strategy.shard=auto", "Only one degree can be auto"),
        ("strategy=tp world_size=4", "does not divide model.kv_heads=2"),
        ("strategy=tp world_size=2 seq_len=7", "not a multiple of 2"),
        ("strategy=cp world_size=2 seq_len=6", "not a multiple of 4"),
        ("strategy=pp world_size=4", "has 4 stages, for only 2 layers"),
        ("strategy=pp world_size=2 strategy.virtual_stages=3", "is for interleaved_1f1b"),
        (f"{INTERLEAVED} world_size=2 grad_accum=3", "needs a multiple of 2 micro-batches"),
        (f"{ZERO_BUBBLE} executor=compile", "splits each backward in two"),
        (f"{EP}=2", "needs a mixture of experts"),
        (f"{MOE} {EP}=3 world_size=6", "does not divide model.experts=8"),
        (f"{MOE} {EP}=8 strategy.replicate=2", "shard x context x tensor, which is 4"),
        (f"{MOE} {EP}=2 executor=cudagraphs", "told their sizes by the host"),
        (f"{MOE} {EP}=2 strategy.reduce_dtype=float16", "does not go with float16"),
        ("strategy=tp world_size=2 precision=bf16-fsdp", "precision=bf16-fsdp is FSDP's"),
        ("model.routing=balanced", "needs a mixture of experts"),
        ("strategy=zero1 optimizer=muon", "flattens the weights"),
        ("strategy=zero1 optimizer._target_=torch.optim.Adafactor", "flattens the weights"),
        ("strategy=zero1 precision=fp16-mixed", "has no loss scaling"),
        (f"{ZERO_BUBBLE} checkpointing=selective", "would recompute a block for each"),
        (f"{MOE} {EP}=2 {COMPILE} executor.scope=block executor.fullgraph=true", "one graph"),
        ("strategy=fsdp precision=fp8 precision.all_gather=true executor=cudagraphs", "scales"),
        ("strategy=fsdp precision=bf16-master", "Use precision=bf16-fsdp"),
        ("strategy=fsdp_tp strategy.async_tensor=true", "Add executor=compile"),
        ("strategy=ddp precision=fp8 precision.all_gather=true", "and FSDP2"),
        ("checkpointing=full checkpoint_every=3", "beyond model.layers=2"),
        (f"{HF_QWEN} strategy=tp world_size=4", "does not divide its num_key_value_heads, 2"),
        (f"{HF_QWEN} strategy=pp world_size=8", "has 8 stages, for only 4 layers"),
        (f"{PLANNED} strategy=pp world_size=2", "the decoders of model=hf"),
        ("strategy=pp world_size=2 grad_accum=1", "needs a micro-batch for each"),
        ("strategy=pp world_size=2 phase=inference", "has no phase=inference"),
        ("strategy=tp world_size=2 strategy.param_dtype=bfloat16", "no ranks to shard over"),
        ("model=mixtral-tiny strategy=fsdp_tp", "mixture of experts"),
        ("model=resnet50 strategy=pp world_size=2", "built-in transformer"),
        ("strategy=fsdp_tp world_size=8 global_batch_size=6", "Try 4 or 8"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(words, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        plan(words if "model=" in words else f"{LLAMA} {words}", machine(8))


def test_ranks_that_share_rows_do_not_count_them_again():
    words = "strategy=mesh strategy.tensor=2 strategy.pipeline=2 batch_size=3 seq_len=10"
    case = plan(f"{LLAMA} {words}", machine(8)).case
    assert (layout_of(case).shard, case.grad_accum, case.global_batch_size) == (2, 8, 48)
    ranks = gpu_ranks(*[[100.0]] * 8, tokens_per_step=240, flops_per_step=10**12)
    summary, _ = summarise(case, ranks)
    assert (summary.tokens_per_s, summary.tokens_per_s_per_device) == (4800, 600)
    assert summary.flops_per_step == 2 * 10**12


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("strategy=hsdp", "strategy.replicate=auto strategy.shard=8"),
        ("strategy=hsdp strategy.tensor=2", "strategy.replicate=auto strategy.shard=4"),
        ("strategy=fsdp1 strategy.sharding=hybrid", "strategy.replicas=4"),
    ],
)
def test_hsdp_across_nodes_is_warned_of_and_the_advice_ends_that(words, advice):
    def warnings(words):
        config = read_config(f"model=llama3-8b {words}".split())
        nodes = Allocation(tuple(Member(number, machine(8)) for number in range(4)))
        return kind_for(config).plan(config, nodes)[1].warnings

    (text,) = warnings(words)
    assert "shards over 16 ranks and a node has 8" in text and text.endswith(f"set {advice}.")
    assert not warnings(f"{words} {advice}")
