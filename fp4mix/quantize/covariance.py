"""What the covariance of a matrix's inputs gives: factors that are safe to trust, and a refit."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

# However many tokens there are, the text that the model will meet differs from the calibration text.
_LEAST_SHRINKAGE = 0.05
_LEAST_DAMPING = 0.05
_DAMPING_IN_DOUBT = 1.5
# The belief that all inputs are equally loud counts as this many tokens.
_EVEN_TOKENS = 32
# Added in turn to a diagonal of ones until the factorisation succeeds.
_RESCUES = (0.0, 1e-4, 1e-2, 1.0)


@dataclass(frozen=True)
class Factors:
    """The covariance, with rows and columns in `order`, as lower.T @ diag(pivots) @ lower.

    The output error of a row of weight errors e is then the sum of pivots * (lower @ e)**2. Term j has only
    the errors up to column j, so rounding the columns in turn can make each term small.
    """

    # [batch, columns]
    order: Tensor
    # [batch, columns, columns], with ones on the diagonal.
    lower: Tensor
    # [batch, columns]
    pivots: Tensor


@dataclass(frozen=True)
class Covariance:
    """Regularised input covariances [batch, columns, columns]. Matrices with one input share one of these."""

    matrices: Tensor
    _factors: dict[int, Factors] = field(default_factory=dict, repr=False, compare=False)

    def factors(self, group: int) -> Factors:
        """Factors in an order that keeps each run of `group` columns, which share a scale, together."""
        if group not in self._factors:
            self._factors[group] = _factorise(self.matrices, group)
        return self._factors[group]


def regularise_covariance(covariance: Tensor, tokens: Tensor | float) -> Covariance:
    """Regularise means of x x^T, [batch, columns, columns], each taken over so many tokens.

    The fewer the tokens, the nearer this comes to the identity, under which rounding is a plain scale search.
    """
    columns, energy = covariance.shape[-1], covariance.diagonal(dim1=1, dim2=2)
    count = torch.as_tensor(tokens).to(covariance).expand(len(covariance))
    doubt = columns / (columns + count)
    regularised = covariance * ((1 - _LEAST_SHRINKAGE) * (1 - doubt))[:, None, None]
    damping = (_DAMPING_IN_DOUBT * doubt)[:, None] * typical_energy(energy)
    regularised.diagonal(dim1=1, dim2=2).copy_(regularise_importance(energy, count) + damping)
    return Covariance(regularised)


def regularise_importance(energy: Tensor, tokens: Tensor) -> Tensor:
    """Regularise mean squared inputs [batch, columns]. Other text will use the inputs that this left idle."""
    damping = _LEAST_DAMPING + _EVEN_TOKENS / tokens.clamp(min=1)
    return energy + damping[:, None] * typical_energy(energy)


def typical_energy(energy: Tensor) -> Tensor:
    """[batch, 1]: the mean with the loudest twentieth cut down. Positive even if no input ever fired."""
    ceiling = energy.sort(dim=1).values[:, energy.shape[1] * 19 // 20, None]
    typical = torch.maximum(energy.clamp(max=ceiling).mean(dim=1), 1e-4 * energy.mean(dim=1))
    return torch.where(typical > 1e-30, typical, 1.0)[:, None]


def _order(energy: Tensor, group: int) -> Tensor:
    """Loud inputs first, groups and within them columns, so that many others can make up for their errors."""
    batch, columns = energy.shape
    grouped = energy.reshape(batch, columns // group, group)
    groups = grouped.sum(dim=2).argsort(dim=1, descending=True, stable=True)[:, :, None]
    within = grouped.argsort(dim=2, descending=True, stable=True)
    return (groups * group + within.take_along_dim(groups, dim=1)).reshape(batch, columns)


def _factorise(covariance: Tensor, group: int) -> Factors:
    energy = covariance.diagonal(dim1=1, dim2=2)
    order = _order(energy, group)
    lowers, pivots = zip(*map(_factorise_one, covariance, order.flip(1)), strict=True)
    return Factors(order, torch.stack(lowers), torch.stack(pivots))


def _factorise_one(covariance: Tensor, backwards: Tensor) -> tuple[Tensor, Tensor]:
    """The factor wanted is the Cholesky factor of the reversed matrix, reversed. No inverse is needed."""
    factor = cholesky(covariance.index_select(0, backwards).index_select(1, backwards))
    roots = factor.diagonal().clone()
    return factor.div_(roots).T.flip(0, 1), roots.square().flip(0)


def cholesky(matrix: Tensor) -> Tensor:
    """The factor of the matrix, of a more damped one if F32 cannot find that, or at worst of its diagonal."""
    energy = matrix.diagonal().clone()
    for rescue in _RESCUES:
        matrix.diagonal().copy_(energy * (1 + rescue))
        factor, failure = torch.linalg.cholesky_ex(matrix)
        if not failure and factor.diagonal().isfinite().all():
            return factor
    return torch.diag(energy.sqrt())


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
            factor = cholesky(covariance[index].diagonal_scatter(covariance[index].diagonal() + ridge))
            # `cholesky_solve` would copy the factor, at the peak of the export's memory.
            solved = maps[index].copy_(cross[index].T).T
            torch.linalg.solve_triangular(factor, solved, upper=False, out=solved)
            torch.linalg.solve_triangular(factor.T, solved, upper=True, out=solved)
    return maps


def shifted(weights: Tensor, shifts: Tensor) -> Tensor:
    """The sum, with each row's shift shortened to the limit."""
    limits = LARGEST_SHIFT * torch.linalg.vector_norm(weights, dim=-1, keepdim=True)
    lengths = torch.linalg.vector_norm(shifts, dim=-1, keepdim=True)
    return torch.addcmul(weights, shifts, torch.where(lengths > limits, limits / lengths, 1.0))
