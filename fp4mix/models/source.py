"""Open the model that an export starts from."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from fp4mix.checkpoint.fp8 import dequantized
from fp4mix.checkpoint.gguf_source import holds_only_gguf, open_gguf_checkpoint, open_gguf_file
from fp4mix.checkpoint.source import NUMBERED_SHARD, SINGLE_SHARD_NAME, open_checkpoint, open_store
from fp4mix.errors import InputError
from fp4mix.models.describe import MERGE_ADAPTER, describe_model
from fp4mix.models.gguf_model import describe_gguf
from fp4mix.models.model import Model
from fp4mix.models.tied_head import with_own_head
from fp4mix.models.true_names import true_names

_ADAPTER_CONFIG = "adapter_config.json"


def open_source(source: str | Path, revision: str | None = None, stream_into: Path | None = None) -> Model:
    store = open_gguf_file(source, revision) or open_store(source, revision, stream_into)
    if holds_only_gguf(store):
        return describe_gguf(open_gguf_checkpoint(store))
    if _ADAPTER_CONFIG in store.sizes:
        raise InputError(
            f"{store.label} holds an adapter, which transformers would apply and an export would lack. "
            f"{MERGE_ADAPTER}. For the weights without it, pass a folder that has no {_ADAPTER_CONFIG}."
        )
    checkpoint, notes = open_checkpoint(store), []
    if checkpoint.shards == [SINGLE_SHARD_NAME] and any(map(NUMBERED_SHARD.search, store.sizes)):
        notes.append(f"As in transformers, {SINGLE_SHARD_NAME} is read, and not the shards beside it.")
    if names := true_names(checkpoint.config, checkpoint.tensors):
        checkpoint, (old, new) = checkpoint.renamed(names), next(iter(names.items()))
        notes.append(f"Tensors get the names that loaders look for: {old} becomes {new}.")
    return with_own_head(replace(describe_model(dequantized(checkpoint)), notes=tuple(notes)))
