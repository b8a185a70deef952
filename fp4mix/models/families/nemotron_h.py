"""Nemotron-H: each layer is one Mamba-2, attention, MLP or MoE mixer, with sizes of its own."""

from __future__ import annotations

from typing import Any

from fp4mix.errors import InputError
from fp4mix.models.families.base import Config

# Every spelling in use, and transformers' name for it.
_MIXERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "linear_attention"),
    **dict.fromkeys(("*", "attention", "full_attention"), "full_attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}
LAYER_LISTS = ("block_configs", "layers_block_type", "layer_types", "hybrid_override_pattern")


def describe_layers(config: Config) -> list[tuple[str, dict[str, Any]]]:
    """Each layer's kind of mixer, and the settings in which it differs from the config."""
    key = next((key for key in LAYER_LISTS if isinstance(config.get(key), list | str) and config[key]), None)
    if key is None:
        raise InputError(f"The config has none of {', '.join(LAYER_LISTS)}. Restore config.json.")
    layers = []
    for block in config[key]:
        own = dict(block) if isinstance(block, dict) else {"block_type": block}
        kind = str(own.pop("block_type", None))
        if kind not in _MIXERS:
            raise InputError(f"{key} in config.json has the unknown layer type {kind!r}. Restore the file.")
        layers.append((_MIXERS[kind], {name: value for name, value in own.items() if value is not None}))
    return layers
