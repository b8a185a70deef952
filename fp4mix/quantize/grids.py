"""What a weight may round to: the small float types, their levels, and the scales that multiply them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

E2M1_MAX = 6.0
E4M3_MAX = 448.0
# The value of every code.
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)

# Weights that share an NVFP4 block scale.
BLOCK = 16
# The E4M3 codes of 2^-6, 1 and 448. Marlin reads block scales below 2^-6, the subnormal ones, as zero.
LOWEST_SCALE_CODE = 8
UNIT_SCALE_CODE = 56
HIGHEST_SCALE_CODE = 126
# The block scales that a search tries, in codes from the plain one. Of equal errors the first wins.
SEARCH_OFFSETS = (0, -2, -1, 1, 2, 3, 4, 5, 6)

# Keeps every product of scales, and its reciprocal, a normal F32.
SMALLEST_SCALE = 2.0**-100


def scale_for(amax: float | np.ndarray, largest: float) -> np.ndarray:
    """The F32 scale that maps `amax` to `largest`. It is positive even if every value is zero."""
    magnitude = np.asarray(amax, np.float32)
    scale = np.where(magnitude == 0, np.float32(1), magnitude) / np.float32(largest)
    return np.asarray(np.maximum(scale, np.float32(SMALLEST_SCALE)))


def relative_importance(importance: np.ndarray | None, columns: int) -> np.ndarray:
    """Each column's F32 weight in a search, 1 for the largest of its block.

    Only ratios within a block matter. The floor keeps a column that calibration never excited from being
    given up, and makes a block of such columns fall back to the unweighted search.
    """
    if importance is None:
        return np.ones(columns, np.float32)
    blocks = np.asarray(importance, np.float64).reshape(columns // BLOCK, BLOCK)
    largest = blocks.max(axis=1, keepdims=True)
    return np.maximum(blocks / np.where(largest > 0, largest, 1), 2.0**-20).astype(np.float32).ravel()


@dataclass(frozen=True)
class Levels:
    """The numbers of a small float type that lie between two limits, and the upper limit itself.

    A level is named by its index: the n-th from zero is n, or -n below zero.
    """

    mantissa_bits: int
    smallest_normal: float
    lowest: float
    highest: float

    @staticmethod
    def integers(lowest: int, highest: int) -> Levels:
        """Subnormal numbers are evenly spaced, so each of these levels is its own index."""
        return Levels(7, 128.0, lowest, highest)


E2M1_LEVELS = Levels(1, 1.0, -6.0, 6.0)
E4M3_LEVELS = Levels(3, 2.0**-6, -448.0, 448.0)


@dataclass(frozen=True)
class SearchedScales:
    """Each `group` neighbours in a row share a scale, which is an E4M3 value times their matrix's unit."""

    group: int
    # [batch]
    units: Tensor
    lowest_code: int
    # The E4M3 codes to try, counted from the one that puts the group's largest weight on the highest level.
    # Of equal errors the first wins.
    candidates: tuple[int, ...]


@dataclass(frozen=True)
class FixedScales:
    """A weight is level * step + offset. Each row is cut into as many equal groups as it has steps."""

    # [batch, rows, groups]. A step may be negative or zero.
    steps: Tensor
    offsets: Tensor | None = None


@dataclass(frozen=True)
class Rounded:
    # int8 [batch, rows, columns]: the index of each weight's level.
    level_indices: Tensor
    # uint8 [batch, rows, groups]: the E4M3 codes of searched scales. No groups if the scales were fixed.
    scale_codes: Tensor

    def sign_and_magnitude(self, sign: int) -> Tensor:
        """uint8 codes of a small float type whose sign is this bit."""
        return self.level_indices.abs().byte() | ((self.level_indices >> 7).byte() & sign)


@dataclass(frozen=True)
class Grid:
    """What a format lets some matrices round to, and how it stores the outcome."""

    levels: Levels
    scales: SearchedScales | FixedScales
    # Gives the stored arrays of each matrix.
    pack: Callable[[Rounded], list[dict[str, np.ndarray]]]
