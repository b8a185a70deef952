"""How a tensor is described before any of it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

# By safetensors' names.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "U16": np.dtype(np.uint16),
    "I16": np.dtype(np.int16),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U32": np.dtype(np.uint32),
    "I32": np.dtype(np.int32),
    "F32": np.dtype(np.float32),
    "U64": np.dtype(np.uint64),
    "I64": np.dtype(np.int64),
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
}
QUANTIZABLE_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorSpec):
    file: str
    # From the start of the file.
    offset: int


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns. A row runs along the last axis, so that stacked matrices follow one another."""
    return (math.prod(shape[:-1]), shape[-1]) if shape else (1, 1)


def row_runs(rows: int, columns: int, elements: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut a matrix into runs of whole rows of about this many elements, starting at multiples."""
    step = max(1, elements // max(1, columns))
    step += -step % multiple
    return [(start, min(rows, start + step)) for start in range(0, rows, step)]
