"""Bolt 74B's config and real-size safetensors headers over sparse files: 150 GB that take no disk."""

import json
import math
import struct
from pathlib import Path

from tests.support import layouts

TOTAL_BYTES = 149_770_189_864
ITEM_BYTES = {"BF16": 2, "F32": 4, "I64": 8}
SHARDS = 63

PATTERN = "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
# Expert count x width of each MoE block, in order.
EXPERTS = """
    240x2048 240x1536 240x2048 304x2304 240x2304 240x2048 240x2048 304x2304 304x2048 432x2560
    432x2304 240x2048 432x2304 304x2560 304x2304 432x2304 368x2304 368x2048 368x2304 432x2560
    368x2560 496x2560 432x2560 240x2304 368x2304 368x2560 304x2048 240x2304 240x2304 240x2048
    240x2048 368x2048 368x2304 432x2304 432x2560 496x2560 432x2560 432x2560 496x2560 368x2560
"""
PIXEL_STATISTICS = {
    "norm_mean": [0.48145466, 0.4578275, 0.40821073],
    "norm_std": [0.26862954, 0.26130258, 0.27577711],
}


def block_settings(pattern, experts, top_k):
    """The config keys that describe the blocks; `experts` is like EXPERTS."""
    blocks = layouts.pattern_blocks(pattern)
    moe_blocks = [block for block in blocks if block["block_type"] == "moe"]
    for block, size in zip(moe_blocks, experts.split(), strict=True):
        count, width = map(int, size.split("x"))
        block.update(moe_intermediate_size=width, n_routed_experts=count, num_experts_per_tok=top_k)
    return {"block_configs": blocks, "layers_block_type": [block["block_type"] for block in blocks]}


def language_config():
    disabled = "attention_bias mamba_proj_bias mlp_bias residual_in_fp32 tie_word_embeddings use_bias"
    enabled = "moe_shared_expert_overlap norm_topk_prob use_cache use_conv_bias use_mamba_kernels"
    return {
        "architectures": ["NemotronHPuzzleForCausalLM"],
        "model_type": "nemotron_h_puzzle",
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h_puzzle.NemotronHPuzzleConfig",
            "AutoModelForCausalLM": "modeling_nemotron_h_puzzle.NemotronHPuzzleForCausalLM",
        },
        **block_settings(PATTERN, EXPERTS, top_k=9),
        "blockwise_members": [
            "block_type",
            "n_routed_experts",
            "moe_intermediate_size",
            "num_experts_per_tok",
        ],
        **dict.fromkeys(disabled.split(), False),
        **dict.fromkeys(enabled.split(), True),
        "dtype": "bfloat16",
        "vocab_size": 131072,
        "hidden_size": 4096,
        "max_position_embeddings": 262144,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **dict.fromkeys(("layer_norm_epsilon", "norm_eps", "rms_norm_eps"), 1e-5),
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "sliding_window": None,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "mamba_hidden_act": "silu",
        "mamba_ssm_cache_dtype": "float32",
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "chunk_size": 128,
        "expand": 2,
        "time_step_floor": 0.0001,
        "time_step_min": 0.001,
        "time_step_max": 0.1,
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
        "hidden_act": "relu2",
        "mlp_hidden_act": "relu2",
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 5.0,
        "scoring_func": "sigmoid",
        # These three match no tensor.
        "intermediate_size": 2688,
        "num_experts": 512,
        "num_local_experts": 512,
        "num_nextn_predict_layers": 0,
        "mtp_block_configs": [],
        "mtp_layers_block_type": [],
        "mtp_num_hidden_layers": None,
    }


def vision_config():
    patches = {"min_num_patches": 1024, "max_num_patches": 13312}
    return {
        "model_type": "radio",
        "args": {
            "model": "vit_huge_patch16_224",
            "cls_token_per_teacher": True,
            "cpe_max_size": 2048,
            "register_multiple": 10,
            "teachers": [{"name": index, "use_summary": index < 2} for index in range(3)],
            **patches,
        },
        "dtype": "bfloat16",
        "hidden_size": 1280,
        "hidden_act": "gelu",
        "mlp_ratio": 4.0,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "qkv_bias": True,
        "num_cls_tokens": 3,
        "num_registers": 7,
        "summary_idxs": [0, 1],
        "image_size": 224,
        "max_img_size": 2048,
        "patch_size": 16,
        "video_temporal_patch_size": 2,
        **patches,
        **PIXEL_STATISTICS,
    }


def bolt_config():
    model = "modeling_nemotron_h_omni.NemotronH_Omni_Reasoning_V3"
    return {
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "model_type": "nemotron_h_omni",
        "auto_map": {
            "AutoConfig": "configuration_nemotron_h_omni.NemotronH_Omni_Reasoning_V3_Config",
            **dict.fromkeys(("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText"), model),
        },
        "processor_class": "NemotronH_Omni_Reasoning_V3Processor",
        "dtype": "bfloat16",
        "llm_config": language_config(),
        "vision_config": vision_config(),
        "sound_config": None,
        "eos_token_id": 11,
        "tie_word_embeddings": False,
        "img_context_token": "<image>",
        "img_context_token_id": 18,
        "video_context_token": "<video>",
        "video_context_token_id": None,
        "sound_context_token": "<audio>",
        "sound_context_token_id": None,
        "image_tag_type": "internvl",
        "template": "n5h_5p5_nanov2",
        "ps_version": "v2",
        "downsample_ratio": 0.5,
        "force_image_size": 512,
        "patch_size": 16,
        "use_thumbnail": False,
        "vit_hidden_size": 1280,
        "projector_hidden_size": 20480,
        "vision_final_layernorm": False,
        "video_pruning_rate": 0.7,
        "video_temporal_patch_size": 2,
        **PIXEL_STATISTICS,
    }


def byte_size(dtype, shape):
    return ITEM_BYTES[dtype] * math.prod(shape)


def assign_shards(layout, count):
    """File name -> tensor names. Cuts fall anywhere, so fused partners may land in different files."""
    names = [name for name in layout if not name.endswith("summary_idxs")]
    total, done, files = sum(byte_size(*layout[name]) for name in names), 0, {}
    for name in names:
        shard = f"model-{done * count // total + 1:05d}-of-{count:05d}.safetensors"
        files.setdefault(shard if count > 1 else "model.safetensors", []).append(name)
        done += byte_size(*layout[name])
    if len(names) < len(layout):
        files["model-summary-idxs.safetensors"] = ["vision_model.summary_idxs"]
    return files


def write_shards(folder, layout, count, tensor_bytes=None):
    """Write the files and their index. Without `tensor_bytes(name)` the data is a hole of zeros."""
    files = assign_shards(layout, count)
    for file_name, names in files.items():
        header, end = {"__metadata__": {"format": "pt"}}, 0
        # Widest items first, as the safetensors library orders them, so that every tensor is aligned.
        names = sorted(names, key=lambda name: (-ITEM_BYTES[layout[name][0]], name))
        for name in names:
            dtype, shape = layout[name]
            start, end = end, end + byte_size(dtype, shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        with open(folder / file_name, "wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            if tensor_bytes:
                file.writelines(map(tensor_bytes, names))
            file.truncate(8 + len(encoded) + end)
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(byte_size(*entry) for entry in layout.values())},
            "weight_map": {name: file_name for file_name, names in files.items() for name in names},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_bolt_headers(folder):
    folder, config = Path(folder), bolt_config()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_shards(folder, layouts.bolt(config), SHARDS)
    return folder
