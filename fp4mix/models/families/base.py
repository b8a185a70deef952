"""What a model family declares: the roles of its tensors. `network/runners` runs its layers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fp4mix.models.weights import Split, Weight

Config = Mapping[str, Any]

NOT_LINEAR = "only the matrices of linear layers are quantized"
ROUTER = "vLLM never quantizes a router"


@dataclass(frozen=True)
class Role:
    """The modules of a layer whose names match `pattern`. Its group `expert` is the expert's number."""

    pattern: str
    component: str
    split: Split | None = None
    # vLLM's name for the matrix that it joins these into.
    fused_as: str | None = None
    protected: str | None = None

    def match(self, module: str) -> re.Match[str] | None:
        return self._compiled.fullmatch(module)

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


@dataclass(frozen=True)
class Stack:
    """A tensor [experts, rows, columns]. Each expert's rows are its `matrices`, one after the other."""

    tensor: str
    experts: str
    matrices: tuple[str, ...]


@dataclass(frozen=True)
class Family:
    """Declared without torch, so that planning stays light."""

    name: str
    model_types: tuple[str, ...]
    # The first match wins. Names are relative to a layer.
    roles: Sequence[Role]
    stacks: Sequence[Stack] = ()
    # Relative to the decoder.
    embeddings: tuple[str, ...] = ("embed_tokens",)
    final_norm: str = "norm"
    default_recipe: str = "mlp-nvfp4"
    # Whether a config that does not say means a head tied to the embeddings.
    ties_by_default: bool = False

    def fits(self, config: Config) -> bool:
        return config.get("model_type") in self.model_types

    def declared_layers(self, config: Config) -> int | None:
        return config.get("num_hidden_layers")

    def splits_over(self, config: Config, gpus: int) -> bool:
        """Whether vLLM can share the heads among this many GPUs."""
        heads = config.get("num_attention_heads") or gpus
        kv_heads = config.get("num_key_value_heads") or heads
        return heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0)

    def never_runs(self, config: Config, weight: Weight) -> bool:
        """Whether checkpoints keep this weight although the model does not use it."""
        return False


def attention_roles(module: str) -> list[Role]:
    return [
        Role(rf"{module}\.[qkv]_proj", "attention", "rows", fused_as="qkv_proj"),
        Role(rf"{module}\.o_proj", "attention", "columns"),
    ]


def mlp_roles(
    module: str, component: str, up: str = "gate_proj|up_proj", down: str = "down_proj"
) -> list[Role]:
    return [
        Role(rf"{module}\.(?:{up})", component, "rows", fused_as="gate_up_proj"),
        Role(rf"{module}\.(?:{down})", component, "columns"),
    ]


def expert_roles(module: str, up: str = "gate_proj|up_proj", down: str = "down_proj") -> list[Role]:
    return mlp_roles(rf"(?P<group>{module})\.(?P<expert>\d+)", "experts", up, down)
