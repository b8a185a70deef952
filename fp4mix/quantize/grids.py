"""The values that error feedback may round a weight to: a level times a scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Levels:
    """The numbers of a small float type that lie between two limits, and the upper limit itself.

    A level is named by its rank: the n-th from zero is n, or -n below zero.
    """

    mantissa_bits: int
    smallest_normal: float
    lowest: float
    highest: float

    @staticmethod
    def integers(lowest: int, highest: int) -> Levels:
        """Subnormal numbers are evenly spaced, so each of these levels is its own rank."""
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
