"""The activations of all the samples at one point in a model."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fp4mix.network.layout import State
from fp4mix.network.pool import ActivationPool, TokenArray, read_whole

_INDEX_NAME = "arrays.json"


@dataclass(frozen=True)
class Batch:
    """Neighbouring samples of one length, so that none is padded."""

    first_sample: int
    samples: int
    length: int
    first_token: int

    @property
    def span(self) -> tuple[int, int]:
        return self.first_token, self.first_token + self.samples * self.length


def make_batches(lengths: Sequence[int], tokens_per_batch: int) -> list[Batch]:
    batches, sample, token = [], 0, 0
    for length, run in groupby(lengths):
        left = len(list(run))
        while left:
            count = min(left, max(1, tokens_per_batch // length))
            batches.append(Batch(sample, count, length, token))
            sample, token, left = sample + count, token + count * length, left - count
    return batches


class _BatchState(MutableMapping[str, Tensor]):
    """Reads only what a step asks for, and remembers what it changed."""

    def __init__(self, arrays: Mapping[str, TokenArray], batch: Batch) -> None:
        self._arrays, self._batch = dict(arrays), batch
        self.changed: dict[str, Tensor] = {}

    def __getitem__(self, key: str) -> Tensor:
        if key in self.changed:
            return self.changed[key]
        rows = self._arrays[key].read(*self._batch.span)
        return rows.unflatten(0, (self._batch.samples, self._batch.length))

    def __setitem__(self, key: str, value: Tensor) -> None:
        self._arrays.pop(key, None)
        self.changed[key] = value

    def __delitem__(self, key: str) -> None:
        if self.changed.pop(key, None) is None:
            del self._arrays[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._arrays, *self.changed])

    def __len__(self) -> int:
        return len(self._arrays) + len(self.changed)


class Stream:
    """A `TokenArray` for each name in the state. Tokens are numbered through all the samples."""

    def __init__(self, batches: Sequence[Batch], pool: ActivationPool) -> None:
        self.batches, self.pool = batches, pool
        self.tokens = batches[-1].span[1]
        self.arrays: dict[str, TokenArray] = {}

    def rows(self, key: str) -> Iterator[Tensor]:
        """[tokens, ...] for each batch. Do not change them."""
        return (self.arrays[key].read(*batch.span) for batch in self.batches)

    def advance(self, run: Callable[[Batch, State], None]) -> None:
        """Let `run` change the state of each batch. It must set and delete the same names in all."""
        written: dict[str, TokenArray] = {}
        for batch in self.batches:
            state = _BatchState(self.arrays, batch)
            run(batch, state)
            # A value may be a view of an array that is about to be overwritten.
            changed = {key: _own(value).flatten(0, 1) for key, value in state.changed.items()}
            for key, rows in changed.items():
                if key not in written:
                    written[key] = self._array_for(key, tuple(rows.shape[1:]), rows.dtype)
                # The longest samples come first, and may have more to keep for each token.
                if rows.shape[1:] != written[key].row_shape:
                    rows = torch.nn.functional.pad(rows, (0, written[key].row_shape[-1] - rows.shape[-1]))
                written[key].write(batch.first_token, rows)
        kept = {key: written.get(key) or self.arrays[key] for key in state}
        self.drop(*(key for key, array in self.arrays.items() if kept.get(key) is not array))
        self.arrays = kept

    def _array_for(self, key: str, row_shape: tuple[int, ...], dtype: torch.dtype) -> TokenArray:
        old = self.arrays.get(key)
        if old is not None and (old.row_shape, old.dtype) == (row_shape, dtype):
            return old
        return self.pool.allocate(self.tokens, row_shape, dtype)

    def create(self, key: str, like: TokenArray) -> TokenArray:
        """Add an array of zeros."""
        self.arrays[key] = self.pool.allocate(self.tokens, like.row_shape, like.dtype)
        self.arrays[key].clear()
        return self.arrays[key]

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.arrays.pop(key).close()

    def close(self) -> None:
        self.drop(*self.arrays)

    def copy(self) -> Stream:
        twin = Stream(self.batches, self.pool)
        for key, array in self.arrays.items():
            copied = twin.arrays[key] = self.pool.allocate(self.tokens, array.row_shape, array.dtype)
            for start, stop in array.windows:
                copied.write(start, array.read(start, stop))
        return twin

    def save(self, folder: Path, durable: bool) -> None:
        """Without `durable` a power cut may damage the files, which `is_intact` then notices."""
        folder.mkdir(parents=True, exist_ok=True)
        index = {}
        for key, array in self.arrays.items():
            checksum = 0
            with (folder / key).open("wb") as file:
                for window in array.windows:
                    data = _on_host(array.read(*window)).numpy().data
                    file.write(data)
                    checksum = zlib.crc32(data, checksum)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            index[key] = (array.row_shape, str(array.dtype).removeprefix("torch."), checksum)
        (folder / _INDEX_NAME).write_text(json.dumps(index))

    def load(self, folder: Path) -> None:
        """Take the arrays from a folder that `is_intact`."""
        for key, (row_shape, dtype, _) in json.loads((folder / _INDEX_NAME).read_text()).items():
            array = self.arrays[key] = self.pool.allocate(
                self.tokens, tuple(row_shape), getattr(torch, dtype)
            )
            with (folder / key).open("rb") as file:
                for start, stop in array.windows:
                    rows = np.empty((stop - start, *row_shape), dtype)
                    array.write(start, read_whole(file, start * rows[:1].nbytes, rows).to(array.device))


def is_intact(folder: Path) -> bool:
    """Whether the folder holds a whole saved stream."""
    try:
        for key, (_, _, expected) in json.loads((folder / _INDEX_NAME).read_text()).items():
            checksum = 0
            with (folder / key).open("rb") as file:
                while chunk := file.read(1 << 24):
                    checksum = zlib.crc32(chunk, checksum)
            if checksum != expected:
                return False
    except (OSError, ValueError):
        return False
    return True


def _own(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor.clone()


def _on_host(tensor: Tensor) -> Tensor:
    """torch reuses pinned memory, and a GPU fills it many times faster than fresh pages."""
    if not tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
