"""What the general rules of `shrinking` cannot know: sizes that must agree, and gaps in default configs.

Keys are those of the text model's config. Dots reach into a part, and a leading dot starts from the top.
"""

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
HEAD = {"head_dim": 32}
GEMMA_EXPERTS = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
CONVOLUTIONS = {"layer_types": ["conv", FULL, "conv"], "full_attn_idxs": None}
QWEN4 = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}


def sections(*sizes):
    """How the rotary frequencies are divided among time, height and width."""
    return {"rope_parameters.mrope_section": list(sizes)}


OVERRIDES = {
    "cohere_compass": {
        "rope_parameters": {FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates.heavily_compressed_attention": 8,
        "head_dim": 64,
        "index_topk": 4,
    },
    "diffusion_gemma": GEMMA_EXPERTS,
    "dory": {  # Its saved config counts attention and MLP as a layer each.
        "layer_types": [SLIDING, "mlp", FULL, "mlp", SLIDING, "mlp"],
        "num_hidden_layers": 6,
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    },
    "dots3_note_text": {"head_dim": 48, "per_layer_config.2.head_dim": 48},
    "emu3": {
        ".vocabulary_map": {"<image>": 18, "<|extra_200|>": 19},
        ".vq_config.base_channels": 32,
        ".vq_config.channel_multiplier": [1, 2],
        ".vq_config.codebook_size": 64,
    },
    "ernie4_5_vl_moe": sections(6, 6, 4),
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 32},
    "gemma3n_text": SHARED_KEYS | {"intermediate_size": 192, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": SHARED_KEYS | {"per_layer_config": {"1": {"head_dim": 64}, "3": {"head_dim": 64}}},
    "glm4v_moe": sections(2, 3, 3),
    "glm5_next": {"index_kpool": 4},
    "glm_moe_dsa": {"indexer_types": ["full", "full", "shared"]},
    "granite4_vision": {
        ".deepstack_layer_map": [[-1, 0]],
        ".spatial_target_layers": [1],
        ".downsample_rate": "1/2",
    },
    "granitemoehybrid": {"layer_types": [LINEAR, FULL, LINEAR]},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD | {"num_experts": 8, "moe_topk": 2},
    "hunyuan_vl": HEAD | sections(4, 4, 4, 4),
    "hy_v4_vl": sections(2, 3, 3),
    "inkling_mm_model": {".vision_config.n_layers": 2, ".vision_config.patch_size": 4},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": {"layer_types": CONVOLUTIONS["layer_types"]},
    "lfm2_vl": CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "molmo2": {".adapter_config.vision_feature_layer": [0]},
    "muse_spark": {
        ".audio_config.patch_sizes": [4],
        ".audio_config.hidden_sizes": [64],
        ".audio_config.depths": [1],
    },
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": QWEN4,
    "qwen4_exp_text": QWEN4,
    "qwen3_vl_moe": {"moe_intermediate_size": 192},  # Only their shape says whether its stacks are turned.
    "step3p7": {"sliding_window": 16},
    "zamba2": {  # Its hybrid layers share one block.
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "hybrid_layer_ids": [0, 2],
        "n_mamba_heads": 8,
        "mamba_headdim": 32,
        "attention_hidden_size": 256,
        "attention_head_dim": 64,
        "kv_channels": 32,
    },
}
OVERRIDES |= dict.fromkeys(
    ("cosmos3_edge", "glm4v", "glm_ocr", "paddleocr_vl", "qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl"),
    sections(4, 6, 6),
)
