"""Calibrate the linear layers of one step. They take the same input, so they share its statistics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fp4mix.calibration.results import Piece
from fp4mix.calibration.rounding import Matrices, decode_piece, round_matrices
from fp4mix.calibration.statistics import Moments, Observations
from fp4mix.calibration.tracks import Track, Workbench
from fp4mix.checkpoint.tensors import row_runs
from fp4mix.models.weights import finite_magnitude
from fp4mix.network.layers import Step
from fp4mix.network.stream import Stream
from fp4mix.quantize.covariance import Feedback, fit_drift, prepare_feedback, prepare_importance, shifted
from fp4mix.recipes.plan import Entry

# Weights that a rank rounds at once.
_CPU_RUN, _GPU_RUN = 1 << 24, 1 << 27

# From a run of the source's rows and the number of its first, to the rows to round.
Refit = Callable[[Tensor, int], Tensor]


def calibrate_dense(
    step: Step, tracks: Sequence[Track], own_steps: Mapping[Track, Step], bench: Workbench
) -> None:
    """The streams stand just before the step. Each of `own_steps` gets its track's rounded weights."""
    names = list(step.linears or ())
    seen = observe(step.reads, names[0].removesuffix(".weight"), bench)
    for track in tracks:
        with track.guard():
            entries = track.quantized(names)
            for entry in entries:
                track.sink.saw_inputs(entry.weight.name, seen.inputs(0))
            if track.rounds:
                _round_step(step, own_steps.get(track), entries, track, seen, bench)


def observe(key: str, module: str, bench: Workbench) -> Observations:
    """The module's inputs, which the reference holds under `key`."""
    inputs = bench.reference.arrays[key]
    seen = Observations(1, inputs.row_shape[0], bench.loader.device)
    for batch in bench.reference.batches:
        seen.add(0, inputs.read(*batch.span), bench.counts[slice(*batch.span)])
    seen.finish(bench.ranks, [module])
    return seen


def _round_step(
    step: Step,
    own_step: Step | None,
    entries: list[Entry],
    track: Track,
    seen: Observations,
    bench: Workbench,
) -> None:
    guide: Feedback | Tensor
    if track.stream:
        guide, refit = _measure(step, entries[0], track.stream, bench)
    else:
        guide, refit = prepare_importance(seen.energy, seen.tokens), _unchanged
    device, ranks = bench.loader.device, bench.ranks
    amaxes = bench.ranks.from_leader(partial(_fused_amaxes, entries, bench))

    def round_runs(entry: Entry, runs: Sequence[tuple[int, int]]) -> list[Piece]:
        amax = torch.tensor([amaxes[entry.weight.fused or entry.weight.name]], device=device)
        pieces = []
        for start, stop in runs:
            rows = bench.loader.rows(entry.weight, start, stop)
            matrices = Matrices([entry], start, rows[None], refit(rows, start)[None], amax, seen.probes)
            pieces += round_matrices(matrices, guide)
        return pieces

    for entry in entries:
        weight = entry.weight
        linear = (own_step.linears or {})[weight.name] if own_step else None
        if linear is not None:
            # The old tensor is the reference's too.
            linear.weight = nn.Parameter(torch.empty_like(linear.weight), requires_grad=False)
        share = math.ceil(weight.rows / ranks.count) * weight.columns
        runs = row_runs(
            weight.rows, weight.columns, min(share, _CPU_RUN if device.type == "cpu" else _GPU_RUN)
        )
        for first in range(0, len(runs), ranks.count):
            for pieces in ranks.from_all(
                partial(round_runs, entry, ranks.mine(runs[first : first + ranks.count]))
            ):
                for piece in pieces:
                    track.sink.put(piece)
                    if linear is not None:
                        rows = slice(piece.first_row, piece.first_row + piece.rows)
                        linear.weight[rows] = decode_piece(entry, piece, device)


def _unchanged(rows: Tensor, first_row: int) -> Tensor:
    return rows


def _measure(step: Step, entry: Entry, stream: Stream, bench: Workbench) -> tuple[Feedback, Refit]:
    """The statistics of the inputs in the model as rounded so far, and the refit that they call for."""
    weight, reference = entry.weight, bench.reference
    linear = (step.linears or {})[weight.name]
    # A matrix that adds to the residual stream can undo that stream's drift. Others undo their inputs' drift.
    gain = step.residual_gain if linear is not None else None
    # The rows of a tied head are the embeddings as well, which have no drift to undo.
    is_tied = weight.name == bench.loader.model.embeddings
    drift_columns = 0 if is_tied else weight.rows if gain else weight.columns
    moments = Moments(1, weight.columns, drift_columns, bench.loader.device)
    for batch in stream.batches:
        rows = stream.arrays[step.reads].read(*batch.span)
        drift = None if is_tied else reference.arrays[step.reads].read(*batch.span) - rows
        if gain and linear is not None and drift is not None:
            behind = reference.arrays["hidden"].read(*batch.span) - stream.arrays["hidden"].read(*batch.span)
            drift = torch.addmm(behind, drift, linear.weight.T, beta=1 / gain)
        moments.add(0, rows, drift, bench.counts[slice(*batch.span)])
    moments.finish(bench.ranks)
    fitted = fit_drift(moments.covariance, moments.cross, moments.tokens)[0]

    def refit(rows: Tensor, first_row: int) -> Tensor:
        return shifted(rows, fitted[first_row : first_row + len(rows)] if gain else rows @ fitted)

    feedback = prepare_feedback(moments.covariance, moments.tokens * bench.token_worth)
    return feedback, _unchanged if is_tied else refit


def _fused_amaxes(entries: Sequence[Entry], bench: Workbench) -> dict[str, float]:
    amaxes: dict[str, float] = {}
    for entry in entries:
        weight = entry.weight
        key = weight.fused or weight.name
        amaxes.setdefault(key, 0.0)
        if entry.format and entry.format.has_global_scale:
            for run in row_runs(weight.rows, weight.columns, _CPU_RUN):
                amaxes[key] = max(
                    amaxes[key], finite_magnitude(weight, bench.loader.model.read(weight, *run))
                )
    return amaxes
