"""What only the source can tell: kept tensors and side files are its own, and rounded ones are near them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from fp4mix.checkpoint.side_files import find_side_files
from fp4mix.checkpoint.source import CONFIG_NAME
from fp4mix.checkpoint.tensors import row_runs
from fp4mix.machine import run_in_threads
from fp4mix.models.model import Model
from fp4mix.models.quantized import QuantizedModel
from fp4mix.models.weights import Weight
from fp4mix.output.manifest import CARD_NAME, MANIFEST_NAME, SOURCE_CARD_NAME, UNHASHED_NAMES, record_file
from fp4mix.output.serve_command import PARSER_FILE
from fp4mix.verify.findings import Findings

_RUN_ELEMENTS = 1 << 18
# As shares of the source's norm. Plain rounding misses by 0.10 in NVFP4 and 0.03 in FP8. gptq may move a
# row by 0.08 before it rounds, and trades more error in the weights for less in the outputs. A halved scale
# misses by 0.5, and swapped nibbles by 1.4.
_LARGEST_ERROR = {"U8": 0.35, "F8_E4M3": 0.16}
# A few lost rows hardly show in a whole matrix's error. Small rows are held to the mean row's norm.
_LARGEST_ROW_ERROR = 0.7
# Rounding errors point every way, and a wrong scale's along the weights.
_LARGEST_GAIN_ERROR = 0.15
# Half the smallest step, over the global scale. A matrix far smaller than its fused partner falls below it.
_RESOLUTION = {"U8": ("weight_scale_2", 2.0**-8), "F8_E4M3": ("weight_scale", 2.0**-10)}


def check_weights(
    quantized: QuantizedModel, sound: Collection[str], source: Model, findings: Findings
) -> None:
    """`sound` names the quantized matrices that can be decoded."""
    ours, tasks = quantized.counterparts(source), []
    for name, weight in source.weights.items():
        own = ours.get(name)
        if own is None:
            kind = findings.oddities if _is_spare(source, weight) else findings.problems
            kind.append(f"{name} is missing, and the source has it.")
        elif own.shape != weight.shape:
            findings.problems.append(
                f"{own.name} has the shape {list(own.shape)}, and the source's has {list(weight.shape)}."
            )
        elif own.name in sound:
            tasks.append(partial(_compare_rounded, quantized, own, source, weight))
        elif own.name not in quantized.checkpoint.parts:
            tasks.append(partial(_compare_kept, quantized.model, own, source, weight))
            if own.dtype != weight.dtype:
                findings.oddities.append(f"{own.name} is {own.dtype}, and the source's is {weight.dtype}.")
    findings.problems += filter(None, run_in_threads(tasks))
    paired = {own.name for own in ours.values()}
    findings.oddities += [
        f"{name} is not in the source." for name in quantized.model.weights if name not in paired
    ]


def _is_spare(source: Model, weight: Weight) -> bool:
    """Whether the model runs without it, so that transformers may drop it."""
    is_tied_copy = weight.component == "lm_head" and weight.name != source.head
    return is_tied_copy or weight.component == "draft" or source.never_runs(weight)


def _compare_kept(model: Model, own: Weight, source: Model, weight: Weight) -> str | None:
    for run in row_runs(weight.rows, weight.columns, _RUN_ELEMENTS):
        stored, original = model.read(own, *run), source.read(weight, *run)
        if stored.dtype != original.dtype:
            stored, original = stored.astype(np.float64), original.astype(np.float64)
        if stored.tobytes() != original.tobytes():
            return f"{own.name} is not quantized, and differs from the source's."
    return None


def _compare_rounded(quantized: QuantizedModel, own: Weight, source: Model, weight: Weight) -> str | None:
    errors, energies, along = np.zeros((3, weight.rows))
    with np.errstate(all="ignore"):
        for start, stop in row_runs(weight.rows, weight.columns, _RUN_ELEMENTS):
            original = source.read(weight, start, stop).astype(np.float32)
            miss = quantized.model.read(own, start, stop)
            miss -= original
            errors[start:stop] = np.vecdot(miss, miss)
            energies[start:stop] = np.vecdot(original, original)
            along[start:stop] = np.vecdot(miss, original)
        parts = quantized.checkpoint.parts[own.name]
        dtype = parts["weight"].dtype
        scale, resolution = _RESOLUTION[dtype]
        smallest = resolution * float(quantized.checkpoint.stored.read(parts[scale].name).min())
        floor = weight.columns * smallest**2
        error, energy, limit = errors.sum(), energies.sum(), _LARGEST_ERROR[dtype]
        if not error <= limit**2 * energy + floor * weight.rows:
            return (
                f"{own.name} misses the source's by {np.sqrt(error / energy):.2f} of its norm, and "
                f"rounding explains at most {limit}."
            )
        if error > floor * weight.rows and abs(gain := along.sum() / energy) > _LARGEST_GAIN_ERROR:
            return f"{own.name} decodes to {1 + gain:.2f} times the source's: its scales are wrong."
    far = np.flatnonzero(errors > _LARGEST_ROW_ERROR**2 * np.maximum(energies, energies.mean()) + floor)
    if len(far):
        return f"{own.name} is far from the source's in {len(far):,} of its rows, starting with row {far[0]}."
    return None


def check_side_files(quantized: QuantizedModel, source: Model, findings: Findings) -> None:
    store, original = quantized.checkpoint.store, source.checkpoint.store
    # An export may bring its own parser.
    rewritten = {MANIFEST_NAME, *UNHASHED_NAMES, PARSER_FILE, SOURCE_CARD_NAME}
    kept = find_side_files(source.checkpoint).kept
    copies = {name: name for name in kept if name not in rewritten}
    if findings.made_by_fp4mix and CARD_NAME in kept:
        copies[SOURCE_CARD_NAME] = CARD_NAME
    for name, theirs in copies.items():
        if name not in store.sizes:
            findings.oddities.append(f"{name} is missing, and the source has it.")
        elif record_file(store.path(name)) != record_file(original.path(theirs)):
            findings.oddities.append(f"{name} differs from the source's.")
    if changed := _changed_keys(quantized.checkpoint.config, source.checkpoint.config):
        findings.oddities.append(f"{CONFIG_NAME} differs from the source's in: {', '.join(changed)}.")


def _changed_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    changed = []
    for key in sorted((ours.keys() | theirs.keys()) - {"quantization_config", "_name_or_path"}):
        own, other = ours.get(key), theirs.get(key)
        if isinstance(own, dict) and isinstance(other, dict):
            changed += [f"{key}.{inner}" for inner in _changed_keys(own, other)]
        # NaN is unequal to itself.
        elif own != other and repr(own) != repr(other):
            changed.append(key)
    return changed
