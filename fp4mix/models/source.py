"""Open the model that an export starts from, with the names and the head that loaders would give it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fp4mix.checkpoint.fp8 import dequantized
from fp4mix.checkpoint.gguf_source import holds_only_gguf, open_gguf_checkpoint, open_gguf_file
from fp4mix.checkpoint.source import NUMBERED_SHARD, SINGLE_SHARD_NAME, open_checkpoint, open_store
from fp4mix.checkpoint.tensors import row_runs
from fp4mix.errors import InputError
from fp4mix.models.describe import MERGE_ADAPTER, describe_model
from fp4mix.models.families.base import Config
from fp4mix.models.families.declared import FAMILIES
from fp4mix.models.gguf_model import describe_gguf
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight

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


# torch.compile, activation checkpointing and FSDP wrap a module at any depth.
_INNER_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# DistributedDataParallel wraps the whole model.
_OUTER_WRAPPER = re.compile(r"((?:module\.)+)")
# In a known text model, so does whatever stands before the decoder, such as a trainer's attribute.
_BEFORE_DECODER = re.compile(r"(.+\.)(?:model|backbone)\.layers\.")
# Beside towers, `language_model` belongs to the decoder's own name.
_BEFORE_LANGUAGE_MODEL = re.compile(
    r"(.+\.)(?:model\.language_model|language_model\.(?:model|backbone))\.layers\."
)
_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


def _is_known(config: object) -> bool:
    known = [name for family in FAMILIES if family.has_shapes for name in family.model_types]
    return isinstance(config, Mapping) and config.get("model_type") in known


def true_names(config: Config, stored: Collection[str]) -> dict[str, str]:
    """The name that loaders look for, by each stored name that is another."""
    names = {name: _INNER_WRAPPER.sub("", name) for name in stored}
    is_known = _is_known(config)
    wrappers = [_BEFORE_DECODER] if is_known else []
    if any(map(_is_known, (config, *config.values()))):
        wrappers.append(_BEFORE_LANGUAGE_MODEL)
    wrappers.append(_OUTER_WRAPPER)
    matches = (wrapper.match(name) for wrapper in wrappers for name in names.values())
    prefix = next((match[1] for match in matches if match), "")
    if all(name.startswith(prefix) for name in names.values()):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
    # Of two tied tensors safetensors' save_model keeps the head, and transformers ties either way.
    if is_known and config.get("tie_word_embeddings") and not any("embed" in name for name in stored):
        names |= {old: _EMBEDDINGS for old, new in names.items() if new == _HEAD}
    return {old: new for old, new in names.items() if old != new}


_RUN_ELEMENTS = 1 << 20
_SAMPLED_ROWS = 4


def with_own_head(model: Model, download: bool = False) -> Model:
    """Without `download`, tensors that are still on the Hub are compared by a few rows."""
    if model.embeddings is None or model.head != model.embeddings:
        return model
    embeddings = model.weights[model.embeddings]
    for head in model.layers[None]:
        is_twin = head.component == "lm_head" and head.shape == embeddings.shape
        if is_twin and _differ(model, head, embeddings, download):
            note = (
                f"The config ties {head.name} to the embeddings, and it is stored with other values. "
                "As in transformers and vLLM, the stored head is used."
            )
            return replace(model, head=head.name, notes=(*model.notes, note))
    return model


def _differ(model: Model, head: Weight, embeddings: Weight, download: bool) -> bool:
    checkpoint, pair = model.checkpoint, (head, embeddings)
    tensors = [checkpoint.tensors[weight.tensor] for weight in pair]
    is_remote = checkpoint.store.download_room([tensor.file for tensor in tensors])
    is_alike = head.dtype == embeddings.dtype and all(model.stored_size(w) == tensors[0].size for w in pair)
    if is_remote and is_alike and not download:
        width = tensors[0].size // max(1, head.rows)
        return any(
            len(
                {checkpoint.store.read_range(each.file, each.offset + row * width, width) for each in tensors}
            )
            > 1
            for row in np.linspace(0, head.rows - 1, _SAMPLED_ROWS, dtype=int).tolist()
        )
    return any(
        (model.read(head, *run).astype(np.float32) != model.read(embeddings, *run).astype(np.float32)).any()
        for run in row_runs(head.rows, head.columns, _RUN_ELEMENTS)
    )
