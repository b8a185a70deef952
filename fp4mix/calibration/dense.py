"""Round the linear layers of one step. They take the same input, so they share its statistics."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from fp4mix.calibration.pieces import Matrices, decode_piece, round_matrices
from fp4mix.calibration.sides import Reference, RoundedModel
from fp4mix.calibration.statistics import Moments, Observations
from fp4mix.checkpoint.tensors import row_runs
from fp4mix.models.weights import Weight, finite_magnitude, fused_amaxes
from fp4mix.network.forward import LayerPass
from fp4mix.network.trace import Step
from fp4mix.quantize.covariance import (
    Covariance,
    fit_drift,
    regularise_covariance,
    regularise_importance,
    shifted,
)
from fp4mix.quantize.rounding import Piece
from fp4mix.recipes.plan import Entry

# Weights that a rank rounds at once.
_CPU_RUN, _GPU_RUN = 1 << 24, 1 << 27

# From a run of the source's rows and the number of its first, to the rows to round.
Refit = Callable[[Tensor, int], Tensor]


def observe_inputs(reference: Reference, module: str) -> Observations:
    """The module's inputs, before which the reference stands."""
    inputs = reference.stream.arrays["input"]
    seen = reference.observations(1, inputs.row_shape[0])
    for batch in reference.stream.batches:
        seen.add(0, inputs.read(*batch.span), reference.counts[slice(*batch.span)])
    seen.finish(reference.ranks, [module])
    return seen


@dataclass(frozen=True)
class InputGroup:
    """The matrices of the step at this place in the layer."""

    step: Step
    place: int
    reference: Reference
    seen: Observations

    @torch.no_grad()
    def round(self, model: RoundedModel) -> Iterator[Piece]:
        if not model.plan.rounding.needs_data:
            return
        # Matrices whose inputs the server rounds see other statistics than the rest.
        alike: dict[bool, list[Entry]] = defaultdict(list)
        for entry in model.quantized(self.step.weights):
            alike[bool(entry.format and entry.format.has_coarse_inputs)].append(entry)
        for entries in alike.values():
            yield from self._round_alike(model, entries)

    def _round_alike(self, model: RoundedModel, entries: Sequence[Entry]) -> Iterator[Piece]:
        reference = self.reference
        stats: Covariance | Tensor
        if model.position:
            model.position.run_to(self.place)
            model.set_input_scale((entry.weight for entry in entries), self.seen)
            stats, refit = _measure(self.step, entries[0].weight, model.position, reference)
        else:
            stats, refit = regularise_importance(self.seen.energy, self.seen.tokens), _unchanged
        amaxes = reference.ranks.from_leader(partial(_largest_magnitudes, entries, reference))
        for entry in entries:
            weight, matrix = entry.weight, None
            # Nothing runs after the head.
            if model.position and weight.layer is not None:
                matrix = torch.empty(weight.shape, device=reference.loader.device)
                model.position.layer.matrices[weight] = matrix
            for piece in self._round_matrix(entry, amaxes[weight], stats, refit):
                yield piece
                if matrix is not None:
                    rows = slice(piece.first_row, piece.first_row + piece.rows)
                    matrix[rows] = decode_piece(entry, piece, reference.loader.device)

    def _round_matrix(
        self, entry: Entry, amax: float, stats: Covariance | Tensor, refit: Refit
    ) -> Iterator[Piece]:
        """Each rank rounds some of the rows."""
        weight, loader, ranks = entry.weight, self.reference.loader, self.reference.ranks
        amaxes = torch.tensor([amax], device=loader.device)

        def round_runs(runs: Sequence[tuple[int, int]]) -> list[Piece]:
            pieces = []
            for start, stop in runs:
                rows = loader.rows(weight, start, stop)
                targets = refit(rows, start)
                pieces += round_matrices(
                    Matrices([entry], start, rows[None], targets[None], amaxes, self.seen.probes), stats
                )
            return pieces

        share = math.ceil(weight.rows / ranks.count) * weight.columns
        size = min(share, _CPU_RUN if loader.device.type == "cpu" else _GPU_RUN)
        assert entry.format
        runs = row_runs(weight.rows, weight.columns, size, entry.format.block_rows)
        for first in range(0, len(runs), ranks.count):
            for pieces in ranks.from_all(partial(round_runs, ranks.mine(runs[first : first + ranks.count]))):
                yield from pieces


def _unchanged(rows: Tensor, first_row: int) -> Tensor:
    return rows


def _measure(
    step: Step, weight: Weight, position: LayerPass, reference: Reference
) -> tuple[Covariance, Refit]:
    """The statistics of the inputs in the model as rounded so far, and the refit that they call for."""
    stream, exact = position.stream, reference.stream.arrays
    key = step.output.key if step.output else ""
    # A matrix that adds to the residual stream can undo that stream's drift. Others undo their inputs' drift.
    gain = key in reference.gains
    # The rows of a tied head are the embeddings as well, which have no drift to undo.
    is_tied = weight.name == reference.loader.model.embeddings
    drift_columns = 0 if is_tied else weight.rows if gain else weight.columns
    moments = Moments(1, weight.columns, drift_columns, reference.loader.device)
    for batch in stream.batches:
        rows = position.layer.tap(weight, stream.arrays["input"].read(*batch.span))
        drift = None if is_tied else exact["input"].read(*batch.span) - rows
        behind = reference.behind(stream, key, methodcaller("read", *batch.span))
        if behind is not None and drift is not None:
            drift = behind.addmm_(drift, reference.loader.held(weight).T)
        moments.add(0, rows, drift, reference.counts[slice(*batch.span)])
    moments.finish(reference.ranks)
    fitted = fit_drift(moments.covariance, moments.cross, moments.tokens)[0]

    def refit(rows: Tensor, first_row: int) -> Tensor:
        return shifted(rows, fitted[first_row : first_row + len(rows)] if gain else rows @ fitted)

    stats = regularise_covariance(moments.covariance, moments.tokens * reference.token_worth)
    return stats, _unchanged if is_tied else refit


def _largest_magnitudes(entries: Sequence[Entry], reference: Reference) -> dict[Weight, float]:
    def largest(entry: Entry) -> float:
        weight, read = entry.weight, reference.loader.model.read
        is_needed = entry.format and entry.format.has_global_scale
        runs = row_runs(weight.rows, weight.columns, _CPU_RUN) if is_needed else []
        return max((finite_magnitude(weight, read(weight, *run)) for run in runs), default=0.0)

    return fused_amaxes({entry.weight: largest(entry) for entry in entries})
