"""Round matrices on the statistics of their inputs, and measure the error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4mix.quantize.covariance import Covariance
from fp4mix.quantize.formats.base import Format, Parts
from fp4mix.quantize.formats.vllm import VllmFormat
from fp4mix.quantize.gptq import round_with_feedback
from fp4mix.quantize.rounding import ROUNDINGS, Piece, round_rows
from fp4mix.recipes.plan import Entry


@dataclass(frozen=True)
class Matrices:
    """The same run of rows of several weights that have one shape and format."""

    entries: Sequence[Entry]
    first_row: int
    # [batch, rows, columns]: the source's rows, and those to round, which differ where they were refitted.
    source: Tensor
    targets: Tensor
    # [batch]: the largest magnitude in each whole matrix and its fused partners.
    amaxes: Tensor
    # For each, some inputs to measure the output error on.
    probes: Sequence[Tensor]


def round_matrices(matrices: Matrices, stats: Covariance | Tensor) -> list[Piece]:
    """With error feedback under a covariance, or with a scale search under importances [batch, columns]."""
    number_format = matrices.entries[0].format
    assert number_format
    if isinstance(stats, Covariance):
        results = round_with_feedback(number_format, matrices.targets, matrices.amaxes, stats)
    else:
        each = zip(matrices.targets, matrices.amaxes.tolist(), stats.cpu().numpy(), strict=True)
        results = [
            round_rows(number_format, rows, amax, ROUNDINGS["weighted"], importance, str(rows.device))
            for rows, amax, importance in each
        ]
    pieces = []
    for entry, parts, source, target, probe in zip(
        matrices.entries, results, matrices.source, matrices.targets, matrices.probes, strict=True
    ):
        rounded = _decode(number_format, parts, source.device)
        weight_error = _energy(rounded - source), _energy(source)
        output_error = (
            (_energy((rounded - target) @ probe.T), _energy(target @ probe.T)) if len(probe) else None
        )
        pieces.append(
            Piece(entry.weight.name, matrices.first_row, len(source), parts, weight_error, output_error)
        )
    return pieces


def decode_piece(entry: Entry, piece: Piece, device: torch.device) -> Tensor:
    assert entry.format
    return _decode(entry.format, piece.parts, device)


def _decode(number_format: Format, parts: Parts, device: torch.device) -> Tensor:
    if device.type == "cuda" and isinstance(number_format, VllmFormat):
        from fp4mix.quantize.formats.on_gpu import decode_on

        return decode_on(device, number_format, parts)
    return torch.from_numpy(number_format.decode(parts)).to(device)


def _energy(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix, dim=1).double().square().sum())
