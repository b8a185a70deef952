"""Decoders with Llama's attention and routed experts, stored one by one or stacked."""

from __future__ import annotations

from fp4mix.models.families.base import ROUTER, Family, Role, Stack, attention_roles, expert_roles, mlp_roles

_BLOCK = "(?:mlp|block_sparse_moe)"
_GATED = ("gate_proj", "up_proj")

FAMILY = Family(
    name="moe",
    model_types=("granitemoe", "mixtral", "qwen2_moe", "qwen3_moe"),
    roles=[
        *expert_roles(rf"{_BLOCK}\.experts", up="gate_proj|up_proj|w1|w3", down="down_proj|w2"),
        *attention_roles("self_attn"),
        *mlp_roles("mlp", "mlp"),
        *mlp_roles(r"mlp\.shared_expert", "shared_experts"),
        Role(rf"{_BLOCK}\.(gate|router|router\.layer|shared_expert_gate)", "router", protected=ROUTER),
    ],
    stacks=[
        Stack("block_sparse_moe.input_linear", "block_sparse_moe.experts", _GATED),
        Stack("block_sparse_moe.output_linear", "block_sparse_moe.experts", ("down_proj",)),
        *(
            stack
            for experts in ("mlp.experts", "block_sparse_moe.experts")
            for stack in (
                Stack(f"{experts}.gate_up_proj", experts, _GATED),
                Stack(f"{experts}.down_proj", experts, ("down_proj",)),
            )
        ),
    ],
)
