"""Dense decoders with Llama's layout."""

from __future__ import annotations

from fp4mix.models.families.base import Family, attention_roles, mlp_roles

FAMILY = Family(
    name="llama",
    model_types=("llama", "mistral", "qwen2", "qwen3", "granite"),
    roles=[*attention_roles("self_attn"), *mlp_roles("mlp", "mlp")],
)
