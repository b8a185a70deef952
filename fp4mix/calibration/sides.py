"""The two models that the samples go through: the source, and the source as a plan has rounded it so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Protocol

import torch
from torch import Tensor

from fp4mix.calibration.statistics import Observations
from fp4mix.models.weights import Weight
from fp4mix.network.forward import LayerPass
from fp4mix.network.layers import Layer
from fp4mix.network.loader import Loader
from fp4mix.network.pool import TokenArray
from fp4mix.network.stream import Stream
from fp4mix.quantize.rounding import Piece
from fp4mix.ranks import Ranks
from fp4mix.recipes.plan import Entry, Plan


@dataclass(frozen=True)
class Reference:
    """The unquantized model, on this rank's samples."""

    stream: Stream
    loader: Loader
    ranks: Ranks
    # For each token, whether it may guide rounding.
    counts: Tensor
    # What such a token is worth as evidence of the inputs that other text will bring.
    token_worth: float
    # The factors by which the layer adds up its residual stream and its branches, by their names in a stream.
    gains: Mapping[str, float]
    # Whether an input scale depends on how quiet the inputs' blocks get.
    counts_blocks: bool

    def observations(self, count: int, columns: int) -> Observations:
        return Observations(count, columns, self.loader.device, self.counts_blocks)

    def behind(self, stream: Stream, key: str, read: Callable[[TokenArray], Tensor]) -> Tensor | None:
        """What the branch `key` would have to add, to undo the drift that the residual stream has so far."""
        if key not in self.gains:
            return None
        earlier = [name for name in self.gains if name != key and name in stream.arrays]
        drifts = (
            torch.sub(read(self.stream.arrays[name]), read(stream.arrays[name])).mul_(
                self.gains[name] / self.gains[key]
            )
            for name in earlier
        )
        return reduce(Tensor.add_, drifts)


@dataclass(eq=False)
class RoundedModel:
    plan: Plan
    # Its activations, and its place in its own copy of the layer. Only a rounding that feeds back has them.
    stream: Stream | None = None
    position: LayerPass | None = None
    _input_roundings: dict[Weight, Callable[[Tensor], Tensor]] = field(default_factory=dict)

    def enter(self, stream: Stream, layer: Layer) -> None:
        layer.tap, self._input_roundings = self.served, {}
        self.position = LayerPass(stream, layer)

    def set_input_scale(self, weights: Iterable[Weight], seen: Observations) -> None:
        """These matrices share a static scale: the one that all of `seen` calls for."""
        entries = [
            entry for entry in self.quantized(weights) if entry.format and entry.format.has_coarse_inputs
        ]
        if entries and (number_format := entries[0].format):
            loudest = seen.inputs(int(seen.amaxes.argmax()))
            scale = float(self.plan.input_scale(entries[0], loudest.amax, loudest.quiet))
            rounding = partial(number_format.round_inputs, input_scale=scale)
            self._input_roundings |= dict.fromkeys((entry.weight for entry in entries), rounding)

    def served(self, weight: Weight, inputs: Tensor) -> Tensor:
        """The matrix's inputs as the server will round them, where that is coarse enough to matter."""
        return self._input_roundings[weight](inputs) if weight in self._input_roundings else inputs

    def quantized(self, weights: Iterable[Weight]) -> list[Entry]:
        entries = (self.plan.entries.get(weight.name) for weight in weights)
        return [entry for entry in entries if entry and entry.format and not entry.is_carried]

    @torch.no_grad()
    def finish_layer(self) -> None:
        if self.position:
            self.position.finish()
            # Its weights must be gone before the next layer's are read.
            self.position = None


class Group(Protocol):
    """Matrices that are rounded together, while the reference stands before them."""

    def round(self, model: RoundedModel) -> Iterator[Piece]:
        """The rounded rows, which `model` computes with from then on. Every rank gets them all."""
