"""What a finished stage leaves besides its weights: static scales, and its part of the report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fp4mix.calibration.findings import Findings
from fp4mix.errors import Fp4mixError
from fp4mix.export.job import Job
from fp4mix.inputs.records import Record
from fp4mix.output.report import ActivationRange, ExpertTokens, MatrixError
from fp4mix.quantize.grids import E4M3_MAX, scale_for
from fp4mix.quantize.rounding import Piece
from fp4mix.recipes.plan import INPUT_SCALE, Entry, Plan, Stage, measures_inputs


class StageRecord(Record):
    """A finished stage and its part of the report. The file's presence marks the stage as done."""

    inputs: dict[str, str]
    # The commit of a Hub source.
    revision: str | None
    matrices: list[MatrixError]
    experts: list[ExpertTokens]
    activations: list[ActivationRange]


def static_scales(plan: Plan, stage: Stage, findings: Findings) -> dict[str, np.ndarray]:
    """The stage's input, key and value scales, by their tensors' names."""
    scales = {name: scale_for(amax, E4M3_MAX) for name, amax in _cache_amaxes(plan, stage, findings).items()}
    for entry in stage.entries:
        if INPUT_SCALE not in entry.outputs:
            continue
        if inputs := findings.inputs.get(entry.weight.name):
            scales[entry.outputs[INPUT_SCALE].name] = plan.input_scale(entry, inputs.amax, inputs.quiet)
        elif not measures_inputs(entry, plan.recipe):
            scales[entry.outputs[INPUT_SCALE].name] = plan.input_scale(entry)
    planned = [entry.outputs[INPUT_SCALE] for entry in stage.entries if INPUT_SCALE in entry.outputs]
    for spec in (*planned, *plan.cache_scales_of(stage)):
        if spec.name not in scales:
            raise Fp4mixError(
                f"Calibration never ran the module of {spec.name}, so the scale is unknown. "
                "Keep that module as bf16."
            )
    return scales


def record_stage(
    job: Job, stage: Stage, pieces: Mapping[str, list[Piece]], findings: Findings
) -> StageRecord:
    """`pieces` are those that were written, by weight name."""
    for entry in stage.entries:
        if sum(piece.rows for piece in pieces[entry.weight.name]) != entry.weight.rows:
            raise Fp4mixError(f"{entry.weight.name} was not written whole. This is a bug in fp4mix.")
    routed = findings.routed_tokens
    return StageRecord(
        inputs=dict(job.inputs),
        revision=job.source.revision,
        matrices=[_matrix_error(entry, pieces[entry.weight.name]) for entry in stage.entries if entry.format],
        experts=[ExpertTokens(layer=stage.layer, tokens=routed)]
        if stage.layer is not None and routed
        else [],
        activations=_activation_ranges(job.plan, stage, findings),
    )


def _cache_amaxes(plan: Plan, stage: Stage, findings: Findings) -> dict[str, float]:
    return dict(zip((spec.name for spec in plan.cache_scales_of(stage)), findings.cache_amaxes, strict=False))


def _activation_ranges(plan: Plan, stage: Stage, findings: Findings) -> list[ActivationRange]:
    ranges: dict[str, tuple[str, float]] = {}
    for entry, inputs in findings.of_quantized(plan):
        weight = entry.weight
        ranges[weight.label] = max((weight.component, inputs.amax), ranges.get(weight.label, ("", 0.0)))
    ranges |= {name: ("kv_cache", amax) for name, amax in _cache_amaxes(plan, stage, findings).items()}
    return [
        ActivationRange(name=name, layer=stage.layer, component=component, amax=amax)
        for name, (component, amax) in ranges.items()
    ]


def _matrix_error(entry: Entry, pieces: Sequence[Piece]) -> MatrixError:
    weight = entry.weight
    return MatrixError(
        name=weight.module,
        layer=weight.layer,
        component=weight.component,
        format=entry.format_name,
        bits=round(8 * entry.size / weight.parameters, 4),
        weight_error=_relative([piece.weight_error for piece in pieces]),
        output_error=_relative([piece.output_error for piece in pieces]),
    )


def _relative(sums: Sequence[tuple[float, float] | None]) -> float | None:
    known = [pair for pair in sums if pair]
    if len(known) < len(sums):
        return None
    # Summed exactly, so that the order in which threads finish leaves no trace.
    error, energy = (math.fsum(pair[place] for pair in known) for place in (0, 1))
    return float(f"{math.sqrt(max(error, 0) / energy):.5g}") if energy > 0 else 0.0
