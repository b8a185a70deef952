"""The layout of a GGUF file before it has data. The gguf package writes the header."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fp4mix.checkpoint.gguf import ARRAY, Field, GgufTensor, aligned
from fp4mix.checkpoint.writer import FileLayout
from fp4mix.errors import InputError


def gguf_package() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise InputError("Writing GGUF needs the gguf package. Run: pip install 'fp4mix[gguf]'") from None
    return gguf


def new_writer(architecture: str) -> Any:
    """A writer with no file, to collect metadata through its `add_*` methods."""
    return gguf_package().GGUFWriter(None, architecture)


def collected_metadata(writer: Any) -> dict[str, Field]:
    return {key: Field(each.type, each.value, each.sub_type) for key, each in writer.kv_data[0].items()}


def lay_out_gguf(name: str, metadata: Mapping[str, Field], tensors: Sequence[GgufTensor]) -> FileLayout:
    gguf, writer = gguf_package(), new_writer("")
    for key, field in metadata.items():
        # The package cannot write an empty array, and its converters leave them out too.
        if field.kind != ARRAY or field.value:
            writer.add_key_value(key, field.value, gguf.GGUFValueType(field.kind), field.item_kind)
    for tensor in tensors:
        # Called int8, the shape is taken as it is, and the id need not be one that the package knows.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.int8), tensor.size, tensor.type_id)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.gguf")
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    spans, end = {}, aligned(len(header))
    for tensor in tensors:
        spans[tensor.name] = (end, tensor.size)
        end = aligned(end + tensor.size)
    return FileLayout(name, header, spans, end)
