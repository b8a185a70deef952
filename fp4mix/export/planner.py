"""From options to a target with its plan."""

from __future__ import annotations

from dataclasses import replace

from fp4mix.checkpoint.gguf_source import GgufCheckpoint
from fp4mix.errors import InputError
from fp4mix.export.options import PlanOptions
from fp4mix.export.targets.base import Target
from fp4mix.export.targets.gguf.target import GgufTarget
from fp4mix.export.targets.sized import make_budget_target
from fp4mix.export.targets.vllm import VllmTarget
from fp4mix.models.gguf import gguf_architecture
from fp4mix.models.model import Model
from fp4mix.quantize.rounding import ROUNDINGS
from fp4mix.recipes.gguf_planning import plan_gguf
from fp4mix.recipes.loading import load_recipe
from fp4mix.recipes.planning import plan_vllm
from fp4mix.recipes.schema import Recipe


def resolve_recipe(model: Model, options: PlanOptions) -> Recipe:
    """The recipe with the flags laid over it."""
    recipe = load_recipe(options.recipe or model.family.default_recipe, model)
    if options.target_size and not options.recipe:
        recipe = recipe.model_copy(update={"name": "size-budget", "rules": ()})
    flags = {"data": options.calib, "samples": options.samples, "seq_len": options.seq_len}
    given = {key: value for key, value in flags.items() if value is not None}
    asked = options.rounding or (recipe.rounding if options.recipe else None)
    best = "search" if model.cannot_run else recipe.rounding or "gptq"
    return recipe.model_copy(
        update={
            "rounding": asked or best,
            "calibration": recipe.calibration.model_copy(update=given),
            "target_size": options.target_size or recipe.target_size,
        }
    )


def make_target(model: Model, recipe: Recipe, options: PlanOptions) -> Target:
    if recipe.target == "gguf":
        return make_gguf_target(model, recipe, options)
    if isinstance(model.checkpoint, GgufCheckpoint):
        raise InputError(
            f"The recipe {recipe.name} is for vLLM, and a GGUF source gives GGUF files only. Pass a GGUF "
            "recipe, such as gguf-nvfp4, or the model's Hugging Face folder."
        )
    if options.imatrix or options.save_imatrix:
        flag = "--imatrix" if options.imatrix else "--save-imatrix"
        raise InputError(
            f"{flag} is for GGUF recipes. Leave it out, or pass such a recipe: `fp4mix recipes`."
        )
    if recipe.target_size:
        return make_budget_target(model, recipe, recipe.target_size, options.shard_size)
    plan = plan_vllm(model, recipe)
    notes = list(plan.notes)
    if model.cannot_run and plan.calibrated:
        raise InputError(
            f"This export needs calibration, and {model.cannot_run}. Pass --rounding search with a recipe "
            "that uses only nvfp4-w4a16, fp8-dynamic or fp8-block and leaves the KV cache alone."
        )
    if model.cannot_run:
        notes.append(
            f"The weights are rounded without data ({plan.rounding.name}), since {model.cannot_run}."
        )
    if not plan.calibrated and (options.calib or options.samples or options.seq_len):
        notes.append(
            f"No calibration data is used: `{plan.rounding.name}` rounding and these formats need none."
        )
    return VllmTarget(replace(plan, notes=tuple(notes)), options.shard_size)


_DATA_FREE = [name for name, rounding in ROUNDINGS.items() if not rounding.needs_data]


def make_gguf_target(model: Model, recipe: Recipe, options: PlanOptions) -> GgufTarget:
    gguf_architecture(model)
    if recipe.target_size:
        raise InputError("A target size is for vLLM recipes. For GGUF, choose the preset by `fp4mix plan`.")
    asks_for_data = options.calib or options.samples or options.seq_len
    rounding, notes = recipe.rounding, []
    if "shard_size" in options.model_fields_set:
        notes.append("A GGUF export is one file, so the shard size is not used.")
    if options.imatrix:
        if asks_for_data or options.rounding not in (None, "weighted"):
            raise InputError(
                "--imatrix takes the place of calibration data, and allows `weighted` rounding alone. Leave "
                "out either it, or --calib, --samples, --seq-len and --rounding."
            )
        rounding = "weighted"
    elif model.cannot_run and options.rounding not in _DATA_FREE:
        if asks_for_data or options.rounding:
            raise InputError(
                f"This export needs calibration, and {model.cannot_run}. Pass --imatrix with a file from "
                "llama-imatrix, or --rounding search."
            )
        rounding = rounding if rounding in _DATA_FREE else "search"
        notes.append(f"The weights are rounded without data ({rounding}). --imatrix gives a better file.")
    elif rounding in _DATA_FREE and asks_for_data:
        notes.append(f"No calibration data is used: `{rounding}` rounding needs none.")
    calibrated = rounding not in _DATA_FREE and not options.imatrix
    plan = plan_gguf(model, recipe.model_copy(update={"rounding": rounding}), calibrated)
    if options.save_imatrix and not plan.calibrated:
        raise InputError(
            "--save-imatrix saves what calibration measures, and this export runs none. Leave it out, or "
            "round a Hugging Face model with `weighted` or `gptq`."
        )
    imatrix = options.imatrix.expanduser() if options.imatrix else None
    return GgufTarget(replace(plan, notes=(*plan.notes, *notes)), imatrix, options.save_imatrix)
