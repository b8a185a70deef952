"""What rounding and calibration hand to whoever writes the output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fp4mix.quantize.formats.base import Parts


@dataclass(frozen=True)
class Piece:
    """A run of rows of one weight, as they are stored."""

    name: str
    first_row: int
    rows: int
    parts: Parts
    # The sums of squares of the rounding error and of the source's rows.
    weight_error: tuple[float, float] | None = None
    # The same for the outputs on the calibration inputs.
    output_error: tuple[float, float] | None = None


@dataclass(frozen=True)
class Inputs:
    """What a matrix was given in the unquantized model."""

    amax: float
    # For each column. None: the rounding did not call for them.
    mean_squares: np.ndarray | None
    tokens: int


class Sink(Protocol):
    """Every rank makes the same calls."""

    def put(self, piece: Piece) -> None: ...

    def saw_inputs(self, name: str, inputs: Inputs) -> None: ...

    def saw_cache(self, layer: int, key_amax: float, value_amax: float) -> None: ...

    def saw_routing(self, layer: int, tokens: Sequence[int]) -> None: ...
