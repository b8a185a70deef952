"""The tensors that a config implies, without torch. vLLM never checks that a quantized model has them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from fp4mix.models.config import ties_head
from fp4mix.models.families import nemotron_h
from fp4mix.models.families.base import Config
from fp4mix.models.families.declared import GEMMA4, MOE, NEMOTRON_H
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight

# By name. A size that the config does not give is NaN, which carries through arithmetic and fits any size.
Shapes = dict[str, tuple[float, ...]]

_GATED = ("gate_proj", "up_proj", "down_proj")
_UNGATED = ("up_proj", "down_proj")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_MOST_EXPERTS = 1 << 16
# Other names that transformers and checkpoints give to the same thing.
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_SYNONYMS |= {"router": "gate", "layer": "", "embedding": "embeddings", "embed_tokens": "embeddings"}


def meaning(model: Model, name: str) -> str:
    """What a tensor's name comes to, whichever program saved the model."""
    words = name.removeprefix(model.prefix).split(".")
    return ".".join(filter(None, (_SYNONYMS.get(word, word) for word in words)))


def missing_tensors(model: Model) -> list[str]:
    """Their names. One that ends in `.*` stands for a whole layer or expert."""
    missing = []
    for is_there, run in groupby(range(model.layer_count), lambda layer: bool(model.layers.get(layer))):
        first, *others = run
        if not is_there:
            last = f" to {model.layer_prefix(others[-1])}*" if others else ""
            missing.append(f"{model.layer_prefix(first)}*{last}")
    experts = {f"{weight.group}.{weight.expert}" for weight in model.weights.values() if weight.group}
    groups = {expert.rpartition(".")[0] for expert in experts}
    for name, _, weight in _pair_up(model):
        if weight is None:
            block, _, inner = name.partition(".experts.")
            group = f"{block}.experts"
            expert = f"{group}.{inner.partition('.')[0]}"
            whole = expert if group in groups else group
            missing.append(f"{whole}.*" if inner and expert not in experts else name)
    return list(dict.fromkeys(missing))


def misfits(model: Model) -> list[str]:
    """A sentence for each tensor whose shape, or whose presence, contradicts the config."""
    if not model.family.has_shapes:
        return []
    faults, implied = [], set()
    for _, shape, weight in _pair_up(model):
        if weight is None:
            continue
        implied.add(weight.name)
        if weight.shape != shape and not _fits(weight.shape, shape):
            sizes = ", ".join("any" if math.isnan(size) else f"{size:.0f}" for size in shape)
            faults.append(
                f"{weight.name} has the shape {list(weight.shape)}, and the config implies [{sizes}]."
            )
    return faults + [
        f"{weight.name} has no place in the model that the config describes."
        for name, weight in model.weights.items()
        if not (
            name in implied or weight.protected or weight.component == "draft" or model.never_runs(weight)
        )
    ]


def _fits(found: tuple[int, ...], implied: tuple[float, ...]) -> bool:
    return len(found) == len(implied) and all(
        math.isnan(size) or size == own for own, size in zip(found, implied, strict=True)
    )


def _pair_up(model: Model) -> Iterator[tuple[str, tuple[float, ...], Weight | None]]:
    """Each implied tensor, and the model's weight for it. Layers that are wholly missing are left out."""
    by_meaning: dict[str, Weight] = {}
    for name, shape in _implied(model):
        if name not in model.weights and not by_meaning:
            by_meaning = {meaning(model, other): weight for other, weight in model.weights.items()}
        yield name, shape, model.weights.get(name) or by_meaning.get(meaning(model, name))


def _implied(model: Model) -> Iterator[tuple[str, tuple[float, ...]]]:
    config, family = model.text_config, model.family
    blocks = nemotron_h.describe_layers(config) if family is NEMOTRON_H else []
    if family.has_shapes:
        yield from _outside_layers(model).items()
    for layer in sorted(layer for layer, weights in model.layers.items() if layer is not None and weights):
        if not family.has_shapes:
            yield from _like_the_other_experts(model, layer).items()
            continue
        if blocks:
            shapes = _nemotron_layer(model, layer, *blocks[layer])
        else:
            shapes = _gemma4_layer(config, layer) if family is GEMMA4 else _llama_layer(model, layer)
        yield from _below(model.layer_prefix(layer), shapes).items()


def _size(config: Config, *keys: str, default: float = math.nan) -> float:
    return next((config[key] for key in keys if type(config.get(key)) is int), default)


def _below(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _linear(name: str, outputs: float, inputs: float, bias: object = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


def _norms(width: float, *names: str) -> Shapes:
    return {f"{name}.weight": (width,) for name in names}


def _mlp(outer: float, inner: float, names: tuple[str, ...] = _GATED, bias: object = False) -> Shapes:
    shapes = _linear(names[-1], outer, inner, bias)
    for name in names[:-1]:
        shapes |= _linear(name, inner, outer, bias)
    return shapes


def _expert_count(model: Model, layer: int, config: Config) -> int:
    """The config's, or failing that as many as the router has rows or the names go up to."""
    if 0 <= (count := _size(config, *_EXPERT_COUNTS)) <= _MOST_EXPERTS:
        return int(count)
    weights = model.layers[layer]
    routers = (weight for weight in weights if weight.module.endswith((".gate", ".router", ".router.layer")))
    counts = [router.rows for router in routers if router.columns == config.get("hidden_size")]
    counts += [weight.expert + 1 for weight in weights if weight.expert is not None]
    return min(max(counts, default=0), _MOST_EXPERTS)


def _experts(count: int, expert: Shapes) -> Shapes:
    return {f"experts.{number}.{name}": shape for number in range(count) for name, shape in expert.items()}


def _attention(config: Config, head: float, qkv_bias: object = False, output_bias: object = False) -> Shapes:
    hidden = _size(config, "hidden_size")
    queries, keys = (_size(config, key) * head for key in ("num_attention_heads", "num_key_value_heads"))
    return (
        _linear("q_proj", queries, hidden, qkv_bias)
        | _linear("k_proj", keys, hidden, qkv_bias)
        | _linear("v_proj", keys, hidden, qkv_bias)
        | _linear("o_proj", hidden, queries, output_bias)
    )


def _outside_layers(model: Model) -> Shapes:
    config, family = model.text_config, model.family
    hidden, vocabulary = _size(config, "hidden_size"), _size(config, "vocab_size")
    norm, embeddings = ("norm_f", "embeddings") if family is NEMOTRON_H else ("norm", "embed_tokens")
    shapes = _norms(hidden, norm)
    if family is GEMMA4 and (extra := _size(config, "hidden_size_per_layer_input")):
        width = extra * model.layer_count
        shapes |= _linear("embed_tokens_per_layer", _size(config, "vocab_size_per_layer_input"), width)
        shapes |= _linear("per_layer_model_projection", width, hidden)
        shapes |= _norms(extra, "per_layer_projection_norm")
    # The layers may be a level deeper than these.
    beside = model.embeddings and model.embeddings[: model.embeddings.rfind(".", 0, -len(".weight")) + 1]
    shapes = _below(beside or model.prefix, shapes)
    shapes[model.embeddings or f"{model.prefix}{embeddings}.weight"] = (vocabulary, hidden)
    heads = (weight.name for weight in model.layers[None] if weight.component == "lm_head")
    head = next((name for name in heads if name.endswith(".weight")), None)
    if not ties_head(model.checkpoint.config, config, family.ties_by_default, head is not None):
        shapes[head or "lm_head.weight"] = (vocabulary, hidden)
    return shapes


def _llama_layer(model: Model, layer: int) -> Shapes:
    config = model.text_config
    kind, hidden, inner = (
        config["model_type"],
        _size(config, "hidden_size"),
        _size(config, "intermediate_size"),
    )
    even_share = hidden // _size(config, "num_attention_heads")
    head = _size(config, "head_dim", default=math.nan if kind == "qwen3" else even_share)
    bias = config.get("attention_bias") and kind.startswith(("llama", "qwen3", "granite"))
    attention = _attention(config, head, config.get("qkv_bias", True) if "qwen2" in kind else bias, bias)
    if kind.startswith("qwen3"):
        attention |= _norms(head, "q_norm", "k_norm")
    shapes = _norms(hidden, "input_layernorm", "post_attention_layernorm") | _below("self_attn.", attention)
    count = _expert_count(model, layer, config) if model.family is MOE else 0
    dense_layers = config.get("mlp_only_layers")
    is_dense = isinstance(dense_layers, list) and layer in dense_layers
    if is_dense or not count or (layer + 1) % max(1, _size(config, "decoder_sparse_step", default=1)):
        has_bias = config.get("mlp_bias") and kind in ("llama", "granite")
        return shapes | _below("mlp.", _mlp(hidden, inner, bias=has_bias))
    if not kind.startswith("qwen"):
        router, names = ("gate", ("w1", "w3", "w2")) if kind == "mixtral" else ("router.layer", _GATED)
        block = _linear(router, count, hidden) | _experts(count, _mlp(hidden, inner, names))
        return shapes | _below("block_sparse_moe.", block)
    block = _linear("gate", count, hidden) | _experts(
        count, _mlp(hidden, _size(config, "moe_intermediate_size"))
    )
    if kind == "qwen2_moe" and (shared := _size(config, "shared_expert_intermediate_size")):
        block |= _below("shared_expert.", _mlp(hidden, shared)) | _linear("shared_expert_gate", 1, hidden)
    return shapes | _below("mlp.", block)


def _gemma4_layer(config: Config, layer: int) -> Shapes:
    hidden, kinds = _size(config, "hidden_size"), config.get("layer_types")
    kind = kinds[layer] if isinstance(kinds, list) and layer < len(kinds) else None
    shares_cache = layer >= _size(config, "num_hidden_layers") - _size(config, "num_kv_shared_layers")
    keys_are_values = config.get("attention_k_eq_v") and kind != "sliding_attention"
    key = {"sliding_attention": "head_dim", "full_attention": "global_head_dim"}.get(str(kind), "")
    head = math.nan if "per_layer_config" in config else _size(config, key)
    own = {"num_key_value_heads": config.get("num_global_key_value_heads")} if keys_are_values else {}
    bias = config.get("attention_bias")
    attention = _attention({**config, **own}, head, bias, bias) | _norms(head, "q_norm", "k_norm")
    unused = ("k_", "v_") if shares_cache else ("v_",) if keys_are_values else ()
    attention = {name: shape for name, shape in attention.items() if not name.startswith(unused)}
    inner = _size(config, "intermediate_size") * (
        2 if shares_cache and config.get("use_double_wide_mlp") else 1
    )
    places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    shapes = _norms(hidden, *(f"{place}_layernorm" for place in places)) | {"layer_scalar": (1,)}
    if extra := _size(config, "hidden_size_per_layer_input"):
        shapes |= _mlp(hidden, extra, ("per_layer_input_gate", "per_layer_projection"))
        shapes |= _norms(hidden, "post_per_layer_input_norm")
    return shapes | _below("self_attn.", attention) | _below("mlp.", _mlp(hidden, inner))


def _nemotron_layer(model: Model, layer: int, kind: str, own: Config) -> Shapes:
    config = {**model.text_config, **own}
    hidden, bias = _size(config, "hidden_size"), config.get("mlp_bias")
    if kind == "full_attention":
        mixer = _attention(config, _size(config, "head_dim"))
    elif kind == "mlp":
        mixer = _mlp(hidden, _size(config, "intermediate_size"), _UNGATED, bias)
    elif kind == "moe":
        count, latent = _expert_count(model, layer, config), _size(config, "moe_latent_size", default=0)
        mixer = _linear("gate", count, hidden) | {"gate.e_score_correction_bias": (count,)}
        mixer |= _experts(count, _mlp(latent or hidden, _size(config, "moe_intermediate_size"), _UNGATED))
        if _size(config, "n_shared_experts"):
            shared = _size(config, "moe_shared_expert_intermediate_size")
            mixer |= _below("shared_experts.", _mlp(hidden, shared, _UNGATED, bias))
        if latent:
            mixer |= _mlp(hidden, latent, ("fc1_latent_proj", "fc2_latent_proj"), bias)
    else:
        mixer = _mamba(config, hidden)
    return _norms(hidden, "norm") | _below("mixer.", mixer)


def _mamba(config: Config, hidden: float) -> Shapes:
    heads, bias = _size(config, "mamba_num_heads"), config.get("use_bias")
    inner = heads * _size(config, "mamba_head_dim")
    convolved = inner + 2 * _size(config, "mamba_n_groups", "n_groups") * _size(config, "ssm_state_size")
    shapes: Shapes = dict.fromkeys(("A_log", "D", "dt_bias"), (heads,))
    shapes["conv1d.weight"] = (convolved, 1, _size(config, "mamba_d_conv", "conv_kernel"))
    if config.get("mamba_conv_bias", config.get("use_conv_bias", True)):
        shapes["conv1d.bias"] = (convolved,)
    shapes |= _linear("in_proj", inner + convolved + heads, hidden, bias)
    return shapes | _linear("out_proj", hidden, inner, bias) | _norms(inner, "norm")


def _like_the_other_experts(model: Model, layer: int) -> Shapes:
    """Of an unknown architecture this much is certain: a layer's experts all have the same tensors."""
    groups: dict[str, Shapes] = defaultdict(dict)
    for weight in model.layers[layer]:
        if weight.expert is not None:
            groups[weight.group][weight.name.removeprefix(f"{weight.group}.{weight.expert}.")] = weight.shape
    count = _expert_count(model, layer, model.text_config)
    stacked = {weight.group for weight in model.layers[layer] if weight.name != weight.tensor}
    shapes: Shapes = {}
    for group, expert in groups.items():
        # A missing stack takes a matrix from every expert at once.
        if group in stacked:
            expert.setdefault("up_proj.weight", (math.nan, math.nan))
            expert.setdefault("down_proj.weight", (math.nan, math.nan))
        shapes |= _below(group.removesuffix("experts"), _experts(count, expert))
    return shapes
