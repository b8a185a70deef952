"""What a model's config says about its decoder, in whichever spelling."""

from __future__ import annotations

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fp4mix.checkpoint.source import CONFIG_NAME, Checkpoint
from fp4mix.errors import InputError
from fp4mix.models.families.base import Config, Family
from fp4mix.models.families.declared import NEMOTRON_H
from fp4mix.models.families.nemotron_h import describe_layers

_NESTED = ("llm_config", "text_config", "thinker_config", "language_config")
_LAYER_COUNTS = ("decoder_layers", "num_hidden_layers", "n_layer", "num_layers", "n_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
# vLLM gives each GPU a whole number of these.
_RECURRENT_HEADS = ("mamba_num_heads", "mamba_n_heads", "linear_num_key_heads", "linear_num_value_heads")
_COUNTS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "n_groups")


def text_config(checkpoint: Checkpoint) -> Config:
    """The language model's own part of the config."""
    config = checkpoint.config
    while inner := next((config[key] for key in _NESTED if isinstance(config.get(key), dict)), None):
        config = inner
    for key in (*_COUNTS, "mamba_num_heads"):
        if (value := config.get(key)) is not None and not _is_count(value):
            raise InputError(
                f"{key} in {CONFIG_NAME} of {checkpoint.store.label} is {value!r}, where a positive whole "
                "number belongs. Restore the file."
            )
    return config


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 20


def _count(config: Config, *keys: str) -> int | None:
    return next((config[key] for key in keys if _is_count(config.get(key))), None)


def declared_layers(config: Config, family: Family) -> int | None:
    if family is NEMOTRON_H:
        return len(describe_layers(config))
    return _count(config, family.layer_count) if family.layer_count else _count(config, *_LAYER_COUNTS)


def declares_drafts(config: Config) -> bool:
    return any(value and ("nextn" in key or "mtp" in key) for key, value in config.items())


def ties_head(whole: Config, text: Config, default: bool, has_head: bool) -> bool:
    """vLLM goes by the language model's config, and transformers by the wrapper's."""
    outer = whole.get("tie_word_embeddings", default)
    is_saved_tied = not has_head and whole.get("tie_word_embeddings")
    return bool(text.get("tie_word_embeddings", outer) or is_saved_tied)


def splits_over(config: Config, gpus: int) -> bool:
    """Whether vLLM can share the heads among this many GPUs."""
    heads = _count(config, *_HEADS) or gpus
    kv_heads = _count(config, "num_key_value_heads") or heads
    groups = _count(config, "n_groups", "mamba_n_groups") or 1
    return (
        all((_count(config, key) or gpus) % gpus == 0 for key in _RECURRENT_HEADS)
        and heads % gpus == 0
        and (kv_heads % gpus == 0 or gpus % kv_heads == 0)
        and (groups == 1 or groups % gpus == 0)
    )


def why_not_runnable(whole: Config, text: Config, family: Family) -> str | None:
    kinds = {str(config.get("model_type")) for config in (text, whole)}
    if family is NEMOTRON_H or kinds & _transformers_model_types():
        return None
    return f"the installed transformers lacks model_type {text.get('model_type')!r}"


@cache
def _transformers_model_types() -> set[str]:
    """From the source of its tables, since importing them would take seconds."""
    spec = find_spec("transformers")
    folders = [Path(place, "models/auto") for place in (spec and spec.submodule_search_locations) or ()]
    files = (folder / name for folder in folders for name in ("auto_mappings.py", "configuration_auto.py"))
    source = "".join(file.read_text("utf-8") for file in files if file.is_file())
    return set(re.findall(r'"([\w.-]+)"[,:]\s*"\w+Config"', source))
