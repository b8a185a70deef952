"""Shrinks any transformers config to a tiny one that keeps each kind of layer, by the names of its keys."""

import re

from tests.support.tiny_configs import GRANITE_MULTIPLIERS
from tests.support.tiny_tokenizer import END_OF_TURN, VOCAB_SIZE

HIDDEN, TOWER_HIDDEN, HEAD = 128, 64, 32
MOST_LAYERS = 4
DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "depth", "encoder_layers", "conf_num_hidden_layers")
OWN_WIDTHS = ("hidden_size", "n_embd", "d_model", "embed_dim")
# The first pattern that fits a whole key replaces its number.
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"(out|text|projector)_hidden_size|word_embed_proj_dim|output_dim|projector_(in|out)put_dim": HIDDEN,
    r"(moe|share|expert)\w*_(intermediate_size|hidden_size|expert_dim)|shared_intermediate_size": 64,
    r"\w*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)": 192,
    r"\w+_lora_rank|\w+_rank|hc_lowrank|hidden_size_per_layer_input|\w+_hidden_(size|dim)|projection_dim": 64,
    r"qk_head_dim": HEAD + 16,
    r"qk_rope_head_dim|rotary_dim|\w*(state_size|d_state)|(mamba_)?chunk_size": 16,
    r"\w*head_dim|mamba_d_head|query_pre_attn_scalar": HEAD,
    r"\w*(num_key_value|num_kv|num_key)_heads|o_groups|n_groups?": 2,
    r"mamba_n(um)?_heads": 8,
    r"\w*(num|n)_\w*heads?|encoder_attention_heads": 4,
    r"topk_group|num_nextn_predict_layers|first_k_dense_replace|num_dense_layers": 1,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk|zero_expert_num": 2,
    r"(moe_num|num|num_local|n_routed)_experts": 8,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|floor_scale|index_topk": 16,
    r"(original_)?max_position_embeddings|n_positions|position_embedding_size": 512,
}
# A default of 1 would hide a forgotten factor, and a very small one the whole model.
MULTIPLIERS = GRANITE_MULTIPLIERS | {
    "logit_scale": 0.5,
    "output_multiplier": 0.5,
    "logits_mup_width_multiplier": 2.0,
}
TOKEN = re.compile(r"_?(\w+?)_(token_id|token_index|(?<=start_)id|(?<=end_)id)|(image_patch|\w*newline)_id")
TOKEN_IDS = {"pad": 0, "bos": 1, "eos": END_OF_TURN, "image": 18}
SPARE_IDS = (19, 20, *range(2, 10), *range(12, 18))
# Lists of layer numbers, as opposed to lists with one entry a layer.
LAYER_NUMBERS = re.compile(r"\w*(_layers|_idxs|_indexes|layer_ids)(?<!no_rope_layers)")


def shrink(settings, tower=False, spare=None):
    """`settings` is a config's `to_dict()`. `spare` gives a token the same id in each of its parts."""
    spare = {} if spare is None else spare
    result = {}
    for key, value in (settings | fewer_layers(settings, tower)).items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            value = shrink(value, tower or key not in ("text_config", "llm_config"), spare)
        elif key == "per_layer_config" and value:
            value = {layer: resize(own, tower) | wider_heads(own) for layer, own in value.items()}
        elif (token := TOKEN.fullmatch(key)) and (value is not None or (token[1] == "eos" and not tower)):
            name = token[1] or key
            value = TOKEN_IDS[name] if name in TOKEN_IDS else SPARE_IDS[spare.setdefault(name, len(spare))]
        result[key] = value
    result = resize(result, tower)
    if not tower:
        result |= {key: value for key, value in MULTIPLIERS.items() if settings.get(key)}
    if "qk_rope_head_dim" in settings and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def wider_heads(layer_settings):
    """A layer that declares its own head size should still differ from the others."""
    return {"head_dim": 2 * HEAD} if "head_dim" in layer_settings else {}


def resize(settings, tower):
    def size(key, value):
        if isinstance(value, list) and not LAYER_NUMBERS.fullmatch(key):
            return [size(key, entry) for entry in value]
        if type(value) is not int or value <= 0:
            return value
        if key in OWN_WIDTHS:
            return TOWER_HIDDEN if tower else HIDDEN
        if key == "head_dim" and tower:
            return TOWER_HIDDEN // 4
        return next((min(value, new) for pattern, new in SIZES.items() if re.fullmatch(pattern, key)), value)

    result = {key: size(key, value) for key, value in settings.items()}
    if "num_key_value_heads" in settings and (tower or "kv_lora_rank" in settings):
        result["num_key_value_heads"] = result.get("num_attention_heads", 4)
    return result


def fewer_layers(settings, tower):
    """The keys that change when only the first layer of each kind is kept, with a few more of the start."""
    depths = [key for key in DEPTHS if settings.get(key)]
    if not depths:
        return {}
    count = settings[depths[0]]
    lists = {key: value for key, value in settings.items() if isinstance(value, list)}
    numbers = {key: value for key, value in lists.items() if LAYER_NUMBERS.fullmatch(key)}
    each = {key: value for key, value in lists.items() if key not in numbers and len(value) == count > 4}
    own = {int(layer): value for layer, value in (settings.get("per_layer_config") or {}).items()}
    kinds = [
        repr([own.get(layer), *(v[layer] for v in each.values()), *(layer in v for v in numbers.values())])
        for layer in range(count)
    ]
    kept = sorted({kinds.index(kind) for kind in kinds})[:MOST_LAYERS]
    kept += [layer for layer in range(count) if layer not in kept][: max(0, (1 if tower else 3) - len(kept))]
    kept.sort()
    changes = dict.fromkeys(depths, len(kept))
    changes |= {key: [value[layer] for layer in kept] for key, value in each.items()}
    changes |= {key: [new for new, old in enumerate(kept) if old in value] for key, value in numbers.items()}
    if own:
        changes["per_layer_config"] = {str(new): own[old] for new, old in enumerate(kept) if old in own}
    return changes
