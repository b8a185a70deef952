"""What a finished export reports."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fp4mix.export.job import Job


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
    seconds: float
    warnings: list[str]
    serve_command: str


def describe_export(job: Job, warnings: list[str], seconds: float) -> ExportResult:
    return ExportResult(
        output=job.output,
        recipe=job.plan.recipe.name,
        variant=job.target.variant,
        rounding=job.plan.rounding,
        source_bytes=job.source.tensor_bytes,
        output_bytes=job.plan.output_bytes,
        bits_per_weight=job.plan.bits_per_weight,
        calibration_tokens=job.samples.tokens if job.samples else 0,
        seconds=seconds,
        warnings=warnings,
        serve_command=job.target.serve_command(job.output),
    )
