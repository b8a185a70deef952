"""Safetensors headers, read without touching the data and written before there is any."""

from __future__ import annotations

import json
from collections.abc import Sequence

from fp4mix.checkpoint.store import FileStore
from fp4mix.checkpoint.tensors import DTYPES, StoredTensor, TensorSpec
from fp4mix.errors import InputError
from fp4mix.inputs import format_size, parse_json

# The safetensors library's own limit.
MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 32
_LENGTH_BYTES = 8
_ALIGNMENT = 8
# Most headers fit, which saves a second request to the Hub.
_FIRST_READ = 1 << 17
LFS_POINTER = b"version https://git-lfs"
_FETCH_AGAIN = "Download or copy the file again."


def read_header(store: FileStore, file: str) -> dict[str, StoredTensor]:
    """The file's tensors in the order of their data, which must fill the file exactly."""
    where = f"{file} in {store.label}"
    file_size = store.sizes[file]
    start = store.read_range(file, 0, min(file_size, _FIRST_READ)) if file_size else b""
    if start.startswith(LFS_POINTER):
        raise InputError(
            f"{where} is a Git LFS pointer, not the weights. Run `git lfs pull` there, or pass the Hub id."
        )
    if file_size <= _LENGTH_BYTES:
        raise InputError(f"{where} is truncated: it has only {file_size} bytes. {_FETCH_AGAIN}")
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        raise InputError(f"{where} is not a safetensors file: it has no header. {_FETCH_AGAIN}")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        limit = format_size(MAX_HEADER_BYTES)
        raise InputError(
            f"{where} claims a header of {length:,} bytes, over the limit of {limit}. {_FETCH_AGAIN}"
        )
    data_start = _LENGTH_BYTES + length
    if data_start > file_size:
        raise InputError(f"{where} is truncated: it ends inside its header. {_FETCH_AGAIN}")
    if data_start > len(start):
        start += store.read_range(file, len(start), data_start - len(start))

    fields = parse_json(start[_LENGTH_BYTES:data_start], f"The header of {where}")
    fields.pop("__metadata__", None)
    tensors = [_parse_tensor(name, field, file, data_start, where) for name, field in fields.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    _check_coverage(tensors, data_start, file_size, where)
    return {tensor.name: tensor for tensor in tensors}


def _are_counts(values: object, most: int) -> bool:
    return (
        isinstance(values, list)
        and len(values) <= most
        and all(type(value) is int and 0 <= value < 1 << 62 for value in values)
    )


def _parse_tensor(name: str, field: object, file: str, data_start: int, where: str) -> StoredTensor:
    if not (
        isinstance(field, dict)
        and isinstance(field.get("dtype"), str)
        and _are_counts(field.get("shape"), _MAX_DIMENSIONS)
        and _are_counts(field.get("data_offsets"), 2)
        and len(field["data_offsets"]) == 2
    ):
        raise InputError(f"The header of {where} is damaged at {name}. {_FETCH_AGAIN}")
    if field["dtype"] not in DTYPES:
        raise InputError(
            f"{name} in {where} has the dtype {field['dtype']}, which fp4mix cannot read. "
            "Use the model's BF16 release."
        )
    begin, end = field["data_offsets"]
    tensor = StoredTensor(name, field["dtype"], tuple(field["shape"]), file, data_start + begin)
    if end - begin != tensor.size:
        raise InputError(
            f"The header of {where} is damaged: {name} has {end - begin:,} bytes, which do not fit its shape "
            f"{list(tensor.shape)}. {_FETCH_AGAIN}"
        )
    return tensor


def _check_coverage(tensors: Sequence[StoredTensor], data_start: int, file_size: int, where: str) -> None:
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            raise InputError(
                f"The header of {where} is damaged: it has a gap or overlap at {tensor.name}. {_FETCH_AGAIN}"
            )
        end += tensor.size
    if end != file_size:
        fault = "is truncated" if file_size < end else "is too long"
        raise InputError(
            f"{where} {fault}: it has {file_size:,} bytes and its header describes {end:,}. {_FETCH_AGAIN}"
        )


def lay_out(specs: Sequence[TensorSpec]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """A file's header, and each tensor's offset and size.

    The order is kept, but for tensors that would misalign their successors: readers view the data in place.
    """

    def rank(spec: TensorSpec) -> int:
        return -(DTYPES[spec.dtype].itemsize if spec.size % _ALIGNMENT else _ALIGNMENT)

    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    spans, end = {}, 0
    for spec in sorted(specs, key=rank):
        size = spec.size
        fields[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (end, end + size)}
        spans[spec.name] = (end, size)
        end += size
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: (len(header) + start, size) for name, (start, size) in spans.items()}
