"""The rounding methods, and the rounding of rows without error feedback, on either device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from fp4mix.quantize.formats.base import Format, Parts
from fp4mix.quantize.formats.vllm import VllmFormat

if TYPE_CHECKING:
    from torch import Tensor

Method = Literal["max", "search", "weighted", "gptq"]


@dataclass(frozen=True)
class Rounding:
    name: Method
    # It tries several scales a block.
    searches: bool = True
    # It weighs errors by the statistics of the inputs.
    needs_data: bool = False
    # Each column makes up for the errors before it, and each matrix for those of earlier ones.
    feeds_back: bool = False


ROUNDINGS: dict[str, Rounding] = {
    "max": Rounding("max", searches=False),
    "search": Rounding("search"),
    "weighted": Rounding("weighted", needs_data=True),
    "gptq": Rounding("gptq", needs_data=True, feeds_back=True),
}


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


def round_rows(
    number_format: Format,
    rows: np.ndarray | Tensor,
    amax: float,
    rounding: Rounding,
    importance: np.ndarray | None = None,
    device: str = "cpu",
) -> Parts:
    """As `Format.encode`. A GPU gives the same bytes, and leaves the GGUF types to the CPU."""
    if device != "cpu" and isinstance(number_format, VllmFormat):
        from fp4mix.quantize.formats.on_gpu import encode_on

        return encode_on(device, number_format, rows, amax, search=rounding.searches, importance=importance)
    on_host = rows if isinstance(rows, np.ndarray) else rows.cpu().numpy()
    return number_format.encode(on_host, amax, search=rounding.searches, importance=importance)
