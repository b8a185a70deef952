"""Reading GGUF files, the header alone or rows of a tensor. The gguf package refuses the ROCmFPX types."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp4mix.checkpoint.store import FileStore
from fp4mix.checkpoint.tensors import DTYPES, as_matrix
from fp4mix.errors import InputError
from fp4mix.inputs import format_size
from fp4mix.quantize.formats.base import Parts
from fp4mix.quantize.formats.ggml import GGUF_FORMATS, GgmlFormat

MAGIC = b"GGUF"
ALIGNMENT = 32
# Gemma 4's vocabulary and merges, among the largest, take about 16 MB.
MAX_HEADER_BYTES = 100_000_000
# The ggml ids of the types that hold plain numbers, by safetensors' names.
PLAIN_TYPE_IDS = {"F32": 0, "F16": 1, "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "BF16": 30}
UINT32, STRING, ARRAY = 4, 8, 9

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# The values and the bytes in a block of each type.
_BLOCKS = {each.type_id: (each.row_multiple, each.block_bytes) for each in GGUF_FORMATS.values()} | {
    type_id: (1, DTYPES[dtype].itemsize) for dtype, type_id in PLAIN_TYPE_IDS.items()
}
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 100_000
_MAX_ARRAY_ITEMS = 4_000_000
_FIRST_READ = 1 << 20
_FETCH_AGAIN = "Download or copy the file again."


class UnknownTypeError(InputError):
    type_id: int


@dataclass(frozen=True)
class Field:
    """A metadata value with its GGUF type. Strings are bytes, since a token need not be UTF-8."""

    kind: int
    value: Any
    # The type of an array's items.
    item_kind: int | None = None


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type_id: int
    # As numpy has it, with the row length last.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        values, size = _BLOCKS[self.type_id]
        return math.prod(self.shape) // values * size

    @property
    def dtype(self) -> str | None:
        """None for a type of blocks."""
        return next((dtype for dtype, type_id in PLAIN_TYPE_IDS.items() if type_id == self.type_id), None)


@dataclass(frozen=True)
class GgufHeader:
    metadata: Mapping[str, Field]
    tensors: Mapping[str, GgufTensor]
    # From the start of the file.
    offsets: Mapping[str, int]

    def number(self, key: str) -> int | None:
        field = self.metadata.get(key)
        return field.value if field and type(field.value) is int and 0 <= field.value < 1 << 32 else None

    def text(self, key: str) -> str | None:
        field = self.metadata.get(key)
        return field.value.decode(errors="replace") if field and field.kind == STRING else None


class _Cursor:
    """Reads on through the start of a file, never past its end or the limit."""

    def __init__(self, store: FileStore, file: str) -> None:
        self.store, self.file, self.size = store, file, store.sizes[file]
        self.where = file if file == store.label else f"{file} in {store.label}"
        self.data, self.position = b"", 0

    def damaged(self, fault: str) -> InputError:
        return InputError(f"The header of {self.where} is damaged: {fault}. {_FETCH_AGAIN}")

    def take(self, count: int) -> bytes:
        end = self.position + count
        if end > len(self.data):
            if end > self.size:
                raise InputError(f"{self.where} is truncated: it ends inside its header. {_FETCH_AGAIN}")
            if end > MAX_HEADER_BYTES:
                raise self.damaged(f"it is over the limit of {format_size(MAX_HEADER_BYTES)}")
            stop = min(self.size, max(end, 2 * len(self.data), _FIRST_READ))
            self.data += self.store.read_range(self.file, len(self.data), stop - len(self.data))
        self.position = end
        return self.data[end - count : end]

    def count(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def name(self) -> str:
        try:
            return self.take(self.count()).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name is not UTF-8") from None

    def values(self, kind: int, count: int, key: str) -> list[Any]:
        if kind == STRING:
            return [self.take(self.count()) for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} has the value type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))


def read_gguf_header(store: FileStore, file: str) -> GgufHeader:
    """The metadata and the tensors, whose data must lie in the file, aligned and in order."""
    cursor = _Cursor(store, file)
    if cursor.take(min(cursor.size, len(MAGIC))) != MAGIC:
        if cursor.data.startswith(b"version https://git-lfs"):
            raise InputError(f"{cursor.where} is a Git LFS pointer. Run `git lfs pull` there.")
        raise InputError(f"{cursor.where} is not a GGUF file. {_FETCH_AGAIN}")
    if (version := cursor.count(4)) not in (2, 3):
        raise InputError(
            f"{cursor.where} has GGUF version {version}, and fp4mix reads little-endian files of versions 2 "
            "and 3. Convert the model again."
        )
    tensor_count, field_count = cursor.count(), cursor.count()
    if max(tensor_count, field_count) > _MAX_ENTRIES:
        raise cursor.damaged(f"it claims {tensor_count:,} tensors and {field_count:,} metadata keys")
    metadata = dict(_read_field(cursor) for _ in range(field_count))
    placed = [_read_tensor(cursor) for _ in range(tensor_count)]
    tensors = {tensor.name: tensor for tensor, _ in placed}
    if (len(metadata), len(tensors)) != (field_count, tensor_count):
        raise cursor.damaged("a name appears twice")

    alignment = metadata.get("general.alignment", Field(UINT32, ALIGNMENT))
    if alignment.kind != UINT32 or alignment.value.bit_count() != 1:
        raise cursor.damaged("its alignment is not a power of two")
    start = aligned(cursor.position, alignment.value)
    end = 0
    for tensor, offset in placed:
        if offset != aligned(end, alignment.value):
            raise cursor.damaged(f"there is a gap or an overlap at {tensor.name}")
        end = offset + tensor.size
    if placed and cursor.size < start + end:
        raise InputError(
            f"{cursor.where} is truncated: it has {cursor.size:,} bytes and its header describes "
            f"{start + end:,}. {_FETCH_AGAIN}"
        )
    return GgufHeader(metadata, tensors, {tensor.name: start + offset for tensor, offset in placed})


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return offset + -offset % alignment


def _read_field(cursor: _Cursor) -> tuple[str, Field]:
    key, kind = cursor.name(), cursor.count(4)
    if kind != ARRAY:
        return key, Field(kind, cursor.values(kind, 1, key)[0])
    item_kind, count = cursor.count(4), cursor.count()
    if count > _MAX_ARRAY_ITEMS:
        raise cursor.damaged(f"{key} claims {count:,} items")
    return key, Field(ARRAY, cursor.values(item_kind, count, key), item_kind)


def _read_tensor(cursor: _Cursor) -> tuple[GgufTensor, int]:
    name, dimensions = cursor.name(), cursor.count(4)
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise cursor.damaged(f"{name} has {dimensions} dimensions")
    shape = tuple(cursor.count() for _ in range(dimensions))[::-1]
    type_id, offset = cursor.count(4), cursor.count()
    if type_id not in _BLOCKS:
        error = UnknownTypeError(
            f"{name} in {cursor.where} has ggml type {type_id}, a quantized type that fp4mix cannot read. "
            "Use the model's BF16 or F16 file."
        )
        error.type_id = type_id
        raise error
    if shape[-1] % _BLOCKS[type_id][0]:
        raise cursor.damaged(f"the rows of {name} do not hold whole blocks")
    return GgufTensor(name, type_id, shape), offset


_FORMATS = {(each.type_id, each.has_global_scale): each for each in GGUF_FORMATS.values()}


class GgufFile:
    """Safe to use from threads. Rows are in the file's order, and stacked matrices follow one another."""

    def __init__(self, store: FileStore, name: str) -> None:
        self.store, self.name = store, name
        self.header = read_gguf_header(store, name)

    def format_of(self, tensor: str) -> GgmlFormat | None:
        """None for plain numbers."""
        found = self.header.tensors[tensor]
        if found.dtype:
            return None
        scale = self.header.tensors.get(_scale_name(tensor))
        is_scaled = scale is not None and scale.shape == (1,)
        return _FORMATS.get((found.type_id, is_scaled)) or _FORMATS[found.type_id, False]

    def read_parts(self, tensor: str, start: int, stop: int) -> Parts:
        """The stored rows, as the tensor's format encodes them."""
        found, number_format = self.header.tensors[tensor], self.format_of(tensor)
        row_bytes = found.size // max(1, as_matrix(found.shape)[0])
        offset = self.header.offsets[tensor] + start * row_bytes
        data = np.frombuffer(self.store.read_range(self.name, offset, (stop - start) * row_bytes), np.uint8)
        parts: Parts = {"weight": data.reshape(stop - start, row_bytes).view(DTYPES[found.dtype or "U8"])}
        if number_format and number_format.has_global_scale:
            parts["scale"] = self.read_rows(_scale_name(tensor), 0, 1).astype(np.float32).reshape(())
        return parts

    def read_rows(self, tensor: str, start: int, stop: int) -> np.ndarray:
        """Decoded to F32 if quantized, and else as stored."""
        parts, number_format = self.read_parts(tensor, start, stop), self.format_of(tensor)
        return number_format.decode(parts) if number_format else parts["weight"].copy()


def _scale_name(tensor: str) -> str:
    return tensor.removesuffix(".weight") + ".scale"
