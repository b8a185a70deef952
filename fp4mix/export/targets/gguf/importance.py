"""Importance matrices of an export: the one that it is given, and the one that calibration yields."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fp4mix.calibration.findings import Inputs
from fp4mix.checkpoint.imatrix import Imatrix, Importance
from fp4mix.errors import InputError
from fp4mix.recipes.plan import Entry, Plan

_LOOKUPS = ("token_embd.weight", "per_layer_token_embd.weight")


def match_importances(plan: Plan, imatrix: Imatrix, label: str) -> tuple[dict[str, np.ndarray], list[str]]:
    """Each column's importance by weight name, and notes on the weights that have none."""
    found, missing = {}, []
    for name, entry in plan.entries.items():
        if not entry.format:
            continue
        tensor = entry.outputs["weight"]
        known = imatrix.entries.get(tensor.name)
        if known is None and name == plan.model.head:
            known = imatrix.entries.get("output.weight")
        if known is not None:
            matrices, columns = tensor.shape[0] // entry.weight.rows, entry.weight.columns
            if known.means.size != matrices * columns:
                raise InputError(
                    f"{label} has {known.means.size:,} importances for {tensor.name}, which needs "
                    f"{matrices * columns:,}. Use an importance matrix of this very model."
                )
            means = known.means.reshape(matrices, columns)[entry.first_row // entry.weight.rows]
            if means.any():
                found[name] = means
        if name not in found and tensor.name not in _LOOKUPS:
            missing.append(name)
    if not found:
        raise InputError(f"{label} covers none of the matrices to quantize. Use one of this very model.")
    if not missing:
        return found, []
    return found, [
        f"{label} has no importances for {len(missing):,} of the matrices, such as {missing[0]}. "
        "All their inputs count alike."
    ]


def keep_importance(entry: Entry, inputs: Inputs, folder: Path) -> None:
    """A file a matrix, so that an export that is resumed still has those of its earlier layers."""
    if inputs.mean_squares is not None:
        np.savez(
            folder / f"{entry.outputs['weight'].name}.npz", means=inputs.mean_squares, tokens=inputs.tokens
        )


def kept_importances(folder: Path) -> dict[str, Importance]:
    entries = {}
    for path in folder.glob("*.npz"):
        with np.load(path) as kept:
            entries[path.stem] = Importance(kept["means"].reshape(1, -1), kept["tokens"].reshape(1))
    return entries
