"""Generation gives the tokens that the model would without a cache, and that Transformers gives."""

import pytest
import torch
import transformers

import orchestrator

from ...cases import plan
from ...stored import codes_of
from ...workloads.test_models import SIZES, THEIRS, built, pair_of
from .test_feed import suite

GENERATE = "phase=generate seq_len=12 new_tokens=10 batch_size=2 precision=fp32"
SMALL = {"phase": "generate", "seq_len": 7, "new_tokens": 6, "batch_size": 2, "precision": "fp32"}


def generated(step):
    step(), step()
    return torch.cat(step.run.__self__._generated).tolist()


def without_cache(logits_of, prompt):
    tokens = prompt[:1]
    for _ in range(10):
        tokens = torch.cat([tokens, logits_of(tokens)[:, -1:].argmax(-1)], dim=1)
    return tokens[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("name", THEIRS)
def test_built_in_decoders_generate_as_transformers_does(name):
    ours, theirs = pair_of(name)
    sizes = (
        "layers",
        "width",
        "heads",
        "kv_heads",
        "head_dim",
        "mlp_width",
        "vocab_size",
        "experts",
        "top_k",
    )
    words = " ".join(f"model.{key}={getattr(ours.spec, key) or 'null'}" for key in sizes)
    model, step, _ = built(f"model={name} {words} {GENERATE}")
    model.module.load_state_dict(ours.state_dict())
    prompt = model.batches[0].args[0]
    expected = theirs.generate(
        prompt[:1], max_new_tokens=10, do_sample=False, eos_token_id=None, pad_token_id=-1
    )
    assert (
        generated(step)
        == expected[0, 12:].tolist()
        == without_cache(lambda x: theirs(x).logits, prompt)
    )
    assert len(set(expected[0, 12:].tolist())) > 3


def test_gpt2_generates_as_without_a_cache():
    plain = built("model=gpt2-tiny phase=inference")[0].module
    model, step, _ = built(f"model=gpt2-tiny {GENERATE}")
    with torch.no_grad():
        for ours, other in zip(model.module.parameters(), plain.parameters(), strict=True):
            ours.copy_(other.add_(torch.randn_like(other)))
    plain.loss = lambda x, _: plain.head(plain.norm(x))
    assert generated(step) == without_cache(lambda x: plain(x, None), model.batches[0].args[0])


SEQ2SEQ = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "vocab_size": 99}
FAMILIES = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": 5, "num_key_value_heads": 2},
    "mamba": SIZES,
    "t5": SEQ2SEQ | {"decoder_start_token_id": 0, "tie_word_embeddings": False},
}


@pytest.mark.parametrize("family", [*FAMILIES, "static"])
def test_transformers_models_generate_as_by_themselves(tmp_path, family):
    kind = "llama" if family == "static" else family
    transformers.AutoConfig.for_model(kind, **FAMILIES[kind]).save_pretrained(tmp_path)
    executor = "executor=compile executor.backend=eager" if family == "static" else ""
    model, step, _ = built(f"model=hf model.id={tmp_path} {GENERATE} {executor}")
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.module.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    tokens, prompt = generated(step), model.batches[0].kwargs["input_ids"][:1]
    options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": None, "use_cache": True}
    expected = model.module.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    assert tokens == expected[0, -10:].tolist() and len(set(tokens)) > 1


def test_every_way_to_run_gives_the_same_tokens_and_true_counts(product, device):
    compiled = {"executor": "compile", "executor.backend": "aot_eager"}
    ways = [{}, compiled, {"strategy": "tp", "world_size": 2}]
    if device == "cuda":
        ways += [{"executor": "cudagraphs"}, {"executor": "compile", "executor.cudagraphs": True}]
        ways += [{"executor": "compile", "executor.mode": "reduce-overhead"}]
    models = [{"model": "llama-tiny", "model.qk_norm": True}, {"model": "gpt2-tiny"}]
    run = suite(product, [SMALL | model | way for model in models for way in ways], device)
    assert run.status == 0, run.stdout
    for records in (run.records[: len(ways)], run.records[len(ways) :]):
        eager, checked, split = records[:3]
        assert {tuple(r["generated"]) for own in records for r in own["ranks"]} == {
            tuple(eager["ranks"][0]["generated"])
        }
        assert checked["check"]["tensor"].startswith(
            "output"
        ) and "replay_unchecked" not in codes_of(records[-1])
        assert 2 * split["summary"]["kv_cache_bytes"] == eager["summary"]["kv_cache_bytes"]
    (rank,), summary, sizes = eager["ranks"], eager["summary"], eager["case"]["workload_args"]
    per_position = 2 * sizes["layers"] * 2 * sizes["width"] * 4
    assert summary["kv_cache_bytes"] == 12 * per_position
    weights = summary["parameters"] - sizes["max_seq_len"] * sizes["width"]
    assert rank["bytes_per_token"] == 4 * weights + 9.5 * per_position
    assert len(rank["token_ms"]) == 5 * len(rank["first_token_ms"]) == 5 * eager["case"]["steps"]
    assert summary["ttft_ms"] + 5 * summary["tpot_ms"] <= summary["step_ms_mean"]
    assert summary["tokens_per_s"] * summary["step_ms_mean"] == pytest.approx(12e3)
    assert summary["mfu"] is summary["final_loss"] is None and "TPOT" in run.stdout


@pytest.mark.gpu
def test_a_transformers_model_under_cuda_graphs(product):
    transformers.LlamaConfig(**SIZES).save_pretrained(product.folder / "tiny")
    ways = [{}, {"executor": "cudagraphs"}, {"executor": "compile", "executor.cudagraphs": True}]
    run = suite(
        product, [SMALL | {"model": "hf", "model.id": "./tiny"} | way for way in ways], "cuda"
    )
    assert run.status == 0, run.stdout
    assert len({tuple(record["ranks"][0]["generated"]) for record in run.records}) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=resnet50", "needs a whole built-in transformer"),
        ("model=gpt2 seq_len=1024", "beyond the model's 1024 positions"),
        ("model=gpt2 strategy=fsdp", "runs one copy"),
        ("model=gpt2 executor=triton", "runs under executor=eager"),
        ("model=gpt2 breakdown=true", "does not go with phase=generate"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(orchestrator.RequestError, match=message):
        plan(f"{words} phase=generate")
