"""The plan: every tensor's fate and size, fixed before any weight is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

import numpy as np

from fp4mix.checkpoint.tensors import TensorSpec
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.base import Format
from fp4mix.quantize.rounding import ROUNDINGS, Rounding
from fp4mix.recipes.schema import Component, Recipe

INPUT_SCALE = "input_scale"


@dataclass(frozen=True, slots=True)
class Entry:
    weight: Weight
    # None: copied.
    format: Format | None
    # The tensors that it goes into, by part. A copy has the one part "weight".
    outputs: Mapping[str, TensorSpec]
    # Its own bytes, which are fewer than the outputs' where it shares a stacked tensor.
    size: int
    # The row of the outputs where it starts.
    first_row: int = 0
    # Whether the source has it in this format already, so that its codes and scales are copied.
    is_carried: bool = False

    @property
    def format_name(self) -> str:
        return self.format.name if self.format else self.outputs["weight"].dtype.lower()


def measures_inputs(entry: Entry, recipe: Recipe) -> bool:
    """Whether it has an input scale that calibration must find."""
    has_scale = entry.format and entry.format.input_range
    return bool(has_scale) and recipe.input_scale(entry.format_name).constant is None


@dataclass(frozen=True)
class Stage:
    """What is finished in one go: a layer, or the weights before or after the layers."""

    label: str
    layer: int | None
    entries: list[Entry]


@dataclass
class PlanRow:
    component: str
    format: str
    tensors: int = 0
    parameters: int = 0
    source_bytes: int = 0
    output_bytes: int = 0

    @property
    def bits_per_weight(self) -> float | None:
        return 8 * self.output_bytes / self.parameters if self.parameters else None


@dataclass(frozen=True, eq=False)
class Plan:
    model: Model
    # With the flags applied and the rounding filled in.
    recipe: Recipe
    # By weight name.
    entries: Mapping[str, Entry]
    # Whether samples must run through the model.
    calibrated: bool
    # The key and value scales of each attention layer.
    kv_scales: Mapping[int, tuple[TensorSpec, TensorSpec]] = field(default_factory=dict)
    # The tensor-parallel sizes that will load. Empty: the target has no such thing.
    tensor_parallel: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def rounding(self) -> Rounding:
        return ROUNDINGS[self.recipe.rounding or "gptq"]

    def input_scale(self, entry: Entry, amax: float = 0, quiet: float = 0) -> np.ndarray:
        """Of an entry whose format has one, from what calibration saw."""
        assert entry.format and entry.format.input_range
        return self.recipe.input_scale(entry.format.name).of(entry.format.input_range, amax, quiet)

    @cached_property
    def has_fp8_cache(self) -> bool:
        attends = any(weight.component == "attention" for weight in self.model.weights.values())
        return attends and self.recipe.kv_cache == "fp8"

    @cached_property
    def stages(self) -> list[Stage]:
        layers: dict[int | None, list[Entry]] = defaultdict(list)
        last: list[Entry] = []
        for name, entry in self.entries.items():
            # A tied head is rounded on the last layer's outputs too.
            at_end = entry.weight.component == "lm_head" or (name == self.model.head and entry.format)
            (last if at_end or entry.weight.component == "draft" else layers[entry.weight.layer]).append(
                entry
            )
        count = self.model.layer_count
        return [
            Stage("embeddings", None, layers[None]),
            *(Stage(f"layer {layer + 1} of {count}", layer, layers[layer]) for layer in range(count)),
            Stage("head", None, last),
        ]

    def tensors_of(self, stage: Stage) -> list[TensorSpec]:
        specs = {spec.name: spec for entry in stage.entries for spec in entry.outputs.values()}
        return [*specs.values(), *self.cache_scales_of(stage)]

    def cache_scales_of(self, stage: Stage) -> tuple[TensorSpec, ...]:
        return () if stage.layer is None else self.kv_scales.get(stage.layer, ())

    @cached_property
    def rows(self) -> list[PlanRow]:
        """The table by component and format."""
        rows: dict[tuple[str, str], PlanRow] = {}
        for entry in self.entries.values():
            key = (entry.weight.component, entry.format_name)
            row = rows.setdefault(key, PlanRow(*key))
            row.tensors += 1
            row.parameters += entry.weight.parameters
            row.source_bytes += self.model.stored_size(entry.weight)
            row.output_bytes += entry.size
        order = get_args(Component)
        table = sorted(rows.values(), key=lambda row: (order.index(row.component), -row.parameters))
        if scales := [spec for pair in self.kv_scales.values() for spec in pair]:
            table.append(PlanRow("kv_cache", "fp8", len(scales), 0, 0, sum(spec.size for spec in scales)))
        return table

    @property
    def output_bytes(self) -> int:
        return sum(row.output_bytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.output_bytes / sum(row.parameters for row in self.rows)
