"""What the solver asks of a kernel: the steps of error feedback within a panel of columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from fp4mix.quantize.grids import Levels, SearchedScales


@dataclass(frozen=True)
class Panel:
    """Some columns, in solving order. All is contiguous, with rows last and a multiple of 16 of them."""

    # [batch, columns, rows]. The kernel turns each weight into its error: weight - rounded.
    weights: Tensor
    # [batch, columns, rows]: what the errors of earlier panels add to each weight. The kernel may change it.
    carried: Tensor
    # [batch, columns, columns]. Column j aims at weights[j] + carried[j] + lower[j, :j] @ errors[:j].
    lower: Tensor
    # [batch, columns]: the cost of missing that aim, per square.
    pivots: Tensor


class PanelKernels(Protocol):
    def round_searching(self, panel: Panel, levels: Levels, scales: SearchedScales) -> tuple[Tensor, Tensor]:
        """Level indices [batch, columns, rows] and scale codes [batch, groups, rows]."""

    def round_fixed(self, panel: Panel, levels: Levels, steps: Tensor, offsets: Tensor) -> Tensor:
        """Level indices. They, the steps and the offsets are all [batch, columns, rows]."""
