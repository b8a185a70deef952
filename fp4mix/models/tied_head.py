"""A head that the config calls tied, and the checkpoint stores. Loaders use it if it differs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fp4mix.checkpoint.tensors import row_runs
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight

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
