"""A stored quantized model, as `eval` runs it in place of its source."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fp4mix.checkpoint.gguf import GgufFile
from fp4mix.checkpoint.quant_config import config_in_force, read_quant_configs, refuse_foreign_format
from fp4mix.checkpoint.source import open_checkpoint
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError
from fp4mix.evaluation.clipping import ClipCount
from fp4mix.models.gguf import gguf_row_reader
from fp4mix.models.model import Model
from fp4mix.models.quantized import QuantizedModel, describe_quantized, refuse_other_formats
from fp4mix.models.weights import RowReader, Weight
from fp4mix.quantize.grids import E4M3_MAX

if TYPE_CHECKING:
    from torch import Tensor

    RoundValues = Callable[[Tensor], Tensor]

SEE_VERIFY = "`fp4mix verify` lists all that is wrong with it."
_HEADS_AND_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Candidate:
    # Names it in messages.
    label: str
    # Takes the source's weights, and gives their rows as stored here, decoded and in the source's order.
    read: RowReader
    # What the serving kernel does to a matrix's inputs, by the source's name for the matrix.
    round_inputs: Mapping[str, RoundValues] = field(default_factory=dict)
    # The same for the keys and the values of each layer whose cache is FP8.
    round_cache: Mapping[int, Sequence[RoundValues]] = field(default_factory=dict)
    # One for each static scale. Those roundings add to them.
    clip_counts: Sequence[ClipCount] = ()


def gguf_candidate(source: Model, store: FileStore, name: str) -> Candidate:
    """Weights only: how llama.cpp rounds activations depends on its backend."""
    if name not in store.sizes:
        raise InputError(f"{store.label} lacks {name}. Restore it, or pick another preset with --variant.")
    return Candidate(name, gguf_row_reader(source, GgufFile(store, name)))


def modelopt_candidate(source: Model, store: FileStore, weights_only: bool = False) -> Candidate:
    """A checkpoint for vLLM, made by fp4mix or by ModelOpt."""
    refuse_foreign_format(store)
    checkpoint = open_checkpoint(store)
    config = config_in_force(*read_quant_configs(checkpoint), store.label)
    refuse_other_formats(config, store.label)
    quantized = describe_quantized(checkpoint, config)
    if fault := next((fault for module in quantized.modules for fault in quantized.faults(module)), None):
        raise InputError(f"{store.label} cannot be scored. {fault} {SEE_VERIFY}")
    ours = quantized.counterparts(source)
    for name, weight in source.weights.items():
        is_run = weight.layer is not None or weight.component in ("norms", "per_layer")
        if (is_run or name in (source.embeddings, source.head)) and (
            name not in ours or ours[name].shape != weight.shape
        ):
            raise InputError(
                f"{store.label} has no {name} of shape {list(weight.shape)}, so it is incomplete or was not "
                f"made from {source.checkpoint.store.label}. Pass its own source. {SEE_VERIFY}"
            )

    def read(weight: Weight, start: int, stop: int) -> np.ndarray:
        return quantized.model.read(ours[weight.name], start, stop)

    if weights_only:
        return Candidate(store.label, read)
    counts: list[ClipCount] = []
    roundings = _input_roundings(quantized, counts)
    by_source = {name: roundings[weight.name] for name, weight in ours.items() if weight.name in roundings}
    return Candidate(store.label, read, by_source, _cache_roundings(quantized, counts), counts)


def _input_roundings(quantized: QuantizedModel, counts: list[ClipCount]) -> dict[str, RoundValues]:
    roundings: dict[str, RoundValues] = {}
    for module in quantized.modules:
        if not module.format:
            continue
        # vLLM takes the largest input scale of fused partners, and of a layer's experts on each side.
        for split in dict.fromkeys(weight.split for weight in module.weights):
            weights = [weight for weight in module.weights if weight.split == split]
            rounding: RoundValues = partial(module.format.round_inputs, input_scale=None)
            if module.format.input_range is not None:
                scale = max(_scale(quantized, f"{weight.module}.input_scale") for weight in weights)
                name = min(weight.label for weight in weights)
                counts.append(ClipCount(f"{name}.input_scale", scale * module.format.input_range))
                rounding = counts[-1].around(partial(module.format.round_inputs, input_scale=scale))
            roundings |= dict.fromkeys((weight.name for weight in weights), rounding)
    return roundings


def _cache_roundings(quantized: QuantizedModel, counts: list[ClipCount]) -> dict[int, Sequence[RoundValues]]:
    config, stored = quantized.config, quantized.checkpoint.stored
    if config.kv_cache is None:
        return {}
    if config.kv_cache != "FP8":
        raise InputError(
            f"{stored.store.label} has a KV cache in {config.kv_cache}, and fp4mix simulates only FP8. "
            "Pass --weights-only."
        )

    def rounding(name: str) -> RoundValues:
        from fp4mix.quantize.formats.activations import round_to_fp8

        # As in vLLM, whose default is 1.
        scale = _scale(quantized, name) if config.loads_kv_scales and name in stored.tensors else 1.0
        counts.append(ClipCount(name, scale * E4M3_MAX))
        return counts[-1].around(partial(round_to_fp8, scale=scale), _HEADS_AND_CHANNELS)

    return {layer: [*map(rounding, names)] for layer, names in quantized.cache_scales.items()}


def _scale(quantized: QuantizedModel, name: str) -> float:
    value = quantized.scalar(name) if quantized.checkpoint.stored.tensors[name].size else math.nan
    if not 0 < value < math.inf:
        raise InputError(
            f"{quantized.checkpoint.store.label} cannot be scored: {name} is {value}. {SEE_VERIFY}"
        )
    return value
