"""What a model family declares. All else comes from the names and shapes of its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    # Those of the language model's own config.
    model_types: tuple[str, ...]
    # As in vLLM's `packed_modules_mapping`, beyond q+k+v and gate+up: each matrix and what it is joined from.
    # An entry holds for the modules that have all its parts.
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Why vLLM cannot take a module quantized, by a pattern that is searched for in the module's name.
    kept: Mapping[str, str] = field(default_factory=dict)
    # A pattern for the matrices whose rows vLLM reorders as it loads them, which no scale may then span.
    reordered: str | None = None
    # Where vLLM looks a module's format up under another name: the checkpoint's text, and vLLM's.
    keys: Mapping[str, str] = field(default_factory=dict)
    # The setting that counts the stored layers, where the usual ones count something else.
    layer_count: str | None = None
    default_recipe: str = "mlp-nvfp4"
    # Whether `models/shapes.py` knows every tensor that a config implies.
    has_shapes: bool = False
    # Whether a config that does not say means a head tied to the embeddings.
    ties_by_default: bool = False

    def key(self, module: str) -> str:
        """The module's key in `quantized_layers`."""
        for ours, theirs in self.keys.items():
            module = module.replace(ours, theirs)
        return module
