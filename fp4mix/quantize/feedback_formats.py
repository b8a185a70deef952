"""Error feedback for NVFP4 and FP8, as the arrays that they store."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4mix.quantize.covariance import Feedback
from fp4mix.quantize.formats.base import Parts
from fp4mix.quantize.formats.fp8 import fp8_parts
from fp4mix.quantize.formats.nvfp4 import global_scale_for, nvfp4_parts
from fp4mix.quantize.gptq import solve
from fp4mix.quantize.grids import (
    BLOCK,
    E2M1_LEVELS,
    E4M3_LEVELS,
    E4M3_MAX,
    LOWEST_SCALE_CODE,
    SEARCH_OFFSETS,
    FixedScales,
    SearchedScales,
    scale_for,
)


def round_nvfp4(weights: Tensor, amaxes: Tensor, feedback: Feedback) -> list[Parts]:
    global_scales = global_scale_for(amaxes.cpu().numpy(), search=True)
    units = torch.from_numpy(global_scales).to(weights.device)
    scales = SearchedScales(BLOCK, units, LOWEST_SCALE_CODE, SEARCH_OFFSETS)
    rounded = solve(weights, feedback, E2M1_LEVELS, scales)
    pairs = _sign_and_magnitude(rounded.ranks, sign=8).view(torch.int16)
    packed = (pairs | (pairs >> 4)).to(torch.uint8).cpu().numpy()
    return list(map(nvfp4_parts, packed, rounded.scale_codes.cpu().numpy(), global_scales))


def round_fp8(weights: Tensor, amaxes: Tensor | None, feedback: Feedback) -> list[Parts]:
    """Without `amaxes`, each row gets a scale of its own."""
    largest = torch.maximum(weights.amax(dim=2), -weights.amin(dim=2)) if amaxes is None else amaxes
    scales = scale_for(largest.cpu().numpy(), E4M3_MAX)
    steps = torch.from_numpy(scales).to(weights.device).reshape(len(weights), -1, 1)
    rounded = solve(weights, feedback, E4M3_LEVELS, FixedScales(steps.expand(*weights.shape[:2], 1)))
    return list(map(fp8_parts, _sign_and_magnitude(rounded.ranks, sign=128).cpu().numpy(), scales))


def _sign_and_magnitude(ranks: Tensor, sign: int) -> Tensor:
    return ranks.abs().view(torch.uint8) | ((ranks >> 7).view(torch.uint8) & sign)
