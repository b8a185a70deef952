"""Largest magnitudes, found by comparing bit patterns, which numpy does at the speed of memory."""

from __future__ import annotations

import numpy as np


def absolute_max(array: np.ndarray) -> float:
    """The largest magnitude in a BF16, F16 or F32 array. Not finite if any value is not. Releases the GIL."""
    return float(largest_magnitudes(array, axis=None))


def largest_magnitudes(array: np.ndarray, axis: int | None) -> np.ndarray:
    """`absolute_max` along an axis, as F32."""
    signed, unsigned = np.dtype(f"i{array.itemsize}"), np.dtype(f"u{array.itemsize}")
    # Read as signed integers the largest positive value wins, and as unsigned ones the largest negative.
    positive = array.view(signed).max(axis=axis, initial=0).astype(unsigned)
    negative = array.view(unsigned).max(axis=axis, initial=0) & np.iinfo(signed).max
    return np.asarray(np.maximum(positive, negative), unsigned).view(array.dtype).astype(np.float32)
