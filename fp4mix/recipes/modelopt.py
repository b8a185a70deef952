"""ModelOpt's PTQ recipes as ours.

Such a recipe sets a module's weight and input quantizers apart, by globs of which the last wins. So it is
played over the model's own modules, and the outcome is written as rules.
"""

from __future__ import annotations

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from fp4mix.errors import InputError
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.rounding import Method
from fp4mix.recipes.input_scales import InputScale
from fp4mix.recipes.matching import ASK_FOR_DRAFTS
from fp4mix.recipes.schema import KEEP, Recipe, Rule

_ROUNDINGS: dict[str, Method] = {
    "max": "max",
    "mse": "search",
    "imatrix": "weighted",
    "local_hessian": "weighted",
    "gptq": "gptq",
}
# By the kinds of the weight and input quantizers.
_FORMATS = {
    ("off", "off"): KEEP,
    ("NVFP4", "off"): "nvfp4-w4a16",
    ("NVFP4", "NVFP4"): "nvfp4-w4a4",
    ("FP8", "FP8"): "fp8",
    ("FP8 by channel", "FP8 by token"): "fp8-dynamic",
}
# These change no stored value, or only how a block's scale is searched for.
_HARMLESS = {"enable", "effective_bits", "fake_quant", "pass_through_bwd", "trt_high_precision_dtype"}
_HARMLESS_IN_BLOCKS = {"type", "four_over_six"}
_E2M1, _E4M3 = (2, 1), (4, 3)
_KINDS: dict[str, dict[str, Any]] = {
    "NVFP4": {"num_bits": _E2M1, "block_sizes": {-1: 16, "scale_bits": _E4M3}},
    "FP8": {"num_bits": _E4M3},
    "FP8 with a scale of 1": {"num_bits": _E4M3, "use_constant_amax": True},
    "FP8 by channel": {"num_bits": _E4M3, "axis": 0},
    "FP8 by token": {"num_bits": _E4M3, "type": "dynamic", "block_sizes": {-1: None}},
}
# Ends the kind of a quantizer whose range is fixed, before that range.
_FIXED = " up to "
_HEADROOM = "nvfp4_act_headroom"
_UNCONFIGURED = "num_bits: 8"
_ADVICE = "Change that entry, or start from a built-in recipe (`fp4mix recipes`)."


@dataclass(frozen=True)
class _Entry:
    pattern: str
    parent: str | None
    enable: bool
    # None: the entry only switches quantizers on or off.
    kind: str | None


def translate_modelopt_recipe(location: str, name: str, model: Model | None) -> Recipe:
    if model is None:
        raise InputError(
            f"{location} is a ModelOpt recipe, which is translated for one model at a time. "
            "See what it gives with `fp4mix plan SOURCE --recipe ...`."
        )
    quantize = _load(location).quantize
    try:
        methods = list(_methods(quantize.model_dump()["algorithm"]))
        rounding = _rounding([method for method in methods if method != _HEADROOM])
        entries = [
            _Entry(entry.quantizer_name, entry.parent_class, entry.enable, _kind(entry.cfg))
            for entry in reversed(quantize.quant_cfg)
        ]
        formats, left, ranges = _formats(entries, model)
        scales = dict(_input_scales(ranges, _HEADROOM in methods))
        cache = _cache_kind(entries, model)
    except ValueError as error:
        raise InputError(f"fp4mix cannot honour the ModelOpt recipe {location}: {error}. {_ADVICE}") from None
    description = f"ModelOpt's {name}, translated"
    if cache not in ("off", "FP8"):
        description += "; KV scales are calibrated instead of fixed at 1"
    if left:
        description += f"; left unquantized: {', '.join(sorted(left))}"
    return Recipe(
        version=1,
        name=name,
        description=description,
        rules=tuple(_rules(formats)),
        kv_cache="bf16" if cache == "off" else "fp8",
        input_scales=scales,
        rounding=rounding,
    )


def _load(location: str) -> Any:
    # ModelOpt prints to stdout, which is for results.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            from modelopt.recipe import load_recipe
        except ImportError as error:
            raise InputError(
                f"{location} is a ModelOpt recipe, and ModelOpt cannot be imported ({error}). "
                "Install fp4mix with its `modelopt` extra."
            ) from None
        try:
            recipe = load_recipe(location)
        except Exception as error:  # Its loader passes on the errors of YAML, pydantic and the file system.
            raise InputError(f"ModelOpt cannot load the recipe {location}: {error}") from None
    if type(recipe).__name__ != "ModelOptPTQRecipe":
        raise InputError(
            f"{location} is a {type(recipe).__name__}, and fp4mix reads only ModelOpt's PTQ recipes. "
            "For an automatic mix of formats, use --target-size."
        )
    return recipe


def _methods(algorithm: Any) -> Iterator[str]:
    for step in algorithm if isinstance(algorithm, list) else [algorithm]:
        yield (step.get("method") if isinstance(step, Mapping) else step) or "max"
        if isinstance(step, Mapping) and (inner := step.get("weight_scale_algorithm")):
            yield from _methods(inner)


def _rounding(methods: Sequence[str]) -> Method:
    if unknown := [method for method in methods if method not in _ROUNDINGS]:
        raise ValueError(f"it uses the algorithm `{unknown[0]}`, and only {', '.join(_ROUNDINGS)} translate")
    return _ROUNDINGS[max(methods or ["max"], key=list(_ROUNDINGS).index)]


def _input_scales(ranges: Mapping[str, set[str]], has_headroom: bool) -> Iterator[tuple[str, InputScale]]:
    for name, (fixed, *others) in ranges.items():
        if others:
            raise ValueError(f"it fixes the input scales of some {name} modules unlike those of the others")
        if fixed and (input_range := VLLM_FORMATS[name].input_range):
            yield name, InputScale(constant=float(fixed) / input_range)
        elif has_headroom and name == "nvfp4-w4a4":
            yield name, InputScale(headroom="auto")


def _kind(settings: Any) -> str | None:
    """A name from _KINDS, or else the settings spelt out."""
    if settings is None:
        return None
    if isinstance(settings, list):
        return " then ".join(str(_kind(step)) for step in settings)
    fields = {"num_bits": settings.num_bits} | settings.model_dump(exclude_defaults=True, exclude=_HARMLESS)
    if fields["num_bits"] == _E2M1 and (blocks := fields.get("block_sizes")):
        fields["block_sizes"] = {key: size for key, size in blocks.items() if key not in _HARMLESS_IN_BLOCKS}
    fixed = f"{_FIXED}{fields.pop('constant_amax')}" if "constant_amax" in fields else ""
    known = (name for name, kind in _KINDS.items() if kind == fields)
    return next(known, ", ".join(f"{key}: {value}" for key, value in fields.items())) + fixed


def _setting(entries: Sequence[_Entry], module: str, quantizer: str, parent: str | None) -> tuple[str, str]:
    """A quantizer's kind, and the pattern that decided it. `entries` run from last to first."""
    # ModelOpt is given either the whole of a multimodal model or its language model.
    names = {f"{module}.{quantizer}", f"{module}.{quantizer}".removeprefix("language_model.")}
    hits = (
        entry
        for entry in entries
        if entry.parent in (None, parent) and any(fnmatchcase(name, entry.pattern) for name in names)
    )
    last = next(hits, None)
    if last is None:
        on_by_default = parent == "nn.Linear" and quantizer != "output_quantizer"
        return _UNCONFIGURED if on_by_default else "off", "ModelOpt's default"
    if not last.enable:
        return "off", repr(last.pattern)
    return last.kind or next((entry.kind for entry in hits if entry.kind), _UNCONFIGURED), repr(last.pattern)


def _formats(
    entries: Sequence[_Entry], model: Model
) -> tuple[dict[Weight, str], set[str], dict[str, set[str]]]:
    """Each matrix's format, the components that a broad pattern reaches but that must stay, and each
    format's fixed input ranges, among which "" stands for a calibrated one."""
    ranges: dict[str, set[str]] = defaultdict(set)
    formats: dict[Weight, str] = {}
    unmet: dict[str, Weight] = {}
    met, left = set(), set()
    for weight in _matrices(model):
        parent = "nn.Embedding" if weight.component == "embeddings" else "nn.Linear"
        stored, pattern = _setting(entries, weight.module, "weight_quantizer", parent)
        if weight.protected:
            formats[weight] = KEEP
            if stored != "off":
                left.add(weight.component)
                if weight.component in ("embeddings", "lm_head", "draft"):
                    unmet.setdefault(pattern, weight)
            continue
        inputs, input_pattern = _setting(entries, weight.module, "input_quantizer", parent)
        inputs, _, fixed = inputs.partition(_FIXED)
        outputs, output_pattern = _setting(entries, weight.module, "output_quantizer", parent)
        if outputs != "off":
            raise ValueError(f"{output_pattern} quantizes the output of {weight.module}")
        if (stored, inputs) not in _FORMATS:
            raise ValueError(
                f"{weight.module} gets weights ({stored}) from {pattern} and inputs ({inputs}) from "
                f"{input_pattern}, which is none of {', '.join(_FORMATS.values())}"
            )
        formats[weight] = _FORMATS[stored, inputs]
        ranges[formats[weight]].add(fixed)
        met.add(pattern)
    for pattern, weight in unmet.items():
        if pattern not in met:
            raise ValueError(f"{pattern} quantizes {weight.module}, but {weight.protected}")
    if set(formats.values()) <= {KEEP}:
        raise ValueError(f"it quantizes no module of {model.checkpoint.store.label}")
    return formats, left, ranges


def _matrices(model: Model) -> Iterator[Weight]:
    for weight in model.weights.values():
        if len(weight.shape) == 2 and weight.name.endswith(".weight") and weight.component != "router":
            yield replace(weight, protected=ASK_FOR_DRAFTS) if weight.component == "draft" else weight
    if not any(weight.component == "lm_head" for weight in model.weights.values()):
        tied = "the head is tied to the embeddings"
        yield Weight("lm_head.weight", "BF16", (), "", component="lm_head", protected=tied)


def _cache_kind(entries: Sequence[_Entry], model: Model) -> str:
    attentions = [weight for weight in model.weights.values() if weight.component == "attention"]
    kinds: dict[str, str] = {}
    for module in dict.fromkeys(
        weight.module.rpartition(".")[0] for weight in attentions if weight.split == "columns"
    ):
        for quantizer in ("k_bmm", "v_bmm", "q_bmm", "p_bmm", "softmax"):
            kind, pattern = _setting(entries, module, f"{quantizer}_quantizer", None)
            in_cache = quantizer in ("k_bmm", "v_bmm")
            if kind not in (("off", "FP8", "FP8 with a scale of 1") if in_cache else ("off",)):
                raise ValueError(
                    f"{pattern} sets {quantizer}_quantizer to ({kind}); only FP8 K and V translate"
                )
            if in_cache:
                kinds.setdefault(kind, f"{module}.{quantizer}_quantizer")
    if "off" in kinds and len(kinds) > 1:
        raise ValueError(f"it leaves out {kinds['off']}, but vLLM has one format for the whole KV cache")
    return max(kinds, default="off")


def _rules(formats: Mapping[Weight, str]) -> Iterator[Rule]:
    """Few rules: numbers in names become `*`, and `layers` tells apart the layers that differ."""
    families: dict[str, list[Weight]] = defaultdict(list)
    for weight in formats:
        if not weight.protected:
            families[re.sub(r"(?<=\.)\d+(?=\.)", "*", weight.module)].append(weight)
    for pattern, weights in families.items():
        layers: dict[int | None, set[str]] = defaultdict(set)
        for weight in weights:
            layers[weight.layer].add(formats[weight])
        used = set().union(*layers.values())
        for name in sorted(used - {KEEP}):
            rule: dict[str, Any] = {"match": [pattern], "component": weights[0].component, "format": name}
            if any(len(names) > 1 for names in layers.values()):
                rule["match"] = [weight.module for weight in weights if formats[weight] == name]
            elif len(used) > 1:
                rule["layers"] = sorted(layer or 0 for layer, names in layers.items() if name in names)
            yield Rule.model_validate(rule)
