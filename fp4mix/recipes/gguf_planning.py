"""Plan a GGUF file. Rules see each tensor under its GGUF name, and under the source's."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from fp4mix.checkpoint.tensors import DTYPES, TensorSpec, as_matrix
from fp4mix.errors import InputError
from fp4mix.models.gguf import Slot, gguf_architecture, gguf_slots
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.ggml import GGUF_FORMATS, GgmlFormat, format_for_rows
from fp4mix.recipes.matching import match_rules
from fp4mix.recipes.plan import Entry, Plan
from fp4mix.recipes.schema import Recipe

# llama.cpp loads a `.scale` tensor for any architecture, but only some apply it, and only to these.
_SCALING_ARCHITECTURES = ("llama", "gemma4")
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))")


def plan_gguf(model: Model, recipe: Recipe, calibrated: bool) -> Plan:
    slots = gguf_slots(model)
    # The experts of a stack are one tensor, of one type.
    tensors = {slot.tensor: _as_tensor(model.weights[name], slot) for name, slot in slots.items()}
    matches = match_rules(tensors.values(), recipe, model.layer_count)
    scalable = _scalable(tensors, gguf_architecture(model))
    formats: dict[str, GgmlFormat] = {}
    changes: Counter[tuple[str, str, str]] = Counter()
    for name, wanted in matches.formats.items():
        number_format = format_for_rows(GGUF_FORMATS[wanted], tensors[name].columns)
        if number_format.name != wanted:
            reason = f"their row length is not a multiple of {GGUF_FORMATS[wanted].row_multiple}"
            changes[wanted, number_format.name, reason] += 1
        elif number_format.has_global_scale and name not in scalable:
            number_format = GGUF_FORMATS[f"{wanted}-unscaled"]
            changes[wanted, number_format.name, "llama.cpp is not known to apply a scale tensor to them"] += 1
        formats[name] = number_format
    entries = {
        name: _entry(model.weights[name], slot, formats.get(slot.tensor)) for name, slot in slots.items()
    }
    if not any(entry.size for entry in entries.values()):
        raise InputError(f"{model.checkpoint.store.label} holds no text model. Pass one that does.")
    notes = [
        f"{count:,} of the {wanted} tensors will be {given}, because {reason}."
        for (wanted, given, reason), count in changes.items()
    ]
    if left_out := [name for name in model.weights if name not in slots]:
        notes.append(
            f"The file holds the text model alone: {len(left_out):,} left out, such as {left_out[0]}."
        )
    return Plan(model, recipe, entries, calibrated and bool(formats), notes=(*matches.notes, *notes))


def _as_tensor(weight: Weight, slot: Slot) -> Weight:
    aliases = (weight.tensor.removesuffix(".weight"),)
    return replace(
        weight, name=slot.tensor, shape=slot.shape, expert=None, protected=slot.protected, aliases=aliases
    )


def _scalable(tensors: Mapping[str, Weight], architecture: str) -> Collection[str]:
    return {
        name
        for name, tensor in tensors.items()
        if architecture in _SCALING_ARCHITECTURES
        and _SCALED.fullmatch(tensor.module)
        and len(tensor.shape) == 2
        and not {f"{tensor.module}.bias", f"{tensor.module}.scale"} & tensors.keys()
    }


def _entry(weight: Weight, slot: Slot, number_format: GgmlFormat | None) -> Entry:
    # llama.cpp joins no matrices, so each has a scale of its own.
    weight = replace(weight, fused=weight.module)
    if number_format is None:
        outputs = {"weight": TensorSpec(slot.tensor, slot.dtype, slot.shape)}
        return Entry(weight, None, outputs, weight.parameters * DTYPES[slot.dtype].itemsize, weight.first_row)
    outputs = {
        part: TensorSpec(f"{slot.module}.{part}", *spec)
        for part, spec in number_format.part_specs(*as_matrix(slot.shape)).items()
    }
    own = number_format.part_specs(weight.rows, weight.columns).values()
    size = sum(TensorSpec("", *spec).size for spec in own)
    return Entry(weight, number_format, outputs, size, weight.first_row)
