"""Move weights a little before they are rounded, so that they undo part of the earlier layers' errors."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4mix.quantize.covariance import cholesky, typical_energy

# No row moves by more than this share of its length: adapters trained on the source have to keep working.
LARGEST_SHIFT = 0.08
# The ridge is that of a prior under which a matrix's inputs explain this share of the drift.
_EXPLAINED = 0.05
_LEAST_RIDGE = 0.1


def fit_drift(covariance: Tensor, cross: Tensor, tokens: Tensor) -> Tensor:
    """Ridge regression: maps [batch, drift columns, columns] that predict the drift from the inputs.

    `covariance` and `cross` are the means of x x^T and x drift^T over so many `tokens`.
    """
    ridges = _LEAST_RIDGE + covariance.shape[1] / (_EXPLAINED * tokens.clamp(min=1))
    ridges = ridges[:, None] * typical_energy(covariance.diagonal(dim1=1, dim2=2))
    maps = torch.zeros_like(cross.mT, memory_format=torch.contiguous_format)
    for index, ridge in enumerate(ridges):
        # Before the first rounded matrix there is no drift.
        if cross[index].any():
            damped = covariance[index].clone()
            damped.diagonal().add_(ridge)
            maps[index] = torch.cholesky_solve(cross[index], cholesky(damped)).T
    return maps


def shifted(weights: Tensor, shifts: Tensor) -> Tensor:
    """The sum, with each row's shift shortened to the limit."""
    limits = LARGEST_SHIFT * torch.linalg.vector_norm(weights, dim=-1, keepdim=True)
    lengths = torch.linalg.vector_norm(shifts, dim=-1, keepdim=True)
    return torch.addcmul(weights, shifts, torch.where(lengths > limits, limits / lengths, 1.0))
