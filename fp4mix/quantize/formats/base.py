"""What every number format offers. Arrays in, arrays out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fp4mix.quantize.grids import Grid

if TYPE_CHECKING:
    from torch import Tensor


# The stored arrays of one matrix, by the last part of their tensor name, such as "weight_scale".
Parts = dict[str, np.ndarray]
# The safetensors dtype and the shape of each.
PartSpecs = dict[str, tuple[str, tuple[int, ...]]]


class Format(ABC):
    """A way to store a matrix of shape [outputs, inputs].

    Rows are independent once `amax` is known, so a large matrix can be encoded a run of rows at a time:
    a part is either a scalar, the same for every run, or has one leading entry a row or block of rows.
    """

    name: str
    # The row length must be a multiple of this.
    row_multiple: int = 1
    # This many rows share scales, so a run must start at a multiple of it.
    block_rows: int = 1
    # A calibrated `input_scale` is the largest input over this. None: the format stores none.
    input_range: float | None = None
    # Whether the serving kernel rounds the inputs so coarsely that the weights should answer it.
    has_coarse_inputs: bool = False
    # Whether one scale covers the matrix, which makes `amax` matter.
    has_global_scale: bool = False

    @abstractmethod
    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        """The parts that `encode` returns. `input_scale` is not among them."""

    @abstractmethod
    def encode(
        self, weight: np.ndarray, amax: float, *, search: bool = False, importance: np.ndarray | None = None
    ) -> Parts:
        """Round finite BF16, F16 or F32 rows on the calling thread, with the GIL released.

        `amax` is the largest magnitude in the whole matrix and its fused partners. `search` tries several
        scales a block, and `importance`, each column's mean squared input, weights their errors.
        """

    @abstractmethod
    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid | None:
        """For error feedback on F32 matrices [batch, rows, columns]. None: too fine to gain from it.

        `energies` are the inputs' mean squares, for each matrix or for all.
        """

    @abstractmethod
    def decode(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """The F32 matrix that the parts stand for."""

    def squared_error(self, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> tuple[float, float]:
        """The sums of squares of `decode(parts) - weight` and of `weight`. Runs of rows add up."""
        original = weight.astype(np.float64)
        miss = self.decode(parts) - original
        return float(np.einsum("ij,ij->", miss, miss)), float(np.einsum("ij,ij->", original, original))

    def round_inputs(self, inputs: Tensor, input_scale: float | None) -> Tensor:
        """The activations as the serving kernel sees them."""
        return inputs
