"""What a size budget may choose from, and the choice written as a recipe."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from fp4mix.errors import InputError
from fp4mix.inputs import format_size
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.recipes.matching import match_rules
from fp4mix.recipes.planning import plan_entry, why_unfit
from fp4mix.recipes.schema import KEEP, Component, Recipe, Rule

_FOUR_BITS, _EIGHT_BITS = "nvfp4-w4a16", "fp8"
# What a rule's own format stands in for.
_REPLACES = {"nvfp4-w4a4": _FOUR_BITS, "fp8-dynamic": _EIGHT_BITS, "fp8-block": _EIGHT_BITS}
# A tensor's entry in a safetensors header, without its name. The exact size depends on the whole choice.
_HEADER_ENTRY_BYTES = 75

# A format's name for each group.
Choice = Mapping[str, str]


@dataclass(frozen=True)
class Group:
    """Matrices that must share a format."""

    name: str
    weights: tuple[Weight, ...]
    # About what each format open to it adds to the files. `bf16` is one of them.
    sizes: Mapping[str, int]
    # Whether a rule of the recipe reaches it.
    named: bool

    @property
    def formats(self) -> list[str]:
        return [name for name in self.sizes if name != KEEP]

    @property
    def smallest(self) -> str:
        return min(self.formats, key=self.sizes.__getitem__)


def open_groups(model: Model, recipe: Recipe) -> list[Group]:
    """The groups that can be quantized and of which no `bf16` rule holds a part."""
    # A last rule claims the rest, which leaves out of the matches just what is to be kept.
    running = tuple(name for name in get_args(Component) if name != "draft")
    rest = Rule(component=running, format="", optional=True)
    extended = recipe.model_copy(update={"rules": (*recipe.rules, rest)})
    ruled = match_rules(model.weights.values(), extended, model.layer_count).formats
    if draft := next((name for name in ruled if model.weights[name].component == "draft"), None):
        raise InputError(
            f"The recipe {recipe.name} quantizes {draft}, and a target size cannot weigh draft layers, which "
            "are outside the forward pass. Remove that rule, or the size."
        )
    members = defaultdict(list)
    for weight in model.weights.values():
        if not weight.protected:
            members[weight.group].append(weight)
    groups = []
    for name, weights in members.items():
        asked = {ruled.get(weight.name, KEEP) for weight in weights}
        if KEEP not in asked and (formats := _fitting_formats(model, weights, asked)):
            sizes = {option: _size(model, weights, option) for option in (*formats, KEEP)}
            groups.append(Group(name, tuple(weights), sizes, asked != {rest.format}))
    if not groups:
        raise InputError(
            f"The recipe {recipe.name} leaves nothing in {model.checkpoint.store.label} to quantize, so no "
            "format can be chosen. Remove some of its bf16 rules."
        )
    return groups


def _fitting_formats(model: Model, weights: Sequence[Weight], asked: set[str]) -> list[str]:
    swaps = {usual: name for name, usual in _REPLACES.items() if name in asked}
    names = [swaps.get(usual, usual) for usual in (_FOUR_BITS, _EIGHT_BITS)]
    if any(model.never_runs(weight) for weight in weights):
        # Calibration would find no input scale for it.
        names = [_FOUR_BITS, "fp8-dynamic"]
    return [name for name in names if not any(why_unfit(weight, VLLM_FORMATS[name]) for weight in weights)]


def _size(model: Model, weights: Sequence[Weight], name: str) -> int:
    entries = [plan_entry(model, weight, VLLM_FORMATS.get(name)) for weight in weights]
    tensors = {spec.name for entry in entries for spec in entry.outputs.values()}
    return sum(entry.size for entry in entries) + sum(len(tensor) + _HEADER_ENTRY_BYTES for tensor in tensors)


def recipe_for(request: Recipe, model: Model, groups: Sequence[Group], choice: Choice) -> Recipe:
    """An ordinary recipe that makes this choice. It has a rule for each kind of group in each format."""
    layers = defaultdict(list)
    for group in groups:
        if choice[group.name] != KEEP:
            first = group.weights[0]
            layers[first.component, _patterns(model, group), choice[group.name]].append(first.layer)
    rules = tuple(
        Rule.model_validate({"match": patterns, "component": component, "format": name} | _selector(numbers))
        for (component, patterns, name), numbers in sorted(layers.items())
    )
    description = f"Formats chosen by measured sensitivity to fit {format_size(request.target_size or 0)}."
    return request.model_copy(update={"rules": rules, "target_size": None, "description": description})


def _patterns(model: Model, group: Group) -> tuple[str, ...]:
    layer = group.weights[0].layer
    modules = {weight.module if weight.expert is None else weight.group for weight in group.weights}
    if layer is not None:
        start = model.layer_prefix(layer)
        modules = {f"{model.stack}*.{module.removeprefix(start)}" for module in modules}
    return tuple(sorted(re.sub(r"[^\w.*-]", "?", module) for module in modules))


def _selector(layers: Sequence[int | None]) -> dict[str, str]:
    numbers = sorted(layer for layer in layers if layer is not None)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return {"layers": ", ".join(spans)} if spans else {}
