"""Tiny models of today's families, with tensors named and laid out as their makers publish them.

`save_pretrained` does not always restore that layout, and it writes no draft (MTP) layers.
"""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tiny_configs, zoo
from tests.support.decode import read_tensors, stacked_like
from tests.support.tiny_models import random_tensor, write_json
from tests.support.tiny_tokenizer import write_tokenizer
from tests.support.zoo_overrides import GEMMA_EXPERTS, sections

DRAFT = {"num_nextn_predict_layers": 1}
QWEN_DRAFT = {"mtp_num_hidden_layers": 1}
INTERLEAVED = {"rope_parameters.mrope_interleaved": True}
QWEN3_5 = QWEN_DRAFT | INTERLEAVED | sections(2, 1, 1) | {".vision_config.deepstack_visual_indexes": []}
QWEN3_VL = INTERLEAVED | sections(6, 5, 5) | {".vision_config.deepstack_visual_indexes": [0]}
DEEPSEEK = DRAFT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
# Model type -> how the published configs differ from the zoo's.
FAMILIES = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_next": DRAFT,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | {"norm_topk_prob": True},
    "qwen4_exp": QWEN_DRAFT | {"output_gate_type": "sigmoid"},
    "gemma4": GEMMA_EXPERTS
    | {
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "per_layer_config": {"2": {"head_dim": 64, "num_key_value_heads": 1}},
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        ".vision_config": tiny_configs.gemma4({})["vision_config"],
    },
    "gemma3": {},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "deepseek_v4": DRAFT | {"topk_method": "noaux_tc"},
    "glm4_moe": DRAFT | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm_moe_dsa": DEEPSEEK | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "glm5_next": DEEPSEEK | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True},
    "minimax_m2": {
        "rotary_dim": 16,
        "rope_parameters.partial_rotary_factor": 0.5,
        "use_mtp": True,
        "num_mtp_modules": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "mistral3": {".tie_word_embeddings": False},
    "llama4": {"num_experts_per_tok": 1},
    "gpt_oss": {},
    "granitemoehybrid": {},
}

WRAPPED = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.": "",
}
W123 = {rf"(experts\.(\d+\.)?){name}_proj": rf"\1w{n}" for n, name in enumerate(("gate", "down", "up"), 1)}
STREAMS = {r"(attn|ffn)_hc\.": r"hc_\1_"}
# From transformers' names, in order.
RENAMES = {
    "gemma3": WRAPPED | {r"^vision_tower\.": "vision_tower.vision_model."},
    "mistral3": WRAPPED,
    "minimax_m2": W123 | {r"\.mlp\.": ".block_sparse_moe."},
    "granitemoehybrid": {
        r"experts\.gate_up_proj": "input_linear.weight",
        r"experts\.down_proj": "output_linear.weight",
        r"router\.weight": "router.layer.weight",
    },
    "glm5_next": STREAMS | {r"forget_gate\.": ""},
    "deepseek_v4": W123
    | STREAMS
    | {
        r"^model\.": "",
        "embed_tokens": "embed",
        "lm_head": "head",
        r"hc_head\.hc_": "hc_head_",
        "self_attn": "attn",
        r"\.mlp\.": ".ffn.",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        r"compressor\.indexer\.(scorer\.|(?=q_b_proj))": "indexer.",
        r"compressor\.indexer": "indexer.compressor",
        r"compressor\.kv_norm": "compressor.norm",
        r"([qo]_[ab]|kv|gate)_proj": r"w\1",
        "q_a_norm": "q_norm",
        "sinks": "attn_sink",
        "position_bias": "ape",
        "e_score_correction_bias": "bias",
    },
}
# transformers holds every family's experts stacked. These publish them so, or turned as it holds them.
STACKED = ("qwen3_5_moe", "qwen4_exp", "gemma4", "llama4", "gpt_oss", "granitemoehybrid")


def build(name, folder, *, edit=None, **overrides):
    """Write the checkpoint of one of FAMILIES and return its folder.

    `overrides` are as in `zoo.tiny_config`. `edit(tensors)` may change F32 arrays, which have transformers'
    names and stacked experts, before they are laid out.
    """
    import torch
    from safetensors.torch import save_file

    config = zoo.tiny_config(name, FAMILIES[name] | overrides)
    model = zoo.random_model(config)
    state = {
        key: value for key, value in model.state_dict().items() if key not in model.all_tied_weights_keys
    }
    tensors = {
        key: (value.float() if value.is_floating_point() else value).numpy() for key, value in state.items()
    }
    if edit:
        edit(tensors)
    tensors |= draft_tensors(name, tensors, config.get_text_config())
    stored = {}
    for key, whole in tensors.items():
        for part, value in lay_out(name, key, whole, config.get_text_config()).items():
            for pattern, replacement in RENAMES.get(name, {}).items():
                part = re.sub(pattern, replacement, part)
            value = torch.tensor(value).contiguous()
            stored[part] = value.bfloat16() if value.is_floating_point() and "e_score" not in key else value
    folder = Path(folder)
    config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, reasoning=False)
    if name.startswith("qwen") and hasattr(config, "vision_config"):  # vLLM builds no tower without them.
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
        write_json(folder / "preprocessor_config.json", images)
        write_json(
            folder / "video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}
        )
    return folder


def reference_model(folder, weights=None):
    """The whole model in F32, with `weights` (such as `decode(export)`) in place of those in `folder`."""
    from safetensors.numpy import save_file

    with tempfile.TemporaryDirectory() as changed:
        if weights:
            shutil.copy(Path(folder) / "config.json", changed)
            save_file(stacked_like(read_tensors(folder), weights), f"{changed}/model.safetensors")
        return zoo.load(changed if weights else folder).requires_grad_(False)


def lay_out(family, name, value, text_config):
    """The tensors on disk that hold one of transformers' parameters."""
    module, _, last = name.rpartition(".")
    if module.endswith(".experts") and family not in STACKED:
        if family == "qwen3_vl_moe":
            return {name: value.swapaxes(1, 2)}
        matrices = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        return {
            f"{module}.{index}.{matrix}.weight": rows
            for index, expert in enumerate(value)
            for matrix, rows in zip(matrices, np.split(expert, len(matrices)), strict=True)
        }
    if module.endswith("ngram_embedding"):
        shards = np.split(value, text_config.split_ngram_parts)
        return {f"{module}.shard_{index}.weight": shard for index, shard in enumerate(shards)}
    if family == "glm5_next" and module.endswith("self_attn.conv1d"):
        parts = zip("qkv", np.split(value, 3), strict=True)
        return {name.replace("conv1d", f"{letter}_conv1d"): part for letter, part in parts}
    return {name: value}


def draft_tensors(family, tensors, text_config):
    """One more decoder layer, with full attention and its own indexer, and what joins it to the model."""
    if not FAMILIES[family].keys() & (DRAFT | QWEN_DRAFT):
        return {}
    hidden, count = text_config.hidden_size, text_config.num_hidden_layers
    [embeddings] = [name for name in tensors if name.endswith("embed_tokens.weight")]
    layers = embeddings.replace("embed_tokens.weight", "layers")
    norm, square, joint, table = (hidden,), (hidden, hidden), (hidden, 2 * hidden), tensors[embeddings].shape
    if family.startswith("qwen"):
        like, layer, prefix = count - 1, "mtp.layers.0.", "mtp."
        own = {"fc": joint, "pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm, "norm": norm}
        if family == "qwen4_exp":
            own = {"fc_embedding": square, "fc_hidden": square, "pre_fc_norm_embedding": norm}
            own["pre_fc_norm_hidden"] = (text_config.hc_count * hidden,)
    elif family == "deepseek_v4":
        like, layer, prefix = 1, "mtp.0.", "mtp.0."
        own = {"e_proj": square, "h_proj": square, "enorm": norm, "hnorm": norm, "norm": norm}
    else:
        like, layer, prefix = 1, f"{layers}.{count}.", f"{layers}.{count}."
        own = {"eh_proj": joint, "enorm": norm, "hnorm": norm, "shared_head.norm": norm}
        own |= {"embed_tokens": table, "shared_head.head": table}
    shapes = {f"{prefix}{name}.weight": shape for name, shape in own.items()}
    for name, value in tensors.items():
        if name.startswith(f"{layers}.{like}.") and ".compressor." not in name:
            shapes[layer + name.removeprefix(f"{layers}.{like}.")] = value.shape
        if mixer := re.search(r"(hc_head|hyper_connection_mixer)\..*", name):
            shapes[prefix + mixer[0]] = value.shape
    return {name: random_tensor(name, shape, 0) for name, shape in shapes.items()}
