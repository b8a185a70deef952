"""Dense decoders with Llama's layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fp4mix.models.families.base import Family, attention_roles, mlp_roles

if TYPE_CHECKING:
    from fp4mix.models.model import Model
    from fp4mix.network.layers import Runner


class _Llama(Family):
    def runner(self, model: Model) -> Runner:
        from fp4mix.network.runners.llama import LlamaRunner

        return LlamaRunner(model)


FAMILY = _Llama(
    name="llama",
    model_types=("llama", "mistral", "qwen2", "qwen3", "granite"),
    roles=[*attention_roles("self_attn"), *mlp_roles("mlp", "mlp")],
)
