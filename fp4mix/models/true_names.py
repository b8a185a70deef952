"""Tensor names that no loader expects, because of how the model was held when it was saved."""

from __future__ import annotations

import re
from collections.abc import Collection

from fp4mix.models.describe import FAMILIES
from fp4mix.models.families.base import Config

# torch.compile, activation checkpointing and FSDP wrap a module at any depth.
_INNER_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# DistributedDataParallel wraps the whole model.
_OUTER_WRAPPER = re.compile(r"((?:module\.)+)")
# In a known text model, so does whatever stands before the decoder, such as a trainer's attribute.
_BEFORE_DECODER = re.compile(r"(.+\.)(?:model|backbone)\.layers\.")
_HEAD, _EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


def true_names(config: Config, stored: Collection[str]) -> dict[str, str]:
    """The name that loaders look for, by each stored name that is another."""
    names = {name: _INNER_WRAPPER.sub("", name) for name in stored}
    is_known = any(config.get("model_type") in family.model_types for family in FAMILIES)
    wrappers = (_BEFORE_DECODER, _OUTER_WRAPPER) if is_known else (_OUTER_WRAPPER,)
    matches = (wrapper.match(name) for wrapper in wrappers for name in names.values())
    prefix = next((match[1] for match in matches if match), "")
    if all(name.startswith(prefix) for name in names.values()):
        names = {old: new.removeprefix(prefix) for old, new in names.items()}
    # Of two tied tensors safetensors' save_model keeps the head, and transformers ties either way.
    if is_known and config.get("tie_word_embeddings") and not any("embed" in name for name in stored):
        names |= {old: _EMBEDDINGS for old, new in names.items() if new == _HEAD}
    return {old: new for old, new in names.items() if old != new}
