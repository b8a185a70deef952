"""Nemotron-H's layers, each built from a config of its own, since transformers ignores `block_configs`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import ACT2FN

from fp4mix.models.families.nemotron_h import LAYER_LISTS, describe_layers
from fp4mix.models.model import Model
from fp4mix.network import layers
from fp4mix.network.layers import Layer, State, Step
from fp4mix.network.loader import Loader, build_config
from fp4mix.network.runners.base import TransformersRunner

# transformers takes these for n_routed_experts, and in Bolt's config they match no tensor.
_MISLEADING = ("num_local_experts", "num_experts")
# At Bolt's width the scan takes half a GiB for this many tokens.
_SEGMENT_TOKENS = 512


def _scan(mixer: Any, state: State) -> Tensor:
    """Run a Mamba mixer over each sample in segments. The cache carries its state, and the gradient's."""
    inputs = state["input"]
    samples, length, _ = inputs.shape
    outputs = inputs.new_empty(samples, length, mixer.intermediate_size)
    # Even segments, because a last one of a single token would take a path that has no gradient.
    count = math.ceil(length / _SEGMENT_TOKENS)
    for sample in range(samples):
        cache = DynamicCache(config=mixer.config)
        for start, stop in pairwise(length * place // count for place in range(count + 1)):
            outputs[sample, start:stop] = mixer(inputs[sample, None, start:stop], cache)[0]
    return outputs


class NemotronRunner(TransformersRunner):
    def __init__(self, model: Model) -> None:
        super().__init__(model, "nemotron_h", "NemotronH")
        self._layers = describe_layers(model.text_config)
        self.rehearse()

    def _config(self, index: int) -> Any:
        dropped = (*LAYER_LISTS, *_MISLEADING, "num_hidden_layers", "num_nextn_predict_layers")
        shared = {
            key: value
            for key, value in self.model.text_config.items()
            if key not in dropped and not key.startswith("mtp_")
        }
        kinds = {"layers_block_type": [kind for kind, _ in self._layers]}
        return build_config(self.model, self.kind("Config"), shared | self._layers[index][1] | kinds)

    def layer(self, loader: Loader, index: int) -> Layer:
        model, kind, config = self.model, self._layers[index][0], self._config(index)
        without = ["mixer.experts"] if kind == "moe" else []
        block = loader.build(lambda: self.kind("Block")(config, index), model.layer_prefix(index), without)
        prefix, mixer = model.layer_prefix(index) + "mixer", block.mixer
        body: Layer
        if kind == "moe":
            body = self._moe(index, config, prefix, mixer)
        elif kind == "mlp":
            body = layers.mlp(model, prefix, mixer)
        elif kind == "full_attention":
            body = layers.attention(model, prefix, mixer, lambda state: {})
        else:
            body = layers.residual_branch(
                model, prefix, mixer, ["in_proj"], "out_proj", partial(_scan, mixer)
            )
        return [layers.normalize(block.norm), *body]

    def _moe(self, index: int, config: Any, prefix: str, mixer: Any) -> Layer:
        latent = isinstance(mixer.fc1_latent_proj, nn.Linear)
        experts = layers.routed_experts(
            self.model, index, ACT2FN[config.mlp_hidden_act], None if latent else 1.0
        )

        def narrow(state: State) -> None:
            state["expert_input"] = mixer.fc1_latent_proj(state["input"])

        def widen(state: State) -> None:
            state["hidden"] = state["hidden"] + mixer.fc2_latent_proj(state.pop("routed"))

        routed: Layer = [experts, layers.add_routed(1.0)]
        if latent:
            routed = [
                Step(narrow, {f"{prefix}.fc1_latent_proj.weight": mixer.fc1_latent_proj}),
                experts,
                Step(widen, {f"{prefix}.fc2_latent_proj.weight": mixer.fc2_latent_proj}, "routed", 1.0),
            ]
        # The shared expert comes last, where its rounding can make up for the others'.
        shared = layers.mlp(self.model, f"{prefix}.shared_experts", mixer.shared_experts)
        return [layers.route(mixer.gate), *routed, *shared]

    def final_norm(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        config = self._config(0)
        return self.norm(loader, "norm_f", config.hidden_size, config.layer_norm_epsilon)
