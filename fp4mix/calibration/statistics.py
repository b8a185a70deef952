"""Sums over the inputs of matrices. Each class serves several matrices of one width, such as experts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4mix.calibration.findings import Inputs
from fp4mix.errors import InputError
from fp4mix.quantize.grids import BLOCK
from fp4mix.ranks import Ranks

# Inputs kept to measure the output error on.
_PROBE_TOKENS = 128
# The most that one token's drift counts for, in medians.
_DRIFT_LIMIT = 3.0
# A covariance is symmetric, so it is summed in strips this wide, from the diagonal on.
_STRIP = 192
# Blocks are counted by the leading bits of their largest F32 magnitude, which gives eight bins an octave.
_BIN_SHIFT, _BINS = 20, 1 << 11
# A block this far below the largest is as good as zero.
_SILENCE = 1e-6


class _NormLimit:
    """Scales rows down to a multiple of the median norm of the first rows that count, and others to zero.

    A few tokens, such as each sample's first, have inputs a thousand times the usual. They would otherwise
    be all that the statistics describe.
    """

    def __init__(self, medians: float = 1.0) -> None:
        self._medians = medians
        self._limit: Tensor | None = None

    def __call__(self, rows: Tensor, counts: Tensor) -> Tensor:
        """A factor for each row, [rows, 1]."""
        norms = torch.linalg.vector_norm(rows, dim=1)
        if self._limit is None:
            if not len(usable := norms[counts & (norms > 0)]):
                return torch.zeros_like(norms)[:, None]
            self._limit = self._medians * usable.median()
        return (self._limit / norms.clamp(min=self._limit) * counts)[:, None]


class Observations:
    """What matrices were given in the unquantized model. Call `finish` before reading."""

    def __init__(self, count: int, columns: int, device: torch.device, counts_blocks: bool = False) -> None:
        self.amaxes = torch.zeros(count, device=device)
        bins = _BINS if counts_blocks and columns % BLOCK == 0 else 0
        # A histogram for all the matrices together, since experts share their input scale.
        self.blocks = torch.zeros(bins, dtype=torch.int64, device=device)
        # Of all the tokens as they are, and of those that count, with loud ones scaled down.
        self._tokens = torch.zeros(2, count, dtype=torch.int64, device=device)
        self._squares = torch.zeros(2, count, columns, device=device)
        self._limits = [_NormLimit() for _ in range(count)]
        # Some of this rank's inputs.
        self.probes = [torch.zeros(0, columns, device=device)] * count

    @property
    def tokens(self) -> Tensor:
        """[count]: the tokens behind `energy`."""
        return self._tokens[1]

    @property
    def energy(self) -> Tensor:
        """[count, columns]: the mean squared inputs that guide rounding."""
        return self._squares[1]

    def add(self, index: int, rows: Tensor, counts: Tensor) -> None:
        """`counts` marks the rows that may guide rounding."""
        factors = self._limits[index](rows, counts)
        self.amaxes[index] = torch.maximum(self.amaxes[index], torch.maximum(rows.amax(), -rows.amin()))
        self._tokens[0, index] += len(rows)
        self._tokens[1, index] += counts.sum()
        self._squares[:, index] += (
            torch.cat([torch.ones_like(factors), factors.square()], 1).T @ rows.square()
        )
        if len(self.blocks):
            largest = rows.abs().reshape(-1, BLOCK).amax(dim=1).view(torch.int32)
            self.blocks += (largest >> _BIN_SHIFT & _BINS - 1).bincount(minlength=_BINS)
        if not len(self.probes[index]) and len(places := counts.nonzero()[:, 0]):
            some = places[:: math.ceil(len(places) / _PROBE_TOKENS)]
            self.probes[index] = rows[some] * factors[some]

    def finish(self, ranks: Ranks, modules: Sequence[str]) -> None:
        ranks.largest(self.amaxes)
        if len(self.blocks):
            ranks.total(self.blocks)
        ranks.total(self._squares).div_(ranks.total(self._tokens).clamp(min=1)[:, :, None])
        sound = self.amaxes.isfinite() & self._squares.isfinite().all(dim=2).all(dim=0)
        for module, is_sound in zip(modules, sound.tolist(), strict=True):
            if not is_sound:
                raise InputError(
                    f"The inputs of {module} are NaN or overflow on the calibration data. "
                    "Check that the source model runs."
                )

    def inputs(self, index: int) -> Inputs:
        amax, squares = float(self.amaxes[index]), self._squares[0, index].cpu().numpy()
        return Inputs(amax, squares, int(self._tokens[0, index]), quiet_level(self.blocks, amax))


def quiet_level(blocks: Tensor, amax: float) -> float:
    """The first percentile of a histogram like `Observations.blocks`."""
    counts = blocks.cpu()
    edges = (torch.arange(len(counts), dtype=torch.int32) << _BIN_SHIFT).view(torch.float32)
    below = (counts * (edges > _SILENCE * amax)).cumsum(0)
    return float(edges[100 * below >= below[-1]][0]) if below.any() else 0.0


class Moments:
    """The means of x x^T and of x drift^T, for the inputs x in the model as rounded so far.

    The drift is what the unquantized model has and this one lacks. Call `finish` before reading.
    """

    def __init__(self, count: int, columns: int, drift_columns: int, device: torch.device) -> None:
        self.covariance = torch.zeros(count, columns, columns, device=device)
        self.cross = torch.zeros(count, columns, drift_columns, device=device)
        # The sums of the tokens' weights and of their squares.
        self._weights = torch.zeros(2, count, dtype=torch.float64, device=device)
        self._limits = [(_NormLimit(), _NormLimit(_DRIFT_LIMIT)) for _ in range(count)]

    @property
    def tokens(self) -> Tensor:
        """How many tokens of equal weight would tell as much."""
        total, squares = self._weights
        return (total.square() / squares.clamp(min=1e-300)).float()

    def add(self, index: int, rows: Tensor, drift: Tensor | None, shares: Tensor) -> None:
        """`shares` weight the tokens: an expert's are its router's, and one that does not count has zero."""
        limit, drift_limit = self._limits[index]
        counts = shares != 0
        factors = limit(rows, counts)
        rows = rows * (factors * shares[:, None])
        self._weights[:, index] += torch.stack([(shares.double() ** power).sum() for power in (2, 4)])
        for start in range(0, rows.shape[1], _STRIP):
            strip = slice(start, start + _STRIP)
            self.covariance[index, strip, start:].addmm_(rows[:, strip].T, rows[:, start:])
        if drift is not None:
            drift = drift * factors
            self.cross[index].addmm_(rows.T, drift.mul_(drift_limit(drift, counts)))

    def finish(self, ranks: Ranks) -> None:
        total = ranks.total(self._weights)[0].float()
        scale = torch.where(total > 0, 1 / total, 0)[:, None, None]
        ranks.total(self.covariance).mul_(scale)
        if self.cross.numel():
            ranks.total(self.cross).mul_(scale)
        for start in range(0, self.covariance.shape[1], _STRIP):
            strip, rest = slice(start, start + _STRIP), slice(start + _STRIP, None)
            self.covariance[:, rest, strip] = self.covariance[:, strip, rest].mT
