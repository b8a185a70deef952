"""A checkpoint read as a language model, from its headers alone."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fp4mix.checkpoint.source import Checkpoint
from fp4mix.models.families.base import Config, Family
from fp4mix.models.weights import Weight


@dataclass(frozen=True, eq=False)
class Model:
    checkpoint: Checkpoint
    family: Family
    # The language model's own part of the config.
    text_config: Config
    # What the decoder's tensor names start with, such as "model.".
    prefix: str
    layer_count: int
    weights: Mapping[str, Weight]
    # Names in `weights`. A tied head is the embeddings. None: not found, in an unknown architecture.
    embeddings: str | None
    head: str | None
    # What calibration and eval lack to run this model. None: nothing.
    cannot_run: str | None = None
    # Where the source is odd, how it is read.
    notes: tuple[str, ...] = ()

    @property
    def final_norm(self) -> str:
        return f"{self.prefix}{self.family.final_norm}.weight"

    def layer_prefix(self, layer: int) -> str:
        return f"{self.prefix}layers.{layer}."

    @cached_property
    def layers(self) -> Mapping[int | None, list[Weight]]:
        """The weights of each layer, and under None those outside the layers."""
        layers = defaultdict(list)
        for weight in self.weights.values():
            layers[weight.layer].append(weight)
        return layers

    @property
    def width(self) -> int:
        """Of the residual stream."""
        return self.weights[str(self.embeddings)].columns

    def stored_size(self, weight: Weight) -> int:
        """Its share of the bytes of the source's tensor."""
        size = self.checkpoint.stored_size(weight.tensor)
        if weight.name == weight.tensor:
            return size
        return size * weight.parameters // math.prod(self.checkpoint.tensors[weight.tensor].shape)

    def read(self, weight: Weight, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Rows of a weight, in the source's dtype."""
        stop = weight.rows if stop is None else stop
        return self.checkpoint.read_rows(weight.tensor, weight.first_row + start, weight.first_row + stop)
