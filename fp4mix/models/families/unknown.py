"""Any other decoder. Modules with Llama's names are safe to round without data, and the rest are kept."""

from __future__ import annotations

from collections.abc import Sequence

from fp4mix.models.families.base import ROUTER, Config, Family, Role, attention_roles, expert_roles, mlp_roles

# A rule that reaches these is refused: they are most of a model, and keeping them would be a silent failure.
UNKNOWN_STACK = "its experts are stacked in a layout that fp4mix does not know"

FAMILY = Family(
    name="unknown",
    model_types=(),
    roles=[
        *attention_roles("self_attn"),
        Role(r"self_attn\.qkv_proj", "attention", "rows"),
        *mlp_roles("mlp", "mlp", up="gate_proj|up_proj|gate_up_proj"),
        *mlp_roles(r"mlp\.shared_experts?", "shared_experts"),
        *expert_roles(r"mlp\.experts"),
        Role(r".*\b(gate|router)\b.*", "router", protected=ROUTER),
        Role(r".*\b(experts|input_linear|output_linear)\b.*", "experts", protected=UNKNOWN_STACK),
    ],
)


def explain(config: Config, known: Sequence[Family]) -> str:
    types = ", ".join(sorted(name for family in known for name in family.model_types))
    name = config.get("model_type")
    variant = "this variant of " if any(name in family.model_types for family in known) else ""
    return f"no model family builds the layers of {variant}model_type {name!r} (known: {types})"
