"""Llama's layers with routed experts in place of the MLP."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from fp4mix.network import layers
from fp4mix.network.layers import Layer, State, Step
from fp4mix.network.loader import Loader
from fp4mix.network.runners.llama import LlamaRunner


class MoeRunner(LlamaRunner):
    def layer(self, loader: Loader, index: int) -> Layer:
        model, prefix = self.model, self.model.layer_prefix(index)
        routers = [
            weight.module.removeprefix(prefix)
            for weight in model.layers[index]
            if weight.component == "router" and "shared" not in weight.name
        ]
        if not routers:
            return super().layer(loader, index)
        block_name, router_name = (
            ("block_sparse_moe", "router") if self.model_type == "granitemoe" else ("mlp", "gate")
        )
        layer = loader.build(
            lambda: self.kind("DecoderLayer")(self.config, index),
            prefix,
            without=[f"{block_name}.experts"],
            renamed={f"{block_name}.{router_name}": routers[0]},
        )
        block = getattr(layer, block_name)
        return [
            *self.attention_steps(loader, layer, prefix),
            layers.route(getattr(block, router_name)),
            layers.routed_experts(model, index, ACT2FN[self.config.hidden_act], self.gain),
            layers.add_routed(self.gain),
            *(self._shared_expert(block, prefix) if hasattr(block, "shared_expert") else [Step(_drop_input)]),
        ]

    def _shared_expert(self, block: Any, prefix: str) -> list[Step]:
        def gate(inputs: Tensor) -> Tensor:
            return torch.sigmoid(block.shared_expert_gate(inputs))

        return layers.mlp(self.model, prefix + "mlp.shared_expert", block.shared_expert, gate=gate)


def _drop_input(state: State) -> None:
    del state["input"]
