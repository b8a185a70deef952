"""Weights as F32 tensors, read straight from a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.errors import InputError
from fp4mix.models.model import Model
from fp4mix.models.weights import RowReader, Weight, finite_magnitude

_RUN_ELEMENTS = 1 << 22
# Skipping fewer elements than this costs more than reading them.
_GAP_ELEMENTS = 1 << 15


def to_tensor(array: np.ndarray) -> Tensor:
    """The same memory, BF16 included, unless it is read-only, which torch cannot express."""
    array = array if array.flags.writeable else array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class Loader:
    """What it holds is shared by the layers that read through it."""

    def __init__(self, model: Model, device: torch.device, read: RowReader | None = None) -> None:
        self.model = model
        self.device = device
        self._read: RowReader = read or model.read
        self.cache: dict[str, Tensor] = {}

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        rows = self._read(weight, start, stop)
        finite_magnitude(weight, rows)
        return rows

    def rows(self, weight: Weight, start: int = 0, stop: int | None = None) -> Tensor:
        """A fresh copy of these rows, converted a run at a time."""
        stop = weight.rows if stop is None else stop
        rows = torch.empty(stop - start, weight.columns, device=self.device)
        for first, last in row_runs(stop - start, weight.columns, _RUN_ELEMENTS):
            rows[first:last] = to_tensor(self.read(weight, start + first, start + last)).to(self.device)
        return rows

    def whole(self, weight: Weight) -> Tensor:
        """In its own shape. Integers, such as tables of experts, stay as they are."""
        if weight.dtype[0] in "IU":
            return to_tensor(self._read(weight, 0, weight.rows)).to(self.device).reshape(weight.shape)
        return self.rows(weight).reshape(weight.shape)

    def held(self, weight: Weight) -> Tensor:
        if weight.name not in self.cache:
            self.cache[weight.name] = self.whole(weight)
        return self.cache[weight.name]

    def look_up(self, parts: Sequence[Weight], ids: Tensor) -> Tensor:
        """The rows of a table for these ids, without reading the whole table. It may be stored in parts."""
        wanted, places = np.unique(ids.cpu().numpy(), return_inverse=True)
        starts, columns = np.cumsum([0, *(part.rows for part in parts)]), parts[0].columns
        if wanted[0] < 0 or wanted[-1] >= starts[-1]:
            raise InputError(
                f"Token {wanted[0] if wanted[0] < 0 else wanted[-1]} is outside the {starts[-1]} rows of "
                f"{parts[0].name}. Use the model's own tokenizer."
            )
        far = np.diff(wanted) * columns > _GAP_ELEMENTS
        far |= np.diff(wanted // max(1, _RUN_ELEMENTS // columns)) > 0
        far |= np.diff(starts.searchsorted(wanted, "right")) > 0
        found = []
        for run in np.split(wanted, np.flatnonzero(far) + 1):
            part = int(starts.searchsorted(run[0], "right")) - 1
            first, last = (run[[0, -1]] - starts[part]).tolist()
            found.append(self.read(parts[part], first, last + 1)[run - run[0]])
        table = to_tensor(np.concatenate(found)).to(self.device, torch.float32)
        return table[torch.from_numpy(places.reshape(ids.shape)).to(self.device)]
