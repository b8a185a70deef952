"""The sizes and constants that llama.cpp needs to run a Llama or a Gemma 4, from its config and shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fp4mix.checkpoint.gguf_writer import gguf_package
from fp4mix.checkpoint.source import CONFIG_NAME
from fp4mix.errors import InputError
from fp4mix.models.gguf import USE_CONVERTER, gguf_slots, llama_head_size
from fp4mix.models.model import Model

# Tensors that the source does not have, by name.
Constants = dict[str, np.ndarray]

# llama.cpp divides each rotary frequency by its entry of this tensor.
_ROPE_DIVISORS = "rope_freqs.weight"
_NEVER_TURNS = 1e30
_GEMMA4_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def add_architecture(writer: Any, model: Model) -> Constants:
    """Add the metadata to a GGUFWriter. Where a config is silent, the defaults are transformers'."""
    shapes = {slot.tensor: slot.shape for slot in gguf_slots(model).values()}
    try:
        writer.add_block_count(model.layer_count)
        writer.add_embedding_length(shapes["token_embd.weight"][1])
        widths = [shapes[f"blk.{layer}.ffn_up.weight"][0] for layer in range(model.layer_count)]
        writer.add_feed_forward_length(_one_or_each(widths))
        return (_add_gemma4 if writer.arch == "gemma4" else _add_llama)(writer, model, shapes)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"{CONFIG_NAME} and the tensors of {model.checkpoint.store.label} do not make a whole "
            f"{writer.arch} ({type(error).__name__}: {error}). Download the model again."
        ) from None


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _require(model: Model, settings: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuse a setting that the file could not express. A missing one has the first allowed value."""
    for key, values in allowed.items():
        if settings.get(key, values[0]) not in values:
            raise InputError(
                f"{model.checkpoint.store.label} has {key} = {settings[key]!r}, which fp4mix cannot express "
                f"in GGUF. {USE_CONVERTER}"
            )


def _add_llama(writer: Any, model: Model, shapes: Mapping[str, tuple[int, ...]]) -> Constants:
    config, head_size = model.text_config, llama_head_size(model)
    _require(model, config, hidden_act=("silu",), partial_rotary_factor=(1, None))
    if config["model_type"] == "mistral":
        _require(model, {"sliding_window": 4096, **config}, sliding_window=(None,))
    writer.add_context_length(int(config.get("max_position_embeddings", 2048)))
    writer.add_vocab_size(shapes["token_embd.weight"][0])
    writer.add_head_count(shapes["blk.0.attn_q.weight"][0] // head_size)
    writer.add_head_count_kv(shapes["blk.0.attn_k.weight"][0] // head_size)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))
    writer.add_rope_dimension_count(head_size)

    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    _require(model, rope, rope_type=("default", "linear", "llama3"), partial_rotary_factor=(1, None))
    base = float(rope.get("rope_theta") or config.get("rope_theta", 1e4))
    writer.add_rope_freq_base(base)
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf_package().RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(rope["factor"]))
    return {_ROPE_DIVISORS: _llama3_divisors(rope, base, head_size)} if rope["rope_type"] == "llama3" else {}


def _llama3_divisors(rope: Mapping[str, Any], base: float, head_size: int) -> np.ndarray:
    """Frequencies that turn seldom in the original context slow down by `factor`, and fast ones stay."""
    turns = rope["original_max_position_embeddings"] / (
        2 * math.pi * base ** (np.arange(0, head_size, 2) / head_size)
    )
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _add_gemma4(writer: Any, model: Model, shapes: Mapping[str, tuple[int, ...]]) -> Constants:
    config, layers = model.text_config, range(model.layer_count)
    _require(
        model, config, hidden_activation=("gelu_pytorch_tanh",), use_bidirectional_attention=(None, "vision")
    )
    kinds = config.get("layer_types") or ["sliding_attention" if (layer + 1) % 6 else "" for layer in layers]
    # transformers makes the last layer a full one whatever the config says.
    sliding = [kinds[layer] == "sliding_attention" and layer != layers[-1] for layer in layers]
    # Sizes come from the shapes, since configs have spelled those of the full layers in two ways.
    head_size, kv_heads = {}, {}
    for layer in reversed(layers):
        head_size[sliding[layer]] = size = shapes[f"blk.{layer}.attn_q_norm.weight"][0]
        if keys := shapes.get(f"blk.{layer}.attn_k.weight"):
            kv_heads[sliding[layer]] = keys[0] // size
    full_size, sliding_size = head_size[False], head_size.get(True, head_size[False])

    writer.add_context_length(int(config.get("max_position_embeddings", 131_072)))
    writer.add_head_count(shapes["blk.0.attn_q.weight"][0] // head_size[sliding[0]])
    writer.add_head_count_kv(_one_or_each([kv_heads[each] for each in sliding]))
    writer.add_key_length(full_size)
    writer.add_value_length(full_size)
    writer.add_key_length_swa(sliding_size)
    writer.add_value_length_swa(sliding_size)
    writer.add_sliding_window(int(config.get("sliding_window", 512)))
    writer.add_sliding_window_pattern(sliding)
    writer.add_shared_kv_layers(int(config.get("num_kv_shared_layers") or 0))
    writer.add_embedding_length_per_layer_input(shapes.get("per_layer_proj_norm.weight", (0,))[0])
    writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))
    # Left out, llama.cpp would cap at 30.
    writer.add_final_logit_softcapping(float(config.get("final_logit_softcapping") or 0))

    rope: dict[str, Any] = config.get("rope_parameters") or _GEMMA4_ROPE
    full, local = rope["full_attention"], rope["sliding_attention"]
    _require(model, full, rope_type=("proportional",), factor=(1,))
    _require(model, local, rope_type=("default",))
    writer.add_rope_freq_base(float(full["rope_theta"]))
    writer.add_rope_freq_base_swa(float(local["rope_theta"]))
    writer.add_rope_dimension_count(full_size)
    writer.add_rope_dimension_count_swa(sliding_size)
    turning = int(full.get("partial_rotary_factor", 1) * full_size) // 2
    return {_ROPE_DIVISORS: np.where(np.arange(full_size // 2) < turning, 1, _NEVER_TURNS).astype(np.float32)}
