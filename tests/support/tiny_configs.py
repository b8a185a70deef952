"""The config.json of each tiny model. Sizes suit vLLM's kernels at tensor parallel 1 and 2."""

from tests.support import bolt_headers
from tests.support.tiny_tokenizer import END_OF_TURN, VOCAB_SIZE

COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TURN,
}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
GRANITE_MULTIPLIERS = {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
DECODERS = {
    "llama": ("Llama", {}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
    "mistral": ("Mistral", {"sliding_window": 24}),
    "mixtral": ("Mixtral", LOCAL_EXPERTS),
    "granitemoe": ("GraniteMoe", LOCAL_EXPERTS | GRANITE_MULTIPLIERS | {"tie_word_embeddings": True}),
    "qwen2_moe": ("Qwen2Moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3_moe": ("Qwen3Moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
}
NEMOTRON = COMMON | {
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 16,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 16,
    "mlp_hidden_act": "relu2",
    "moe_shared_expert_intermediate_size": 160,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def decoder(kind, overrides):
    name, settings = DECODERS[kind]
    identity = {"architectures": [f"{name}ForCausalLM"], "model_type": kind}
    shape = {"num_hidden_layers": 2, "hidden_act": "silu", "rope_theta": 10000.0}
    return identity | COMMON | shape | settings | overrides


def gemma4(overrides):
    text = COMMON | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 2,
        "sliding_window": 24,
        "global_head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        **overrides,
    }
    alternating = ["sliding_attention", "full_attention"] * (text["num_hidden_layers"] // 2)
    text.setdefault("layer_types", alternating)
    text.setdefault("vocab_size_per_layer_input", text["vocab_size"])
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 16,
        "position_embedding_size": 64,
        "use_clipped_linears": True,
        "default_output_length": 280,
    }
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": vision,
        "audio_config": None,
        "tie_word_embeddings": True,
        "image_token_id": 18,
        "boi_token_id": 19,
        "eoi_token_id": 20,
        "video_token_id": 3,
        "audio_token_id": 4,
    }


def nemotron_h(overrides, mtp):
    config = NEMOTRON | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*-ME",
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
    }
    if mtp:
        config |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    config |= overrides
    return config | {"num_hidden_layers": len(config["hybrid_override_pattern"])}


def bolt(overrides, mtp, servable_tower):
    config = bolt_headers.bolt_config()
    text = config["llm_config"]
    text |= NEMOTRON | {"moe_latent_size": 64, "num_experts": 16, "num_local_experts": 16}
    text |= bolt_headers.block_settings("MEM*EME", "4x96 8x64 6x160", top_k=2)
    if mtp:
        draft = bolt_headers.block_settings("*E", "4x64", top_k=2)
        text |= {f"mtp_{key}": value for key, value in draft.items()} | {"num_nextn_predict_layers": 1}
    text |= overrides
    patches = {"min_num_patches": 4, "max_num_patches": 64}
    vision = config["vision_config"]
    vision |= patches | {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 64, "max_img_size": 128}
    vision["args"] |= patches | {"cpe_max_size": 128}
    if servable_tower:
        vision |= {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6}
        vision["args"]["model"] = "vit_small_patch16_224"
    sizes = {"vit_hidden_size": vision["hidden_size"], "projector_hidden_size": 64, "force_image_size": 64}
    return config | sizes
