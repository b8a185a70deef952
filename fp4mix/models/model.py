"""A checkpoint read as a language model, from its headers alone."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fp4mix.checkpoint.source import Checkpoint
from fp4mix.models.families.base import Config, Family
from fp4mix.models.stacks import TurnedReader
from fp4mix.models.weights import Weight

_FINAL_NORM = re.compile(r"(norm(_f)?|ln_(f|out)|(final|out|embedding)_\w*norm|layer_?norm)\.weight")


@dataclass(frozen=True, eq=False)
class Model:
    checkpoint: Checkpoint
    family: Family
    # The language model's own part of the config.
    text_config: Config
    # What the names in the decoder's layers start with, before the number, such as "model.layers.".
    stack: str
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
    def prefix(self) -> str:
        """What the decoder's tensor names start with, such as "model."."""
        return self.stack[: self.stack.rfind(".", 0, -1) + 1]

    def layer_prefix(self, layer: int) -> str:
        return f"{self.stack}{layer}."

    @cached_property
    def final_norm(self) -> str:
        """Or, where that has no weight, another tensor that is never quantized and that training changes."""
        weights = [*self.layers[None], *self.layers[self.layer_count - 1]]
        norms = [each.name for each in weights if each.component == "norms" and each.name.endswith("weight")]
        final = (name for name in norms if _FINAL_NORM.fullmatch(name.removeprefix(self.prefix)))
        return next(final, None) or next(iter(norms), str(self.embeddings))

    @cached_property
    def cached_attention(self) -> dict[int, str]:
        """By layer, the attention module whose key and value scales vLLM loads. Latent attention has none."""
        names: dict[tuple[int, str], set[str]] = defaultdict(set)
        for weight in self.weights.values():
            if weight.component == "attention" and weight.layer is not None:
                module, _, name = weight.module.rpartition(".")
                names[weight.layer, module].add(name)
        return {
            layer: module
            for (layer, module), own in names.items()
            if own & {"o_proj", "k_proj"} and "kv_b_proj" not in own
        }

    def never_runs(self, weight: Weight) -> bool:
        """Whether checkpoints keep this weight although the model does not use it."""
        # The last layers may take their keys and values from earlier ones.
        shared = self.text_config.get("num_kv_shared_layers")
        is_late = type(shared) is int and (weight.layer or 0) >= self.layer_count - shared
        return is_late and weight.module.endswith((".k_proj", ".v_proj"))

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
        """Rows of a weight as [outputs, inputs], in the source's dtype."""
        stop = weight.rows if stop is None else stop
        if weight.turned:
            return self._turned.read(weight, start, stop)
        return self.checkpoint.read_rows(weight.tensor, weight.first_row + start, weight.first_row + stop)

    def read_stored(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        """What lies where these rows would if no tensor were turned. Written back there, they make a copy."""
        if not weight.turned:
            return self.read(weight, start, stop)
        length = self.checkpoint.tensors[weight.tensor].shape[-1]
        first, last = ((weight.first_row + row) * weight.columns for row in (start, stop))
        values = self.checkpoint.read_rows(weight.tensor, first // length, -(-last // length)).ravel()
        return values[first % length :][: last - first].reshape(stop - start, weight.columns)

    @cached_property
    def _turned(self) -> TurnedReader:
        return TurnedReader(self.checkpoint)
