"""Mixed-precision checkpoints for vLLM and llama.cpp. The names here are the whole public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fp4mix.errors import Fp4mixError, InputError

if TYPE_CHECKING:
    from fp4mix.batch.run import run_batch
    from fp4mix.evaluation.run import evaluate_checkpoint
    from fp4mix.export.plan import plan_export
    from fp4mix.export.run import export_model
    from fp4mix.recipes.loading import list_recipes
    from fp4mix.upload.run import upload_checkpoint
    from fp4mix.verify.run import verify_checkpoint

__all__ = [
    "Fp4mixError",
    "InputError",
    "evaluate_checkpoint",
    "export_model",
    "list_recipes",
    "plan_export",
    "run_batch",
    "upload_checkpoint",
    "verify_checkpoint",
]

# Imported on first use, so that each command pays only for its own.
_HOMES = {
    "evaluate_checkpoint": "evaluation.run",
    "export_model": "export.run",
    "list_recipes": "recipes.loading",
    "plan_export": "export.plan",
    "run_batch": "batch.run",
    "upload_checkpoint": "upload.run",
    "verify_checkpoint": "verify.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fp4mix' has no attribute {name!r}")
    from fp4mix.inputs.arguments import with_checked_arguments

    function = getattr(importlib.import_module(f"fp4mix.{_HOMES[name]}"), name)
    return globals().setdefault(name, with_checked_arguments(function))
