"""`plan_export`: what an export would write, from the headers alone."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fp4mix.export.options import PlanOptions
from fp4mix.export.planner import make_target, resolve_recipe
from fp4mix.export.resources import estimate_needs
from fp4mix.models.model import Model
from fp4mix.models.source import open_source


@dataclass(frozen=True)
class ComponentPlan:
    component: str
    format: str
    tensors: int
    parameters: int
    source_bytes: int
    output_bytes: int
    bits_per_weight: float | None


@dataclass(frozen=True)
class PlanResult:
    source: str
    family: str
    recipe: str
    target: str
    rounding: str
    calibrated: bool
    # Tensor data only.
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    components: list[ComponentPlan]
    # The sizes at which vLLM will load it.
    tensor_parallel: list[int]
    # Estimates for one process on a CPU. The disk is beside the output, and leaves out downloads.
    peak_memory_bytes: int
    disk_bytes: int
    download_bytes: int
    warnings: list[str]


def plan_export(source: str | Path, **options: object) -> PlanResult:
    """Plan the export of a folder or a Hub id. No weight is read or downloaded.

    `options` are the flags of `fp4mix plan`.
    """
    checked = PlanOptions.of(source=source, **options)
    with TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards") if checked.stream_download else None
        model = open_source(checked.source, checked.revision, shards)
        with closing(model.checkpoint.store):
            return _describe(model, checked)


def _describe(model: Model, checked: PlanOptions) -> PlanResult:
    target = make_target(model, resolve_recipe(model, checked), checked)
    plan = target.plan
    lengths = []
    if plan.calibrated:
        from fp4mix.calibration.data.samples import sample_lengths

        lengths = sample_lengths(plan.recipe.calibration, model.checkpoint.store, model.checkpoint.config)
    needs = estimate_needs(target, sum(lengths), longest=max(lengths, default=None))
    downloads = model.checkpoint.store.download_room(model.checkpoint.shards)
    return PlanResult(
        source=model.checkpoint.store.label,
        family=model.family.name,
        recipe=plan.recipe.name,
        target=plan.recipe.target,
        rounding=plan.rounding.name,
        calibrated=plan.calibrated,
        source_bytes=model.checkpoint.tensor_bytes,
        output_bytes=plan.output_bytes,
        bits_per_weight=plan.bits_per_weight,
        components=[ComponentPlan(**vars(row), bits_per_weight=row.bits_per_weight) for row in plan.rows],
        tensor_parallel=list(plan.tensor_parallel),
        peak_memory_bytes=needs.memory,
        disk_bytes=needs.disk,
        download_bytes=downloads[1] if downloads else 0,
        warnings=[*target.notes, *target.obstacles()],
    )
