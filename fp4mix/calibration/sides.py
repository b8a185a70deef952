"""The two models that the samples go through: the source, and the source as a plan has rounded it so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from fp4mix.models.weights import Weight
from fp4mix.network.forward import LayerPass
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
