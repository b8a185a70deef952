"""Fill transformers' modules with weights read straight from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.errors import InputError
from fp4mix.models.model import Model
from fp4mix.models.weights import RowReader, Weight, finite_magnitude
from fp4mix.network.attention import ATTENTION

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_RUN_ELEMENTS = 1 << 22
# Skipping fewer elements than this costs more than reading them.
_GAP_ELEMENTS = 1 << 15
_REMEDY = "Take the config and the weights from one version of the model."


def to_tensor(array: np.ndarray) -> Tensor:
    """The same memory, BF16 included, unless it is read-only, which torch cannot express."""
    array = array if array.flags.writeable else array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def build_config(model: Model, kind: Any, fields: Mapping[str, Any]) -> Any:
    """A transformers config whose attention runs through `network.attention`."""
    ignored = ("model_type", "auto_map", "quantization_config", "architectures")
    try:
        config = kind(**{key: _decode(value) for key, value in fields.items() if key not in ignored})
    except Exception as error:  # Its validators raise errors of many kinds.
        label = model.checkpoint.store.label
        raise InputError(f"transformers refuses the config of {label}: {error} {_REMEDY}") from error
    config._attn_implementation = ATTENTION
    return config


def _decode(value: Any) -> Any:
    """transformers spells Infinity as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if isinstance(value, dict):
        return (
            float(value["__float__"]) if "__float__" in value else {k: _decode(v) for k, v in value.items()}
        )
    return value


class Loader:
    """Gives F32 tensors. Modules filled by one loader share them. On the meta device nothing is read."""

    def __init__(self, model: Model, device: torch.device, read: RowReader | None = None) -> None:
        self.model = model
        self.device = device
        self._read: RowReader = read or model.read
        self._held: dict[str, Tensor] = {}

    def weight(self, name: str) -> Weight:
        if name not in self.model.weights:
            raise InputError(f"{self.model.checkpoint.store.label} lacks {name}. {_REMEDY}")
        return self.model.weights[name]

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        rows = self._read(weight, start, stop)
        finite_magnitude(weight, rows)
        return rows

    def rows(self, weight: Weight, start: int = 0, stop: int | None = None) -> Tensor:
        """A fresh copy of these rows, converted a run at a time."""
        stop = weight.rows if stop is None else stop
        rows = torch.empty(stop - start, weight.columns, device=self.device)
        if self.device.type != "meta":
            for first, last in row_runs(stop - start, weight.columns, _RUN_ELEMENTS):
                rows[first:last] = to_tensor(self.read(weight, start + first, start + last)).to(self.device)
        return rows

    def look_up(self, weight: Weight, ids: Tensor, columns: slice = slice(None)) -> Tensor:
        """The rows of a table for these ids, without reading the whole table."""
        if ids.is_meta:
            return self.rows(weight)[ids, columns]
        wanted, places = np.unique(ids.cpu().numpy(), return_inverse=True)
        if wanted[0] < 0 or wanted[-1] >= weight.rows:
            raise InputError(
                f"Token {wanted[0] if wanted[0] < 0 else wanted[-1]} is outside the {weight.rows} rows of "
                f"{weight.name}. Use the model's own tokenizer."
            )
        far = np.diff(wanted) * weight.columns > _GAP_ELEMENTS
        far |= np.diff(wanted // max(1, _RUN_ELEMENTS // weight.columns)) > 0
        found = [
            self.read(weight, int(run[0]), int(run[-1]) + 1)[run - run[0], columns]
            for run in np.split(wanted, np.flatnonzero(far) + 1)
        ]
        table = to_tensor(np.concatenate(found)).to(self.device, torch.float32)
        return table[torch.from_numpy(places.reshape(ids.shape)).to(self.device)]

    def build(
        self,
        create: Callable[[], ModuleT],
        prefix: str,
        without: Iterable[str] = (),
        renamed: Mapping[str, str] | None = None,
    ) -> ModuleT:
        """Create a module with no weights, drop the submodules `without`, and load all the rest.

        `renamed` maps the starts of transformers' names to the checkpoint's.
        """
        with torch.device("meta"):
            module = create()
        for name in without:
            module.set_submodule(name, nn.Identity())
        state = {}
        for key, empty in module.state_dict().items():
            start = next((start for start in renamed or () if key.startswith(start)), None)
            stored = renamed[start] + key.removeprefix(start) if renamed and start else key
            state[key] = self._tensor(prefix + stored, tuple(empty.shape))
        module.requires_grad_(False).load_state_dict(state, assign=True)
        return module.eval()

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        weight = self.weight(name)
        if weight.shape != shape:
            raise InputError(
                f"{name} has the shape {list(weight.shape)}, and the config implies {list(shape)}. {_REMEDY}"
            )
        if name not in self._held:
            self._held[name] = self.rows(weight).reshape(shape)
        return self._held[name]

    def release(self) -> None:
        self._held.clear()
