"""Shrinks the default config of a family in Transformers until it trains in a second."""

import re
from typing import Any

import transformers

LAYERS, WIDTH, HEADS, VOCAB, LONGEST = 4, 64, 4, 256, 320
# The first pattern that matches a key gives its tiny value.
SIZES = {
    r"num_(hidden_|encoder_|decoder_)?layers?|n_layers?|(en|de)coder_layers": LAYERS,
    r"depth|num_blocks": LAYERS,
    r"(out_|attention_|output_|cross_attention_|text_)?hidden_size(_global)?|lru_width": WIDTH,
    r"n_embe?d|d_model|dim|emb_dim|embed(ding)?_(dim|size)|word_embed_proj_dim": WIDTH,
    r"d_embed|input_embedding_size|projection_dim|adapter_(in_dim|out_dim|input_size)": WIDTH,
    r"n_heads?|num_heads|\w+_attention_heads": HEADS,
    r"(\w+_)?num_(\w+_)?(key_value|kv)_heads|kv_n_heads": HEADS,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|dim_head": WIDTH // HEADS,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_?ff|[dn]_inner|hidden_dim|dim_ff": 96,
    r"\w*lora_rank": 32,
    r"\w*vocab_size\w*": VOCAB,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|num_expert_group|topk_group|first_k_dense_replace": 1,
    r"rotary_dim|\w*chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r"mm_tokens_per_image": 16,
    # The reference knows no sparse attention, so every key is selected.
    r"index_topk": LONGEST,
}
_LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "head_dim": 8, "qk_head_dim": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_n_groups": 1}
_ZAMBA = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * WIDTH // HEADS}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_SWIN = {"embed_dim": 24, "image_size": 224}
# What the patterns cannot know. A dot leads into a part of the config.
SPECIAL: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "index_head_dim": 16, "head_dim": 16},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "idefics3": {"vision_config.image_size": 256},
    "smolvlm": {"vision_config.image_size": 256},
    "kolibri1_1": {
        "index_layers": [1], "kv_source_layers": [0, 1, 2, 1], "index_num_heads": 1,
        "index_pool_size": 64,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "perceiver": {"d_latents": WIDTH, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
        "indexer_budget": LONGEST, "indexer_compress_ratio": 4,
    },
    "reformer": {
        "axial_pos_shape": [4, 8], "axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
}  # fmt: skip
_SHARED: dict[str, dict[str, Any]] = {
    "mimo_v2_flash nemotron": {"num_key_value_heads": 2},
    "gemma4_assistant gemma4_unified_assistant": {"text_config.num_kv_shared_layers": LAYERS},
    "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text glm_ocr_text": {
        "rope_parameters": _MROPE
    },
    "swin donut-swin": _SWIN,
    "swinv2": _SWIN | {"image_size": 256, "window_size": 8},
    "wav2vec2-bert wav2vec2-conformer": {"vocab_size": 32},
}
SPECIAL |= {family: own for families, own in _SHARED.items() for family in families.split()}
# Arguments without which a config is invalid, or lacks a part.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": {}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
}


def tiny_config(family: str, task: str) -> Any:
    config_class = transformers.CONFIG_MAPPING[family]
    values = _shrunk(config_class(**ARGUMENTS.get(family, {})).to_dict())
    if family == "reformer":
        values["is_decoder"] = task == "causal_lm"
    return config_class.from_dict(values)


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    derived = ("per_layer_config", "out_features", "out_indices", "stage_names")
    tiny = {key: _small(key, values) for key in values if key not in derived}
    forced = _MAMBA | (_LATENT if values.get("qk_rope_head_dim") else {})
    tiny |= {key: size for key, size in forced.items() if key in values}
    for path, value in SPECIAL.get(values.get("model_type", ""), {}).items():
        *parents, key = path.split(".")
        (tiny[parents[0]] if parents else tiny)[key] = value
    return tiny


def _small(key: str, values: dict[str, Any]) -> Any:
    value, depth = values[key], values.get("num_hidden_layers") or values.get("num_layers") or 0
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
    if isinstance(value, dict) and "model_type" in value:
        return _shrunk(value)
    if key == "rope_parameters" and value and "mrope_section" in value:
        return value | {"mrope_section": _MROPE["mrope_section"]}
    if size and type(value) is int:
        return min(value, size)
    if size and value is None and re.search("expert|^head_dim", key):
        return size
    if re.search("token_(id|index)$", key) and type(value) is int and value >= VOCAB:
        return 3 + value % (VOCAB // 4)
    if isinstance(value, list) and len(value) == depth > LAYERS:
        return (list({str(own): own for own in value}.values()) * LAYERS)[:LAYERS]
    if key == "image_size" and type(value) is type(values.get("patch_size")) is int:
        return min(value, 8 * values["patch_size"])
    return value
