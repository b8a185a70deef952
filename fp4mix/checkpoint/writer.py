"""Files whose layout is known in advance, filled in any order, from any thread, over several runs."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp4mix.errors import Fp4mixError

_HASH_CHUNK = 1 << 20


@dataclass(frozen=True)
class FileLayout:
    name: str
    header: bytes
    # Each tensor's offset in the file and its size, in rising order. Gaps stay zero.
    spans: Mapping[str, tuple[int, int]]
    size: int


class _OpenFile:
    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.layout = layout
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.unsettled = deque(layout.spans)
        self.digest = hashlib.sha256(layout.header)
        self.hashed = len(layout.header)

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self.descriptor, data, offset)
            data, offset = data[count:], offset + count

    def hash_settled(self, settled: set[str]) -> None:
        """Extend the hash over the finished start of the file, while its pages are still cached."""
        while self.unsettled and self.unsettled[0] in settled:
            self.unsettled.popleft()
        end = self.layout.spans[self.unsettled[0]][0] if self.unsettled else self.layout.size
        while self.hashed < end:
            chunk = os.pread(self.descriptor, min(_HASH_CHUNK, end - self.hashed), self.hashed)
            if not chunk:
                raise Fp4mixError(f"Another program cut {self.layout.name} short. Run the export again.")
            self.digest.update(chunk)
            self.hashed += len(chunk)


class TensorWriter:
    """Headers go in last, so that no program can load a file that is still being filled."""

    def __init__(self, folder: Path, layouts: Sequence[FileLayout]) -> None:
        self._files = [_OpenFile(folder / layout.name, layout) for layout in layouts]
        self._file_of = {name: file for file in self._files for name in file.layout.spans}
        self._settled: set[str] = set()
        for file in self._files:
            os.ftruncate(file.descriptor, file.layout.size)

    def write(self, name: str, array: np.ndarray, offset: int = 0) -> None:
        """Put the array's bytes into the tensor, this many bytes from its start."""
        file = self._file_of[name]
        start, size = file.layout.spans[name]
        if offset + array.nbytes > size:
            raise ValueError(f"{array.nbytes} bytes at {offset} do not fit the {size} planned for {name}")
        file.write(start + offset, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def settle(self, names: Iterable[str]) -> None:
        """Declare these tensors final, and hash what can be hashed. One thread at a time may call this."""
        names = set(names)
        self._settled |= names
        for file in {self._file_of[name] for name in names}:
            file.hash_settled(self._settled)

    def flush(self) -> None:
        """Return once everything written so far would survive a power cut."""
        for file in self._files:
            os.fsync(file.descriptor)

    def finish(self) -> dict[str, str]:
        """Write the headers, and return each file's SHA-256."""
        for file in self._files:
            file.hash_settled(self._settled)
            if file.unsettled:
                raise ValueError(f"{file.unsettled[0]} was planned and never written")
            file.write(0, memoryview(file.layout.header))
        self.flush()
        return {file.layout.name: file.digest.hexdigest() for file in self._files}

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop().descriptor)
