"""Experts that share a tensor, as the matrices that vLLM loads one by one."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import numpy as np

from fp4mix.checkpoint.source import Checkpoint
from fp4mix.checkpoint.tensors import TensorSpec
from fp4mix.errors import InputError
from fp4mix.models.families.base import Config
from fp4mix.models.roles import MLP_BLOCKS
from fp4mix.models.weights import Weight

_UNKNOWN = "its experts are stacked in a layout that fp4mix does not know"
_BIASED = "its experts are stacked with biases, and vLLM loads no ModelOpt scales for those"
_INTERLEAVED = "its experts' gate and up rows are interleaved, and vLLM does not load them one by one"
# A rule that reaches these is refused: they are most of a model, and keeping them would be a silent failure.
UNSPLIT_STACKS = (_UNKNOWN, _BIASED, _INTERLEAVED)

_GATED, _DOWN = ("gate_proj", "up_proj"), ("down_proj",)
# What each expert has in a stack of this name, in order.
_MATRICES = {"gate_up_proj": _GATED, "input_linear": _GATED, "output_linear": _DOWN}
_MATRICES |= {name: (name,) for name in (*_GATED, *_DOWN)}


def unstack(whole: Weight, start: str, tensors: Mapping[str, TensorSpec], config: Config) -> list[Weight]:
    """A tensor of the layer `start`: itself, or its matrices if it is a stack of experts."""
    parent, _, name = whole.module.rpartition(".")
    words = whole.module.removeprefix(start).split(".")[:-1]
    is_named_experts = words[-1:] == ["experts"]
    block = ".".join(words[:-1] if is_named_experts else words)
    is_stack = name in _MATRICES and block in (*MLP_BLOCKS, "mixer") and bool(words)
    if len(whole.shape) != 3 or not (is_stack or is_named_experts):
        return [whole]
    if not is_stack or f"{whole.module}_bias" in tensors:
        reason = _BIASED if is_stack else _INTERLEAVED if name in ("w13_weight", "w2_weight") else _UNKNOWN
        return [replace(whole, component="experts", group=parent, protected=reason)]
    suffix = whole.name.removeprefix(whole.module)
    shapes = {
        matrices: tensor.shape
        for other, matrices in _MATRICES.items()
        if (tensor := tensors.get(f"{parent}.{other}{suffix}")) and len(tensor.shape) == 3
    }
    turned = _is_turned(whole, _MATRICES[name], shapes, config)
    return list(_split(whole, parent if is_named_experts else f"{parent}.experts", _MATRICES[name], turned))


def _is_turned(
    whole: Weight,
    matrices: tuple[str, ...],
    shapes: Mapping[tuple[str, ...], tuple[int, ...]],
    config: Config,
) -> bool:
    """Whether it is [experts, inputs, outputs]. `shapes` are those of all the layer's stacks."""
    # One of these two may be square, but not both, so together they tell.
    if _GATED in shapes and _DOWN in shapes:
        rows, columns = shapes[_DOWN][1:]
        layouts = {(2 * columns, rows): False, (columns, 2 * rows): True}
        if shapes[_GATED][1:] in layouts:
            return layouts[shapes[_GATED][1], shapes[_GATED][2]]
    outer = config.get("moe_latent_size") or config.get("hidden_size")
    for turned in (False, True):
        rows, columns = whole.shape[:0:-1] if turned else whole.shape[1:]
        if (rows if matrices == _DOWN else columns) == outer and rows % len(matrices) == 0:
            return turned
    raise InputError(
        f"{whole.name} has the shape {list(whole.shape)}, which is not [experts, outputs, inputs] for a "
        f"model of width {outer}. Take the config and the weights from one version."
    )


def _split(whole: Weight, experts: str, matrices: tuple[str, ...], turned: bool) -> Iterator[Weight]:
    stacked_rows, columns = whole.shape[:0:-1] if turned else whole.shape[1:]
    rows = stacked_rows // len(matrices)
    for expert in range(whole.shape[0]):
        for place, matrix in enumerate(matrices):
            yield replace(
                whole,
                name=f"{experts}.{expert}.{matrix}.weight",
                shape=(rows, columns),
                first_row=expert * stacked_rows + place * rows,
                turned=turned,
                aliases=(whole.module,),
            )


@dataclass
class _Expert:
    lock: threading.Lock = field(default_factory=threading.Lock)
    stored: np.ndarray | None = None


class TurnedReader:
    """Any row of a turned matrix is spread over all its expert's bytes, so those are read once and held.

    Each thread holds the expert that it read last, and threads at the same expert share it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._experts: WeakValueDictionary[tuple[str, int], _Expert] = WeakValueDictionary()
        self._last, self._lock = threading.local(), threading.Lock()

    def read(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        _, inputs, outputs = self._checkpoint.tensors[weight.tensor].shape
        number, first = divmod(weight.first_row, outputs)
        with self._lock:
            self._last.expert = expert = self._experts.setdefault((weight.tensor, number), _Expert())
        with expert.lock:
            if expert.stored is None:
                expert.stored = self._checkpoint.read_rows(
                    weight.tensor, number * inputs, (number + 1) * inputs
                )
        return expert.stored[:, first + start : first + stop].T.copy()
