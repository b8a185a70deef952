"""Layers of attention and then an MLP, each behind a norm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING

from fp4mix.models.model import Model
from fp4mix.network import layers
from fp4mix.network.layers import Layer, State, Step
from fp4mix.network.loader import Loader, build_config
from fp4mix.network.runners.base import TransformersRunner


class LlamaRunner(TransformersRunner):
    def __init__(self, model: Model) -> None:
        self.model_type = model.text_config["model_type"]
        # As AutoConfig does, since Mistral's own classes would slide the window in every layer.
        if self.model_type == "mistral" and "layer_types" in model.text_config:
            self.model_type = "ministral"
        config_class = CONFIG_MAPPING[self.model_type]
        super().__init__(model, self.model_type, config_class.__name__.removesuffix("Config"))
        self.config = build_config(model, config_class, model.text_config)
        if self.model_type == "ministral" and not self.config.head_dim:
            self.config.head_dim = self.config.hidden_size // self.config.num_attention_heads
        # Only Granite has these multipliers.
        granite = self.model_type.startswith("granite")
        self.gain = self.config.residual_multiplier if granite else 1.0
        self._embedding_gain = self.config.embedding_multiplier if granite else 1.0
        self._logit_divisor = self.config.logits_scaling if granite else 1.0
        self.rehearse()

    def start(self, ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        return {"hidden": embeddings * self._embedding_gain}

    def layer(self, loader: Loader, index: int) -> Layer:
        prefix = self.model.layer_prefix(index)
        layer = loader.build(lambda: self.kind("DecoderLayer")(self.config, index), prefix)
        return [
            *self.attention_steps(loader, layer, prefix),
            *layers.mlp(self.model, prefix + "mlp", layer.mlp, gain=self.gain),
        ]

    def attention_steps(self, loader: Loader, layer: Any, prefix: str) -> list[Step]:
        """The first half of a layer, up to the input of the second."""

        def extras(state: State) -> dict[str, Any]:
            rotary = self.kind("RotaryEmbedding")(self.config)
            return {"position_embeddings": layers.rotary_angles(rotary, state["input"])}

        return [
            layers.normalize(layer.input_layernorm),
            *layers.attention(self.model, prefix + "self_attn", layer.self_attn, extras, gain=self.gain),
            layers.normalize(layer.post_attention_layernorm),
        ]

    def final_norm(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        return self.norm(loader, "norm", self.config.hidden_size, self.config.rms_norm_eps)

    def finish_logits(self, logits: Tensor) -> Tensor:
        return logits if self._logit_divisor == 1 else logits / self._logit_divisor
