"""llama.cpp's importance matrices, in their GGUF form and in the older .dat form."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp4mix.checkpoint.gguf import (
    ARRAY,
    MAGIC,
    PLAIN_TYPE_IDS,
    STRING,
    UINT32,
    Field,
    GgufTensor,
    read_gguf_header,
)
from fp4mix.checkpoint.gguf_source import GgufStore
from fp4mix.checkpoint.gguf_writer import lay_out_gguf
from fp4mix.errors import InputError

LEGACY_SUFFIX = ".dat"
_SUMS, _COUNTS = ".in_sum2", ".counts"
_REMEDY = "Make it again with llama-imatrix or with fp4mix export --save-imatrix."
_MAX_NAME_BYTES = 4096
# The older form counts chunks and does not say how long they were. This is llama-imatrix's default.
_LEGACY_CHUNK_SIZE = 512


@dataclass(frozen=True)
class Importance:
    # The mean square of each input, [experts, columns]. The older form gives all experts as one row.
    means: np.ndarray
    # The tokens behind each row.
    tokens: np.ndarray


@dataclass(frozen=True)
class Imatrix:
    # By the weight's name in GGUF.
    entries: Mapping[str, Importance]
    chunk_count: int
    chunk_size: int
    # A name, never a path.
    dataset: str


def read_imatrix(path: Path) -> Imatrix:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Pass an importance matrix from llama-imatrix.")
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    imatrix = _read_gguf(path) if is_gguf else _read_legacy(path)
    for name, entry in imatrix.entries.items():
        if not all(np.isfinite(each).all() and (each >= 0).all() for each in (entry.means, entry.tokens)):
            raise InputError(f"{path} has a negative or non-finite importance for {name}. {_REMEDY}")
    return imatrix


def encode_imatrix(imatrix: Imatrix, file_name: str) -> bytes:
    """The older form for a name that ends in .dat, as llama-imatrix has it."""
    return _encode_legacy(imatrix) if file_name.endswith(LEGACY_SUFFIX) else _encode_gguf(imatrix)


def _base_name(dataset: bytes) -> str:
    return dataset.decode(errors="replace").replace("\\", "/").rpartition("/")[2]


def _read_gguf(path: Path) -> Imatrix:
    store = GgufStore(path)
    header = read_gguf_header(store, path.name)
    names = [name.removesuffix(_SUMS) for name in header.tensors if name.endswith(_SUMS)]
    if not names:
        raise InputError(f"{path} is a GGUF file with no importances: it may be a model. {_REMEDY}")

    def read(name: str) -> np.ndarray:
        tensor = header.tensors.get(name)
        if tensor is None or tensor.dtype != "F32" or not tensor.size:
            raise InputError(f"{path} is damaged: it has no F32 tensor {name}. {_REMEDY}")
        data = store.read_range(path.name, header.offsets[name], tensor.size)
        return np.frombuffer(data, "<f4").reshape(-1, tensor.shape[-1])

    entries = {}
    for name in names:
        sums, counts = read(name + _SUMS), read(name + _COUNTS).reshape(-1, 1)
        if len(sums) != len(counts):
            raise InputError(f"{path} is damaged: the sums and counts of {name} disagree. {_REMEDY}")
        entries[name] = Importance(
            np.divide(sums, counts, out=np.zeros_like(sums), where=counts > 0), counts[:, 0]
        )
    datasets = header.metadata.get("imatrix.datasets")
    labels = datasets.value if datasets and datasets.item_kind == STRING else []
    return Imatrix(
        entries,
        header.number("imatrix.chunk_count") or 0,
        header.number("imatrix.chunk_size") or 0,
        ", ".join(map(_base_name, labels)),
    )


def _read_legacy(path: Path) -> Imatrix:
    size = path.stat().st_size
    damaged = InputError(f"{path} is not an importance matrix, or is cut short. {_REMEDY}")
    with path.open("rb") as file:

        def take(count: int) -> bytes:
            if count > size - file.tell():
                raise damaged
            return file.read(count)

        def number(least: int = 1, most: int = 2**31 - 1) -> int:
            value = int.from_bytes(take(4), "little")
            if not least <= value <= most:
                raise damaged
            return value

        entries = {}
        for _ in range(number()):
            name, calls = take(number(most=_MAX_NAME_BYTES)).decode(errors="replace"), number(least=0)
            means = np.frombuffer(take(4 * number()), "<f4")[None] / np.float32(max(calls, 1))
            entries[name] = Importance(means, np.array([max(calls, 1) * _LEGACY_CHUNK_SIZE], np.float32))
        has_trailer = file.tell() < size
        chunks = number(least=0) if has_trailer else 0
        dataset = take(number(least=0, most=_MAX_NAME_BYTES)) if has_trailer else b""
    return Imatrix(entries, chunks, _LEGACY_CHUNK_SIZE, _base_name(dataset))


def _encode_gguf(imatrix: Imatrix) -> bytes:
    arrays = {}
    for name, entry in sorted(imatrix.entries.items()):
        sums, counts = entry.means * entry.tokens[:, None], entry.tokens[:, None]
        arrays[name + _SUMS], arrays[name + _COUNTS] = (
            (sums, counts) if len(sums) > 1 else (sums[0], counts[0])
        )
    metadata = {
        "general.type": Field(STRING, b"imatrix"),
        "imatrix.datasets": Field(ARRAY, [imatrix.dataset.encode()], STRING),
        "imatrix.chunk_count": Field(UINT32, imatrix.chunk_count),
        "imatrix.chunk_size": Field(UINT32, imatrix.chunk_size),
    }
    tensors = [GgufTensor(name, PLAIN_TYPE_IDS["F32"], array.shape) for name, array in arrays.items()]
    layout = lay_out_gguf("", metadata, tensors)
    data = bytearray(layout.header.ljust(layout.size, b"\0"))
    for name, (offset, size) in layout.spans.items():
        data[offset : offset + size] = arrays[name].astype("<f4").tobytes()
    return bytes(data)


def _encode_legacy(imatrix: Imatrix) -> bytes:
    def text(value: str) -> bytes:
        return struct.pack("<i", len(value.encode())) + value.encode()

    pieces = [struct.pack("<i", len(imatrix.entries))]
    for name, entry in sorted(imatrix.entries.items()):
        calls = max(1, math.ceil(entry.tokens.max() / imatrix.chunk_size))
        means = np.where(entry.tokens[:, None] > 0, entry.means, 1)
        pieces += [text(name), struct.pack("<ii", calls, means.size), (means * calls).astype("<f4").tobytes()]
    return b"".join([*pieces, struct.pack("<i", imatrix.chunk_count), text(imatrix.dataset)])
