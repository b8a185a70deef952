"""From options to a GGUF target: where the importances come from decides how the weights are rounded."""

from __future__ import annotations

from dataclasses import replace

from fp4mix.errors import InputError
from fp4mix.export.options import PlanOptions
from fp4mix.export.targets.gguf.target import GgufTarget
from fp4mix.models.gguf import gguf_architecture
from fp4mix.models.model import Model
from fp4mix.recipes.gguf_planning import plan_gguf
from fp4mix.recipes.schema import Recipe

_DATA_FREE = ("max", "search")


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
