"""Gemma 4's dense text model, alone or beside its towers."""

from __future__ import annotations

from fp4mix.models.families.base import Config, Family, Role, attention_roles, mlp_roles
from fp4mix.models.weights import Weight


class _Gemma4(Family):
    def fits(self, config: Config) -> bool:
        return super().fits(config) and not config.get("enable_moe_block")

    def never_runs(self, config: Config, weight: Weight) -> bool:
        # The last layers take their keys and values from earlier ones.
        first = config.get("num_hidden_layers", 0) - (config.get("num_kv_shared_layers") or 0)
        return (weight.layer or 0) >= first and weight.module.endswith((".k_proj", ".v_proj"))


FAMILY = _Gemma4(
    name="gemma4",
    model_types=("gemma4_text",),
    roles=[
        *attention_roles("self_attn"),
        *mlp_roles("mlp", "mlp"),
        Role("per_layer_input_gate|per_layer_projection", "per_layer"),
    ],
    ties_by_default=True,
)
