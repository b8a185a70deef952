"""Nemotron-H: each layer is one Mamba-2, attention, MLP or MoE mixer, with sizes of its own."""

from __future__ import annotations

from typing import Any

from fp4mix.errors import InputError
from fp4mix.models.families.base import (
    NOT_LINEAR,
    ROUTER,
    Config,
    Family,
    Role,
    Stack,
    attention_roles,
    expert_roles,
    mlp_roles,
)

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


class _NemotronH(Family):
    def declared_layers(self, config: Config) -> int:
        return len(describe_layers(config))

    def splits_over(self, config: Config, gpus: int) -> bool:
        groups = config.get("n_groups") or config.get("mamba_n_groups") or 1
        heads = config.get("mamba_num_heads") or gpus
        return heads % gpus == 0 and (groups == 1 or groups % gpus == 0) and super().splits_over(config, gpus)


FAMILY = _NemotronH(
    name="nemotron_h",
    model_types=("nemotron_h", "nemotron_h_puzzle"),
    roles=[
        *expert_roles(r"mixer\.experts"),
        *mlp_roles(r"mixer\.shared_experts", "shared_experts"),
        *mlp_roles("mixer", "mlp"),
        *attention_roles("mixer"),
        Role(r"mixer\.in_proj", "mamba"),
        Role(r"mixer\.out_proj", "mamba", "columns"),
        Role(r"mixer\.(conv1d|A_log|D|dt_bias)", "mamba", protected=NOT_LINEAR),
        Role(r"mixer\.fc[12]_latent_proj", "latent"),
        Role(r"mixer\.gate(\..*)?", "router", protected=ROUTER),
    ],
    stacks=[
        Stack(f"mixer.experts.{matrix}", "mixer.experts", (matrix,)) for matrix in ("up_proj", "down_proj")
    ],
    embeddings=("embeddings", "embedding", "embed_tokens"),
    final_norm="norm_f",
    default_recipe="nemotron-bolt",
)
