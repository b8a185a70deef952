"""What fp4mix knows about each tensor of a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fp4mix.checkpoint.tensors import as_matrix
from fp4mix.errors import DamagedWeightsError
from fp4mix.quantize.kernels.magnitude import absolute_max

# The axis along which vLLM shares a matrix among GPUs.
Split = Literal["rows", "columns"]


@dataclass(frozen=True, slots=True)
class Weight:
    """A source tensor, or one expert's matrix within a stacked one."""

    # As the checkpoint would name it if it stored experts one by one.
    name: str
    dtype: str
    shape: tuple[int, ...]
    # The source tensor that holds it, and the row of that tensor where it starts.
    tensor: str
    first_row: int = 0
    # Whether that tensor is [experts, inputs, outputs]. `first_row` counts as if it were not.
    turned: bool = False
    component: str = "other"
    layer: int | None = None
    expert: int | None = None
    # Why vLLM cannot take it quantized. None: it can.
    protected: str | None = None
    # Matrices with the same `fused` become one in vLLM, under one global scale.
    fused: str = ""
    # Whether the rows of a partner follow its own there.
    leads: bool = False
    # Matrices with the same `group` must have the same format.
    group: str = ""
    split: Split | None = None
    # Further module names that a recipe may use for it.
    aliases: tuple[str, ...] = ()
    # Whether only a rule that names it reaches it, and no mere wildcard.
    on_request: bool = False

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def label(self) -> str:
        """For reports, in which a layer's experts get one line for each of their matrices."""
        return self.module if self.expert is None else f"{self.group}.*.{self.module.split('.')[-1]}"

    @property
    def fused_name(self) -> str:
        return self.fused or self.name

    @property
    def rows(self) -> int:
        return as_matrix(self.shape)[0]

    @property
    def columns(self) -> int:
        return as_matrix(self.shape)[1]

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def must_be_finite(self) -> bool:
        """Towers keep limits, which may be infinite, and of unknown tensors nothing can be said."""
        return self.component not in ("vision", "audio", "other")


# Gives the rows from `start` to `stop` of a weight: the source's, or an export's decoded.
RowReader = Callable[[Weight, int, int], np.ndarray]


def finite_magnitude(weight: Weight, rows: np.ndarray) -> float:
    """The largest magnitude in these rows of the weight, which is refused if they hold NaN or Inf."""
    amax = absolute_max(rows)
    if not math.isfinite(amax):
        raise DamagedWeightsError(
            f"{weight.name} holds NaN or Inf. The source is damaged: download or save it again."
        )
    return amax


def fused_amaxes(amaxes: Mapping[Weight, float]) -> dict[Weight, float]:
    """From each matrix's largest magnitude to that of it and its fused partners, which share a scale."""
    shared: dict[str, float] = {}
    for weight, amax in amaxes.items():
        shared[weight.fused_name] = max(amax, shared.get(weight.fused_name, 0.0))
    return {weight: shared[weight.fused_name] for weight in amaxes}
