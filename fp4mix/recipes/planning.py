"""Plan a checkpoint for vLLM, refusing from the headers whatever it could not load."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from fp4mix.checkpoint.fp8 import Fp8Checkpoint
from fp4mix.checkpoint.tensors import DTYPES, TensorSpec
from fp4mix.errors import InputError
from fp4mix.models.config import splits_over
from fp4mix.models.families.base import Family
from fp4mix.models.families.declared import UNKNOWN
from fp4mix.models.model import Model
from fp4mix.models.quantized import stored_parts
from fp4mix.models.shapes import misfits
from fp4mix.models.weights import Weight
from fp4mix.quantize.formats.base import Format
from fp4mix.quantize.formats.fp8 import FP8_BLOCK, Fp8Block
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.rounding import ROUNDINGS
from fp4mix.recipes.matching import match_rules
from fp4mix.recipes.plan import Entry, Plan, measures_inputs
from fp4mix.recipes.schema import KEEP, Recipe

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)
# Marlin, which runs NVFP4 experts, pads their inner width and asserts this of the outer one.
_EXPERT_WIDTH_MULTIPLE = 64


def plan_vllm(model: Model, recipe: Recipe) -> Plan:
    matches = match_rules(model.weights.values(), recipe, model.layer_count)
    if not matches.formats:
        raise InputError(
            f"The recipe {recipe.name} quantizes nothing in {model.checkpoint.store.label}, and vLLM refuses "
            "such a checkpoint. Add a rule with a format other than bf16."
        )
    _check_groups(model.weights.values(), matches.formats)
    entries = {
        name: plan_entry(
            model, weight, VLLM_FORMATS[matches.formats[name]] if name in matches.formats else None
        )
        for name, weight in model.weights.items()
    }
    quantized = [entry for entry in entries.values() if entry.format]
    for entry in quantized:
        _check_fit(entry, model.family, recipe)
    if faults := misfits(model):
        raise InputError(f"{faults[0]} Take the config and the weights from one version of the model.")
    kv_scales = _kv_scales(model) if recipe.kv_cache == "fp8" else {}
    static = any(measures_inputs(entry, recipe) for entry in quantized)
    return Plan(
        model,
        recipe,
        entries,
        calibrated=static or bool(kv_scales) or ROUNDINGS[recipe.rounding or "gptq"].needs_data,
        kv_scales=kv_scales,
        tensor_parallel=_tensor_parallel_sizes(model, entries.values()),
        notes=(*matches.notes, *_assumptions(model, recipe, quantized)),
    )


def _assumptions(model: Model, recipe: Recipe, quantized: Collection[Entry]) -> Iterator[str]:
    if model.family is UNKNOWN:
        weights = (entry.weight for entry in quantized)
        joined = {weight.fused.rpartition(".")[2] for weight in weights if weight.fused != weight.module}
        yield (
            f"fp4mix has no facts from vLLM on model_type {model.text_config.get('model_type')!r}. It "
            "assumes that vLLM takes these modules quantized, under the checkpoint's names and with "
            "experts one by one, and fuses "
            + (f"only {' and '.join(sorted(joined))}." if joined else "none of them.")
        )
    used = {entry.format_name for entry in quantized}
    for name in () if recipe.target_size else sorted((recipe.input_scales or {}).keys() - used):
        yield f"`input_scales` has a setting for {name}, which no module of this model gets."
    attending = {weight.layer for weight in model.weights.values() if weight.component == "attention"}
    if recipe.kv_cache == "fp8" and attending - model.cached_attention.keys():
        yield (
            "The FP8 KV cache has the scale 1.0 where attention is latent or lacks k_proj and o_proj: vLLM "
            "is not known to load scales there. `eval` leaves that cache unquantized."
        )


def plan_entry(model: Model, weight: Weight, number_format: Format | None) -> Entry:
    if number_format is None:
        # Experts that are kept stay in their stacked tensor.
        size = weight.parameters * DTYPES[weight.dtype].itemsize
        return Entry(
            weight, None, {"weight": model.checkpoint.tensors[weight.tensor]}, size, weight.first_row
        )
    parts = stored_parts(number_format, weight.shape, weight.expert is not None)
    source = model.checkpoint
    has_blocks = isinstance(source, Fp8Checkpoint) and source.has_blocks(weight.tensor, FP8_BLOCK)
    is_carried = has_blocks and isinstance(number_format, Fp8Block) and not weight.turned
    size = sum(spec.size for spec in parts.values())
    return Entry(weight, number_format, _PartTensors(weight.module, parts), size, is_carried=is_carried)


class _PartTensors(Mapping[str, TensorSpec]):
    """Named on demand: Bolt has 84,000 of them, and its plan's table needs none."""

    def __init__(self, module: str, parts: Mapping[str, TensorSpec]) -> None:
        self._module, self._parts = module, parts

    def __getitem__(self, part: str) -> TensorSpec:
        spec = self._parts[part]
        return TensorSpec(f"{self._module}.{spec.name}", spec.dtype, spec.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def why_unfit(weight: Weight, number_format: Format) -> str | None:
    """Why vLLM could not load this matrix in this format."""
    if weight.columns % number_format.row_multiple:
        return f"its rows have {weight.columns} inputs, not a multiple of {number_format.row_multiple}"
    if isinstance(number_format, Fp8Block):
        return _why_unfit_for_blocks(weight)
    if weight.expert is None:
        return None
    if number_format.name == "fp8-dynamic":
        return "vLLM has that format for linear layers only, not for routed experts"
    outer = weight.columns if weight.split == "rows" else weight.rows
    if number_format.name.startswith("nvfp4") and outer % _EXPERT_WIDTH_MULTIPLE:
        return f"the experts take {outer} inputs, and vLLM needs a multiple of {_EXPERT_WIDTH_MULTIPLE}"
    return None


def _why_unfit_for_blocks(weight: Weight) -> str | None:
    if weight.component == "lm_head" or (weight.component == "mamba" and weight.split is None):
        return "vLLM's loader for it takes no block scales"
    is_gated = weight.module.endswith((".gate_up_proj", ".input_linear"))
    rows = weight.rows // 2 if is_gated else weight.rows
    if rows % FP8_BLOCK and (weight.leads or is_gated):
        return f"vLLM joins its {rows} rows to others, which takes a multiple of {FP8_BLOCK}"
    return None


def _check_fit(entry: Entry, family: Family, recipe: Recipe) -> None:
    if (
        isinstance(entry.format, Fp8Block)
        and family.reordered
        and re.search(family.reordered, entry.weight.module)
    ):
        raise InputError(
            f"{entry.weight.name} cannot be fp8-block: vLLM reorders its rows as it loads them. Give "
            "attention fp8-dynamic or bf16 in an earlier rule."
        )
    if entry.weight.component == "draft" and measures_inputs(entry, recipe):
        raise InputError(
            f"{entry.weight.name} cannot be {entry.format_name}: draft layers are outside the forward pass, "
            "so calibration finds no input scale for them. Give them nvfp4-w4a16 or fp8-block, or the "
            "format a `constant` under `input_scales`."
        )
    if entry.format and (reason := why_unfit(entry.weight, entry.format)):
        raise InputError(
            f"{entry.weight.name} cannot be {entry.format.name}: {reason}. "
            "Give it fp8 or bf16 in an earlier rule."
        )


def _check_groups(weights: Collection[Weight], formats: Mapping[str, str]) -> None:
    firsts: dict[str, Weight] = {}
    for weight in weights:
        if weight.protected:
            continue
        first = firsts.setdefault(weight.group, weight)
        if formats.get(first.name) != formats.get(weight.name):
            raise InputError(
                f"vLLM runs {weight.group} as one module, in one format, but the recipe gives "
                f"{formats.get(first.name, KEEP)} to {first.module} and {formats.get(weight.name, KEEP)} to "
                f"{weight.module}. Give the whole group one format."
            )


def _kv_scales(model: Model) -> dict[int, tuple[TensorSpec, TensorSpec]]:
    return {
        layer: (
            TensorSpec(f"{attention}.k_proj.k_scale", "F32", ()),
            TensorSpec(f"{attention}.v_proj.v_scale", "F32", ()),
        )
        for layer, attention in model.cached_attention.items()
    }


def _tensor_parallel_sizes(model: Model, entries: Collection[Entry]) -> tuple[int, ...]:
    # vLLM cuts the inputs of these matrices, and each piece must hold whole blocks.
    blocks = {
        entry.weight.columns // (entry.format.row_multiple if entry.format else 1)
        for entry in entries
        if entry.weight.split == "columns" and len(entry.weight.shape) == 2
    }
    # Where it cuts the outputs, they must too. Each GPU gets at least one whole key head.
    key_heads = model.text_config.get("num_key_value_heads")
    tall = {
        (entry.weight.rows, key_heads if entry.weight.module.endswith((".k_proj", ".v_proj")) else None)
        for entry in entries
        if entry.weight.split == "rows" and isinstance(entry.format, Fp8Block)
    }
    return tuple(
        gpus
        for gpus in _TENSOR_PARALLEL_SIZES
        if splits_over(model.text_config, gpus)
        and all(count % gpus == 0 for count in blocks)
        and (gpus == 1 or all(rows % (min(gpus, most or gpus) * FP8_BLOCK) == 0 for rows, most in tall))
    )
