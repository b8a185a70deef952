"""Error feedback for the ggml block types, as the bytes that they store."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fp4mix.quantize.covariance import Feedback
from fp4mix.quantize.formats.base import Parts
from fp4mix.quantize.formats.ggml import as_columns, scaled_importance
from fp4mix.quantize.formats.ggml_layouts import Grid
from fp4mix.quantize.formats.ggml_scales import ByteScales
from fp4mix.quantize.gptq import solve
from fp4mix.quantize.grids import FixedScales, Levels, SearchedScales

if TYPE_CHECKING:
    from fp4mix.quantize.formats.ggml import BlockFormat

# The scale bytes to try, counted from the one that puts a group's largest weight on the top level.
_COARSE_GRID_CANDIDATES = (0, -1, 1, -2, 2, -3, 3, -4, 4, 5, 6)
_FINE_GRID_CANDIDATES = (0, 1, -1, 2, 3)


def round_blocks(
    number_format: BlockFormat, weights: Tensor, amaxes: Tensor, feedback: Feedback
) -> list[Parts]:
    scales, largest = number_format.scales, amaxes.tolist()
    batch, rows, _ = weights.shape
    if isinstance(scales, ByteScales):
        units = weights.new_tensor([number_format.tensor_scale(amax) / 2 for amax in largest])
        candidates = _COARSE_GRID_CANDIDATES if scales.grid.high < 16 else _FINE_GRID_CANDIDATES
        searched = SearchedScales(scales.group, units, 1, candidates)
        rounded = solve(weights, feedback, _levels(scales.grid), searched)
        symbols = [each.T.reshape(-1, scales.groups, rows) for each in rounded.scale_codes.cpu().numpy()]
    else:
        energies = feedback.covariance.diagonal(dim1=1, dim2=2).expand(batch, -1).cpu().numpy()
        symbols = [
            scales.fit(as_columns(matrix), scaled_importance(energy, len(energy)), True)[:, :, :rows]
            for matrix, energy in zip(weights.cpu().numpy(), energies, strict=True)
        ]
        lines = torch.from_numpy(np.array([scales.lines(each) for each in symbols])).to(weights.device).mT
        rounded = solve(weights, feedback, _levels(scales.grid), FixedScales(lines[:, 0], -lines[:, 1]))
    packed = (
        number_format.pack(number_format.codes_of_ranks(ranks).T, each)
        for ranks, each in zip(rounded.ranks.cpu().numpy(), symbols, strict=True)
    )
    return list(map(number_format.parts, map(np.ascontiguousarray, packed), largest))


def _levels(grid: Grid) -> Levels:
    """The grid as a small float type whose subnormal numbers are 1 apart."""
    smallest_normal = grid.doubles_at / 2
    return Levels(int(math.log2(smallest_normal)), smallest_normal, grid.low, grid.high)
