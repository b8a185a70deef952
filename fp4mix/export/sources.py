"""Open the model that an export starts from."""

from __future__ import annotations

from pathlib import Path

from fp4mix.checkpoint.fp8_source import dequantized
from fp4mix.checkpoint.gguf_source import holds_only_gguf, open_gguf_checkpoint, open_gguf_file
from fp4mix.checkpoint.source import open_checkpoint, open_store
from fp4mix.models.describe import describe_model
from fp4mix.models.gguf_model import describe_gguf
from fp4mix.models.model import Model


def open_source(source: str | Path, revision: str | None = None, stream_into: Path | None = None) -> Model:
    store = open_gguf_file(source, revision) or open_store(source, revision, stream_into)
    if holds_only_gguf(store):
        return describe_gguf(open_gguf_checkpoint(store))
    return describe_model(dequantized(open_checkpoint(store)))
