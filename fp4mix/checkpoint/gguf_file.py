"""The tensors of a GGUF file, quantized or not, a run of rows at a time."""

from __future__ import annotations

import numpy as np

from fp4mix.checkpoint.gguf import read_gguf_header
from fp4mix.checkpoint.store import FileStore
from fp4mix.checkpoint.tensors import DTYPES, as_matrix
from fp4mix.quantize.formats.base import Parts
from fp4mix.quantize.formats.ggml import GGUF_FORMATS, GgmlFormat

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
