"""model=hf builds the architecture that a config names, and counts the operators that run."""

import json
import random

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from orchestrator.benchmarks.model.count_flops import count_flops, fitted_to_lengths
from orchestrator.cli.main import main
from orchestrator.plan.request import read_config
from orchestrator.workloads.base import BuildRequest, WorkloadError
from orchestrator.workloads.models.specs import HfSpec
from scripts.benchmarks import hf_families

from ..benchmarks.model.test_feed import suite
from ..cases import machine, plan
from ..stored import codes_of
from .test_models import PACKAGES, PUBLISHED, SIZES, built

TEXT = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0,
}  # fmt: skip
DBRX = {
    "model_type": "dbrx", "vocab_size": 128, "d_model": 64, "n_heads": 4, "n_layers": 2,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
    "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 8, "moe_top_k": 2},
}  # fmt: skip
GEMMA4 = TEXT | {
    "model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 16, "enable_moe_block": True,
    "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 128,
}  # fmt: skip
GEMMA3 = {
    "model_type": "gemma3", "text_config": TEXT | {"head_dim": 16}, "mm_tokens_per_image": 4,
    "image_token_index": 5, "vision_config": {
        "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 2, "image_size": 28, "patch_size": 14,
    },
}  # fmt: skip
BART = {
    "model_type": "bart", "vocab_size": 128, "d_model": 64, "encoder_layers": 6,
    "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 128, "decoder_ffn_dim": 128,
}  # fmt: skip
BERT = TEXT | {"model_type": "bert"}
VIT = TEXT | {"model_type": "vit", "image_size": 32}
WHISPER = BART | {
    "model_type": "whisper", "max_source_positions": 200, "max_target_positions": 64,
    "pad_token_id": 0, "dropout": 0.0,
}  # fmt: skip
PRETRAINED = {
    "google-bert/bert-base-uncased": "BertForMaskedLM",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "openai/whisper-tiny": "WhisperForConditionalGeneration",
}
OTHER_TASKS = [
    ("roberta", "masked_lm"), ("t5", "seq2seq"), ("switch_transformers", "seq2seq"),
    ("whisper", "speech_to_text"), ("wav2vec2", "ctc"), ("convnext", "image_classification"),
    ("audio-spectrogram-transformer", "audio_classification"), ("llava", "image_text_to_text"),
    ("qwen2_vl", "image_text_to_text"), ("llama", "sequence_classification"),
    ("bart", "sequence_classification"), ("bert", "token_classification"),
    ("distilbert", "question_answering"), ("ibert", "masked_lm"),
]  # fmt: skip
SAMPLE = random.Random(0).sample(hf_families.families_of("causal_lm"), 12)


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return f"model=hf model.id={folder}/config.json"


@pytest.mark.parametrize(("family", "task"), [(own, "causal_lm") for own in SAMPLE] + OTHER_TASKS)
def test_a_sample_of_families_is_counted_as_torch_counts_them(family, task):
    outcome = hf_families.try_family(family, task)
    assert outcome.kind == "counted", outcome.detail


@pytest.mark.parametrize(
    ("config", "words", "expected"),
    [
        (DBRX, "", 76_283_904),
        (GEMMA4, "", 95_158_272),
        (GEMMA3, "", 75_497_472),
        (
            TEXT | {"model_type": "mistral", "sliding_window": 16},
            "seq_len=512 batch_size=1",
            512 * (6 * 81_920 + 12 * 2 * 64 * 16),
        ),
    ],
    ids=["experts", "experts beside an MLP", "idle vision tower", "sliding window"],
)
def test_flops_are_those_of_what_runs(tmp_path, config, words, expected):
    model, _, case = built(f"{saved(tmp_path, config)} {words}")
    flops, notices = count_flops(model, case)
    assert flops.of_phase("train") == pytest.approx(expected, rel=1e-3)
    idle = [notice.text[:3] for notice in notices if notice.code == "unused_weights"]
    assert idle == (["36%"] if config is GEMMA3 else [])


def test_varying_lengths_leave_the_cost_of_the_audio_alone(tmp_path):
    words = saved(tmp_path, WHISPER)
    model, _, case = built(f"{words} seq_len=64 model.min_seq_len=4")
    fitted, notices = fitted_to_lengths(model, case)
    short, _, case = built(f"{words} seq_len=11")
    expected = count_flops(short, case)[0].of_phase("train")
    assert fitted.flops_at(11).of_phase("train") == pytest.approx(expected) and not notices


def test_a_window_that_cannot_be_seen_gives_no_count(tmp_path):
    sizes = {"num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]}
    words = saved(tmp_path, TEXT | sizes | {"model_type": "gpt_neo", "window_size": 16})
    for length in (16, 17):
        model, _, case = built(f"{words} seq_len={length}")
        flops, notices = count_flops(model, case)
        assert (flops is None) == ("a window" in str(notices)) == (length > 16)


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        (BART, ("audio_s", "image_size")),
        (VIT, ("audio_s", "target_len")),
        (WHISPER, ("audio_s", "image_size", "target_len")),
    ],
)
def test_sizes_without_effect_are_known(tmp_path, config, ignored):
    sizes = "model.audio_s=2 model.image_size=32 model.target_len=4"
    assert built(f"{saved(tmp_path, config)} {sizes}")[0].ignored == ignored


def test_a_model_larger_than_this_machine_is_counted(tmp_path):
    transformers.MixtralConfig(sliding_window=None).save_pretrained(tmp_path)
    model = HfSpec(id=str(tmp_path)).build(
        BuildRequest(torch.device("cpu"), torch.float32, 1, 64, 0)
    )
    case = plan("model=mixtral-8x7b seq_len=64 batch_size=1").case
    formula = read_config(["model=mixtral-8x7b"]).model.anatomy.flops("whole", 1, 64)
    assert count_flops(model, case)[0].of_phase("train") == pytest.approx(
        formula.of_phase("train"), rel=1e-3
    )


@pytest.mark.parametrize(
    ("config", "words", "architecture"),
    [
        (BERT, "", "BertForMaskedLM"),
        (BERT | {"architectures": ["BertModel"]}, "", "BertModel"),
        (
            BERT | {"architectures": ["BertModel"]},
            "model.task=question_answering",
            "BertForQuestionAnswering",
        ),
        (BERT | {"is_decoder": True}, "", "BertLMHeadModel"),
        (
            TEXT | {"model_type": "llama", "architectures": ["LLaMAForCausalLM"]},
            "",
            "LlamaForCausalLM",
        ),
        (VIT, "model.image_size=64", "ViTForImageClassification"),
        (BART, "", "BartForConditionalGeneration"),
        (BART, "model.task=causal_lm", "BartForCausalLM"),
        (GEMMA3, "model.task=image_text_to_text", "Gemma3ForConditionalGeneration"),
    ],
)
def test_the_named_architecture_is_built_and_learns(tmp_path, config, words, architecture):
    model, step, _ = built(f"{saved(tmp_path, config)} {words} model.dropout=0 lr=1e-3")
    assert model.architecture == architecture and step.run() > step.run()


@pytest.mark.parametrize(("positions", "length"), [(514, 512), (448, 448), (40, 40), (4096, 1024)])
def test_the_default_length_fits_the_model(tmp_path, positions, length):
    words = saved(tmp_path, BERT | {"max_position_embeddings": positions})
    assert plan(words, machine(gpus=1, versions=PACKAGES)).case.seq_len == length


def test_gpt2_names_its_positions_otherwise(tmp_path):
    words = saved(tmp_path, {"model_type": "gpt2", "n_positions": 256})
    assert plan(words, machine(gpus=1, versions=PACKAGES)).case.seq_len == 256


def test_model_layers_shortens_both_stacks(tmp_path):
    module = built(f"{saved(tmp_path, BART)} model.layers=1")[0].module.model
    assert len(module.encoder.layers) == len(module.decoder.layers) == 1


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        (
            BERT | {"architectures": ["BertForPreTraining"]},
            "",
            "BertForPreTraining.*can be.*masked_lm",
        ),
        (BERT, "model.task=seq2seq", "no model for seq2seq"),
        (BERT, "seq_len=600", "beyond the 512 positions"),
        (BART, "seq_len=16 model.target_len=2000", "Add model.target_len=1024"),
        (BERT, "phase=generate", "generates nothing"),
        (WHISPER, "phase=generate seq_len=8 new_tokens=65", "new_tokens is 65, beyond the 64"),
        (GEMMA3, "model.task=image_text_to_text seq_len=4", "An image takes 4 tokens"),
        ({"model_type": "git"}, "model.task=causal_lm", "needs an image"),
    ],
)
def test_what_cannot_be_built_as_named_is_refused(tmp_path, config, words, message):
    with pytest.raises(WorkloadError, match=message):
        built(f"{saved(tmp_path, config)} {words}")


def test_a_model_that_fails_on_the_synthetic_inputs_says_so(product):
    hf_families.tiny_config("imagegpt", "image_classification").save_pretrained(product.folder)
    run = product.run("model=hf", "model.id=.", "model.task=image_classification")
    assert run.status == 1 and "failed on the synthetic inputs" in run.record["reason"]


def test_a_failure_to_count_is_null_with_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.workloads.models.hollow.LIMIT_S", 0)
    model, step, case = built(saved(tmp_path, BERT))
    flops, (notice,) = count_flops(model, case)
    assert flops is None and "TimeoutError" in notice.text and step.run().isfinite()


def test_pretrained_models_train_as_in_one_process(product, device):
    for name in PRETRAINED:
        try:
            transformers.AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip("the Hub cannot be reached")
    each = {"model": "hf", "model.pretrained": True, "model.dropout": 0, "precision": "fp32"}
    each |= {"optimizer": "sgd", "lr": 0.01, "seq_len": 16, "warmup": 0, "steps": 1}
    ways = [{"strategy": "single", "batch_size": 2}]
    ways += [{"strategy": name, "world_size": 2, "batch_size": 1} for name in ("ddp", "fsdp")]
    run = suite(
        product, [each | {"model.id": name} | way for name in PRETRAINED for way in ways], device
    )
    assert run.status == 0, run.stdout
    for number, (name, architecture) in enumerate(PRETRAINED.items()):
        alone, *parallel = run.records[3 * number :][:3]
        assert alone["case"]["workload"] == name and name in run.stdout
        assert alone["ranks"][0]["architecture"] == architecture
        for record in parallel:
            for key in ("final_loss", "flops_per_step"):
                assert record["summary"][key] == pytest.approx(alone["summary"][key], rel=1e-4), (
                    name,
                    key,
                )
            assert "unused_weights" not in codes_of(record)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, initializer_range=0.2)
    path = tmp_path_factory.mktemp("hf")
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


@pytest.mark.parametrize("lora", ["null", "4"])
def test_a_checkpoint_gives_its_own_loss_and_the_flops_of_what_is_trained(folder, lora):
    words = f"model=hf model.id={folder}/config.json model.pretrained=true model.lora_rank={lora}"
    model, step, case = built(f"{words} model.attention=eager phase=forward_backward seq_len=8")
    with FlopCounterMode(display=False) as counter:
        loss = step.run()
    theirs = transformers.LlamaForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loss, theirs(**model.batches[0].kwargs).loss)
    assert count_flops(model, case)[0].of_phase("train") == pytest.approx(
        counter.get_total_flops(), rel=1e-3
    )
    trained = {".lora_" in name for name, p in model.module.named_parameters() if p.requires_grad}
    assert trained == {lora != "null"} and len(model.structure.blocks) == 2


def test_describe_counts_a_large_config_without_allocating_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    transformers.MixtralConfig().save_pretrained(tmp_path)
    assert main(["describe", "hf", f"model.id={tmp_path}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == PUBLISHED["mixtral-8x7b"]


def test_what_a_foreign_model_cannot_do_is_said(folder):
    with pytest.raises(WorkloadError, match="beyond the 2048 positions"):
        built(f"model=hf model.id={folder} seq_len=4096")
    with pytest.raises(WorkloadError, match="neither a file nor a folder"):
        built("model=hf model.id=./nowhere")
