"""A recipe's `input_scales`: how each format's static input scales follow from what calibration saw."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fp4mix.inputs import fold_word
from fp4mix.quantize.grids import scale_for

MAX_HEADROOM = 1024
# E4M3's normal numbers span a factor of 28,672, so blocks this far below the top still have a full scale.
_BLOCK_SPAN = 16384


def _read_headroom(value: Any) -> Any:
    if value is None or (word := fold_word(str(value))) == "auto":
        return value and "auto"
    if word.replace(".", "", 1).isdecimal() and 1 <= float(word) <= MAX_HEADROOM:
        return float(word)
    raise ValueError(
        f"`headroom` cannot be {str(value)[:80]!r}. Give a factor from 1 to {MAX_HEADROOM}, or `auto`."
    )


class InputScale(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    headroom: Annotated[float | Literal["auto"] | None, BeforeValidator(_read_headroom)] = None
    constant: float | None = Field(default=None, ge=1e-12, le=1e6)

    @model_validator(mode="after")
    def _require_one(self) -> InputScale:
        if (self.headroom is None) == (self.constant is None):
            raise ValueError("an input scale takes either `headroom` or `constant`. Give one of the two.")
        return self

    def of(self, input_range: float, amax: float, quiet: float = 0) -> np.ndarray:
        """`amax` is the largest input, and `quiet` the first percentile of the blocks' largest."""
        if self.headroom is None:
            return np.asarray(self.constant, np.float32)
        top = max(amax, _BLOCK_SPAN * quiet) if self.headroom == "auto" else amax * self.headroom
        return scale_for(top, input_range)


NO_HEADROOM = InputScale(headroom=1)
