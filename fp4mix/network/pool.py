"""Where activations live: on a device while there is room, and otherwise in a file."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.errors import Fp4mixError, InputError
from fp4mix.network.limits import CPU_ACTIVATION_BYTES, cpu_batch_tokens

# The most of a file that is mapped or copied at once.
_WINDOW_ELEMENTS = 1 << 23


def read_whole(file: IO[bytes], offset: int, rows: np.ndarray) -> Tensor:
    """Fill `rows`. One call of the system may read less than it is asked for, and never more than 2 GiB."""
    unfilled = rows.reshape(-1).view(np.uint8).data
    while unfilled:
        count = os.preadv(file.fileno(), [unfilled], offset)
        if not count:
            raise Fp4mixError("A file of activations was cut short while in use. Run the command again.")
        unfilled, offset = unfilled[count:], offset + count
    return torch.from_numpy(rows)


class TokenArray:
    """Rows of one shape, one a token. Write or `clear` them before reading."""

    def __init__(self, tokens: int, row_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device):
        self.tokens, self.row_shape, self.dtype, self.device = tokens, row_shape, dtype, device

    @property
    def windows(self) -> list[tuple[int, int]]:
        return row_runs(self.tokens, math.prod(self.row_shape), _WINDOW_ELEMENTS)

    def read(self, start: int, stop: int) -> Tensor:
        """Possibly a view: copy it before changing it."""
        raise NotImplementedError

    def write(self, start: int, rows: Tensor) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        """Fill a new array with zeros."""
        raise NotImplementedError

    def take(self, tokens: Tensor) -> Tensor:
        """The rows of these tokens."""
        raise NotImplementedError

    def add(self, tokens: Tensor, rows: Tensor) -> None:
        """Add to the rows of these tokens, of which none may come twice."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _InMemory(TokenArray):
    def open(self, pool: ActivationPool, size: int) -> TokenArray:
        self._pool, self._size = pool, size
        self._rows = torch.empty(self.tokens, *self.row_shape, dtype=self.dtype, device=self.device)
        pool.free_bytes -= size
        return self

    def read(self, start: int, stop: int) -> Tensor:
        return self._rows[start:stop]

    def write(self, start: int, rows: Tensor) -> None:
        self._rows[start : start + len(rows)] = rows

    def clear(self) -> None:
        self._rows.zero_()

    def take(self, tokens: Tensor) -> Tensor:
        return self._rows.index_select(0, tokens)

    def add(self, tokens: Tensor, rows: Tensor) -> None:
        self._rows.index_add_(0, tokens, rows)

    def close(self) -> None:
        del self._rows
        self._pool.free_bytes += self._size


class _OnDisk(TokenArray):
    def open(self, pool: ActivationPool, size: int) -> TokenArray:
        pool.folder.mkdir(parents=True, exist_ok=True)
        # A file with no name goes away with the process, however that ends.
        self._file = tempfile.TemporaryFile(dir=pool.folder)  # noqa: SIM115
        self._numpy_dtype = torch.empty(0, dtype=self.dtype).numpy().dtype
        self._row_bytes = size // self.tokens
        # Reserved now, because a full disk under a mapped page is a crash and not an error.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)
        else:
            self._file.truncate(size)
        return self

    def read(self, start: int, stop: int) -> Tensor:
        rows = np.empty((stop - start, *self.row_shape), self._numpy_dtype)
        return read_whole(self._file, start * self._row_bytes, rows).to(self.device)

    def write(self, start: int, rows: Tensor) -> None:
        self._file.seek(start * self._row_bytes)
        self._file.write(rows.cpu().contiguous().numpy().data)
        self._file.flush()

    def clear(self) -> None:
        """A new file reads as zeros already."""

    def _mapped(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each window that holds some of the tokens, their rows in it, and their places among `tokens`."""
        tokens = tokens.cpu()
        for start, stop in self.windows:
            places = ((tokens >= start) & (tokens < stop)).nonzero()[:, 0]
            if len(places):
                shape = (stop - start, *self.row_shape)
                window = np.memmap(self._file, self._numpy_dtype, "r+", start * self._row_bytes, shape)
                yield torch.from_numpy(window), tokens[places] - start, places

    def take(self, tokens: Tensor) -> Tensor:
        rows = torch.empty(len(tokens), *self.row_shape, dtype=self.dtype)
        for window, inside, places in self._mapped(tokens):
            rows[places] = window[inside]
        return rows.to(self.device)

    def add(self, tokens: Tensor, rows: Tensor) -> None:
        rows = rows.cpu()
        for window, inside, places in self._mapped(tokens):
            window.index_add_(0, inside, rows[places])

    def close(self) -> None:
        self._file.close()


class ActivationPool:
    """The memory that activations may take on a device, and the folder for those that do not fit."""

    def __init__(self, device: torch.device, memory_bytes: int, folder: Path) -> None:
        self.device, self.free_bytes, self.folder = device, memory_bytes, folder

    def allocate(self, tokens: int, row_shape: tuple[int, ...], dtype: torch.dtype) -> TokenArray:
        size = tokens * math.prod(row_shape) * dtype.itemsize
        kind = _InMemory if size <= self.free_bytes else _OnDisk
        return kind(tokens, row_shape, dtype, self.device).open(self, size)


_GPU_ACTIVATION_SHARE = 0.4


def choose_device(name: str) -> torch.device:
    """From auto, cpu or cuda. Under a launcher each process takes its own GPU."""
    available = torch.cuda.is_available()
    if name == "cuda" and not available:
        raise InputError("torch finds no CUDA device. Pass --device cpu, or install a CUDA build of torch.")
    if name == "cpu" or not available:
        return torch.device("cpu")
    if not find_spec("triton"):
        raise InputError("The GPU kernels need Triton. Run `pip install triton`, or pass --device cpu.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def make_pool(device: torch.device, folder: Path) -> ActivationPool:
    if device.type == "cuda":
        return ActivationPool(device, int(torch.cuda.mem_get_info(device)[0] * _GPU_ACTIVATION_SHARE), folder)
    return ActivationPool(device, CPU_ACTIVATION_BYTES, folder)


def tokens_per_batch(device: torch.device, width: int) -> int:
    return 16384 if device.type == "cuda" else cpu_batch_tokens(width)
