"""Gemma 4's layers: a norm on both sides of each branch, shared keys and values, per-layer embeddings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network import layers
from fp4mix.network.layers import Layer, State, Step
from fp4mix.network.loader import Loader, build_config
from fp4mix.network.runners.base import TransformersRunner


class _SharedKv:
    """Keeps in the state what some layers leave for later ones, with positions on the second axis."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __getitem__(self, kind: str) -> tuple[Tensor, ...]:
        return tuple(self._state[f"{kind}_{part}"].transpose(1, 2) for part in ("keys", "values"))

    def __setitem__(self, kind: str, pair: tuple[Tensor, Tensor]) -> None:
        for part, tensor in zip(("keys", "values"), pair, strict=True):
            self._state[f"{kind}_{part}"] = tensor.transpose(1, 2).contiguous()


class Gemma4Runner(TransformersRunner):
    def __init__(self, model: Model) -> None:
        super().__init__(model, "gemma4", "Gemma4")
        self.config = build_config(model, self.kind("TextConfig"), model.text_config)
        self._extra_width = self.config.hidden_size_per_layer_input
        self.rehearse()

    def embed(self, loader: Loader, ids: Tensor) -> Tensor:
        return super().embed(loader, ids) * self.config.hidden_size**0.5

    def start(self, ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        return {"hidden": embeddings} | ({"ids": ids, "embeddings": embeddings} if self._extra_width else {})

    def layer(self, loader: Loader, index: int) -> Layer:
        model, prefix = self.model, self.model.layer_prefix(index)
        layer = loader.build(lambda: self.kind("TextDecoderLayer")(self.config, index), prefix)

        def extras(state: State) -> dict[str, Any]:
            rotary = self.kind("TextRotaryEmbedding")(self.config)
            angles = layers.rotary_angles(rotary, state["input"], self.config.layer_types[index])
            return {"position_embeddings": angles, "shared_kv_states": _SharedKv(state)}

        def scale(state: State) -> None:
            state["hidden"] = state["hidden"] * layer.layer_scalar

        return [
            layers.normalize(layer.input_layernorm),
            *layers.attention(
                model, prefix + "self_attn", layer.self_attn, extras, post_norm=layer.post_attention_layernorm
            ),
            layers.normalize(layer.pre_feedforward_layernorm),
            *layers.mlp(model, prefix + "mlp", layer.mlp, post_norm=layer.post_feedforward_layernorm),
            *(self._per_layer_branch(loader, layer, index) if self._extra_width else []),
            Step(scale),
        ]

    def _per_layer_branch(self, loader: Loader, layer: Any, index: int) -> list[Step]:
        # Each layer looks up its own slice, since all the slices together are four times as wide as "hidden".
        width, hidden_size = self._extra_width, self.config.hidden_size
        own = slice(index * width, (index + 1) * width)
        table, projections = (loader.weight(name) for name in self._lasting_names()[:2])
        projection = loader.rows(projections, own.start, own.stop)
        norm = self.norm(loader, "per_layer_projection_norm", width, self.config.rms_norm_eps)

        def call(state: State) -> Tensor:
            projected = norm(state["embeddings"] @ projection.T * hidden_size**-0.5)
            extra = (projected + loader.look_up(table, state["ids"], own) * width**0.5) * 2**-0.5
            return layer.act_fn(layer.per_layer_input_gate(state["input"])) * extra

        branch = layers.residual_branch(
            self.model,
            self.model.layer_prefix(index).removesuffix("."),
            layer,
            ["per_layer_input_gate"],
            "per_layer_projection",
            call,
            post_norm=layer.post_per_layer_input_norm,
        )
        return [layers.normalize(lambda hidden: hidden), *branch]

    def _lasting_names(self) -> list[str]:
        modules = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
        return [f"{self.model.prefix}{module}.weight" for module in modules]

    def lasting_weights(self) -> list[Weight]:
        return [self.model.weights[name] for name in self._lasting_names() if name in self.model.weights]

    def final_norm(self, loader: Loader) -> Callable[[Tensor], Tensor]:
        return self.norm(loader, "norm", self.config.hidden_size, self.config.rms_norm_eps)

    def finish_logits(self, logits: Tensor) -> Tensor:
        cap = self.config.final_logit_softcapping
        return torch.tanh(logits / cap) * cap if cap else logits
