"""Everything in an export besides its weights: side files, configs, manifest, report and card."""

from __future__ import annotations

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fp4mix.export.job import Job
from fp4mix.export.source_state import check_source_unchanged
from fp4mix.export.stage_record import StageRecord
from fp4mix.export.workspace import Workspace
from fp4mix.output.card import write_card
from fp4mix.output.manifest import (
    CalibrationRecord,
    ComponentRecord,
    DataRecord,
    FileRecord,
    Manifest,
    Variant,
    record_file,
    tool_versions,
    write_manifest,
)
from fp4mix.output.report import Report, VariantReport, write_report
from fp4mix.recipes.plan import measures_inputs

# Below this an expert is rounded mostly on its layer's statistics.
FEW_TOKENS = 128


def complete_folder(
    job: Job, workspace: Workspace, hashes: Mapping[str, str], stages: Sequence[StageRecord]
) -> list[str]:
    """Returns the export's warnings."""
    folder, plan = workspace.files, job.plan
    try:
        side_files = _copy_side_files(job, folder)
    finally:
        # That was the last read of the source.
        check_source_unchanged(job)
    files = {
        layout.name: FileRecord(size=layout.size, sha256=hashes[layout.name])
        for layout in job.target.layouts()
    }
    files |= {name: record_file(folder / name) for name in job.target.finish(folder, workspace.kept)}
    write_manifest(
        folder, Manifest(source=job.source, variants=[_variant(job, files)], side_files=side_files)
    )
    warnings = [*job.warnings, *_starved_experts(job, stages)]
    report = VariantReport(
        name=job.target.variant,
        recipe=plan.recipe.name,
        tensor_bytes=plan.output_bytes,
        bits_per_weight=plan.bits_per_weight,
        warnings=warnings,
        experts=[layer for stage in stages for layer in stage.experts],
        activations=[seen for stage in stages for seen in stage.activations],
        matrices=[matrix for stage in stages for matrix in stage.matrices],
    )
    write_report(folder, Report(source=job.source.name, variants=[report]))
    write_card(folder)
    return warnings


def _copy_side_files(job: Job, folder: Path) -> dict[str, FileRecord]:
    records = {}
    for name, original in sorted(job.target.side_files().items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(job.plan.model.checkpoint.store.path(original), folder / name)
        records[name] = record_file(folder / name)
    return records


def _variant(job: Job, files: dict[str, FileRecord]) -> Variant:
    recipe, samples = job.plan.recipe, job.samples
    calibration = None
    if samples:
        calibration = CalibrationRecord(
            data=recipe.calibration.label,
            samples=len(samples),
            seq_len=max(len(sample.input_ids) for sample in samples),
            tokens=samples.tokens,
            sha256=samples.digest,
            sources=_data_records(job) if len(samples.sources) > 1 else [],
        )
    return Variant(
        name=job.target.variant,
        target=recipe.target,
        recipe=recipe.published(),
        options=job.target.settings,
        calibration=calibration,
        fingerprint=job.fingerprint,
        tools=tool_versions(["numba", *job.target.tools, *(["torch", "transformers"] if samples else [])]),
        components=[
            ComponentRecord(
                component=row.component,
                format=row.format,
                tensors=row.tensors,
                parameters=row.parameters,
                bytes=row.output_bytes,
            )
            for row in job.plan.rows
        ],
        files=files,
    )


def _data_records(job: Job) -> list[DataRecord]:
    return [DataRecord(**vars(source)) for source in job.samples.sources] if job.samples else []


def _starved_experts(job: Job, stages: Sequence[StageRecord]) -> list[str]:
    plan = job.plan
    depends_on_data = {
        entry.weight.layer
        for entry in plan.entries.values()
        if entry.weight.expert is not None
        and entry.format
        and (measures_inputs(entry, plan.recipe) or plan.rounding.needs_data)
    }
    layers = [layer for stage in stages for layer in stage.experts if layer.layer in depends_on_data]
    counts = [count for layer in layers for count in layer.tokens]
    few = sorted(count for count in counts if count < FEW_TOKENS)
    if not (few and job.samples):
        return []
    # Enough for the median starved expert, within reason for those that saw nothing.
    factor = min(16, math.ceil(FEW_TOKENS / max(1, few[len(few) // 2])))
    needed = len(job.samples) * factor
    more = (
        f"--samples {needed}" if needed > plan.recipe.calibration.samples else f"at least {needed:,} samples"
    )
    return [
        f"{len(few):,} of {len(counts):,} experts saw fewer than {FEW_TOKENS} tokens, and "
        f"{few.count(0):,} saw none. They gain little from calibration. For better ones, pass "
        f"--calib with more varied text, and {more}."
    ]


@dataclass(frozen=True)
class ExportResult:
    output: Path
    recipe: str
    # The variant's name in the manifest.
    variant: str
    rounding: str
    # Tensor data only.
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    calibration_tokens: int
    calibration_sources: list[DataRecord]
    seconds: float
    warnings: list[str]
    serve_command: str


def describe_export(job: Job, warnings: list[str], seconds: float) -> ExportResult:
    return ExportResult(
        output=job.output,
        recipe=job.plan.recipe.name,
        variant=job.target.variant,
        rounding=job.plan.rounding.name,
        source_bytes=job.source.tensor_bytes,
        output_bytes=job.plan.output_bytes,
        bits_per_weight=job.plan.bits_per_weight,
        calibration_tokens=job.samples.tokens if job.samples else 0,
        calibration_sources=_data_records(job),
        seconds=seconds,
        warnings=warnings,
        serve_command=job.target.serve_command(job.output),
    )
