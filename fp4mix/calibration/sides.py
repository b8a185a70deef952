"""The two models that the samples go through: the source, and the source as a plan has rounded it so far."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fp4mix.network.forward import LayerPass
from fp4mix.network.loader import Loader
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


@dataclass(eq=False)
class RoundedModel:
    plan: Plan
    # Its activations, and its own copy of the current layer. Only a rounding that feeds back has them.
    position: LayerPass | None = None

    def quantized(self, names: Iterable[str]) -> list[Entry]:
        entries = (self.plan.entries.get(name) for name in names)
        return [entry for entry in entries if entry and entry.format]

    @torch.no_grad()
    def finish_layer(self) -> None:
        if self.position:
            self.position.finish()


class Group(Protocol):
    """Matrices that are rounded together, while the reference stands before them."""

    def round(self, model: RoundedModel) -> Iterator[Piece]:
        """The rounded rows, which `model` computes with from then on. Every rank gets them all."""
