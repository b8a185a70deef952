"""Keeps what modules take and give in a state, whatever its nesting and the order of its axes."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten

# One batch's activations by name, each [samples, positions, ...]. "ids" holds its tokens.
State = MutableMapping[str, Tensor]

# The size of the batch that layouts are learnt from. No model has these sizes on other axes by chance.
SAMPLES, POSITIONS = 2, 13
_FLAT = (0, 0)


def _token_axes(leaf: object) -> tuple[int, int] | None:
    """Those of the samples and of the positions. None: the tokens do not each have a part of it."""
    if not isinstance(leaf, Tensor):
        return None
    if leaf.shape[:1] == (SAMPLES * POSITIONS,):
        return _FLAT
    is_mask = leaf.shape.count(POSITIONS) > 1 and leaf.is_floating_point()
    if is_mask or not {SAMPLES, POSITIONS} <= set(leaf.shape):
        return None
    return leaf.shape.index(SAMPLES), leaf.shape.index(POSITIONS)


def forget(state: State, *keys: str) -> None:
    for name in [name for name in state if name.partition(".")[0] in keys]:
        del state[name]


class Layout:
    """The first tensor that belongs to tokens is kept under `key`, and the others under `key.N`."""

    def __init__(self, example: Any, key: str) -> None:
        leaves, self._nesting = tree_flatten(example)
        self.key, self._rest = key, [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        found = [(place, axes) for place, leaf in enumerate(leaves) if (axes := _token_axes(leaf))]
        self._parts = {f"{key}.{number}" if number else key: part for number, part in enumerate(found)}
        # Such as the positions that sparse attention chose: a short sample has fewer.
        self._ragged = {name for name, (at, _) in self._parts.items() if leaves[at].shape[2:] == (POSITIONS,)}

    def store(self, value: Any, state: State) -> list[Any]:
        """Returns the rest of the value, which depends on the batch's size alone."""
        leaves = self._nesting.flatten_up_to(value)
        forget(state, self.key)
        for name, (place, axes) in self._parts.items():
            leaf, leaves[place] = leaves[place], None
            if axes != (0, 1):
                leaf = leaf.unflatten(0, state["ids"].shape) if axes == _FLAT else leaf.movedim(axes, (0, 1))
            state[name] = leaf
        return leaves

    def restore(self, state: State, rest: list[Any] | None = None, copies: bool = True) -> Any:
        """Without `copies` the value is the state's own, and must not be changed in place."""
        leaves = list(rest or self._rest)
        for name, (place, axes) in self._parts.items():
            rows = state[name]
            rows = rows[..., : rows.shape[1]] if name in self._ragged else rows
            rows = rows.clone() if copies else rows
            leaves[place] = rows.flatten(0, 1) if axes == _FLAT else rows.movedim((0, 1), axes)
        return self._nesting.unflatten(leaves)
