"""Round a matrix column by column, each making up for the errors before it (GPTQ, in its LDL form).

torch carries errors from one panel of columns to the next. A kernel does the steps within a panel.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fp4mix.quantize.feedback import Factors, Feedback
from fp4mix.quantize.grids import FixedScales, Levels, SearchedScales
from fp4mix.quantize.lanes import WIDTH

PANEL = 128
# Weights solved at once. It bounds the working memory, at about 12 bytes each.
_CPU_WEIGHTS = 2**24
_GPU_WEIGHTS = 2**28


@dataclass(frozen=True)
class Rounded:
    # int8 [batch, rows, columns]: the rank of each weight's level.
    ranks: Tensor
    # uint8 [batch, rows, groups]: the E4M3 codes of searched scales. No groups if the scales were fixed.
    scale_codes: Tensor


@dataclass(frozen=True)
class Panel:
    """Some columns, in solving order. All is contiguous, with rows last and a multiple of 16 of them."""

    # [batch, columns, rows]. The kernel turns each weight into its error: weight - rounded.
    weights: Tensor
    # [batch, columns, rows]: what the errors of earlier panels add to each weight. The kernel may change it.
    carried: Tensor
    # [batch, columns, columns]. Column j aims at weights[j] + carried[j] + lower[j, :j] @ errors[:j].
    lower: Tensor
    # [batch, columns]: the cost of missing that aim, per square.
    pivots: Tensor


class PanelKernels(Protocol):
    def round_searching(self, panel: Panel, levels: Levels, scales: SearchedScales) -> tuple[Tensor, Tensor]:
        """Ranks [batch, columns, rows] and scale codes [batch, groups, rows]."""

    def round_fixed(self, panel: Panel, levels: Levels, steps: Tensor, offsets: Tensor) -> Tensor:
        """Ranks. They, the steps and the offsets are all [batch, columns, rows]."""


def solve(
    weights: Tensor, feedback: Feedback, levels: Levels, scales: SearchedScales | FixedScales
) -> Rounded:
    """Round F32 matrices [batch, rows, columns], which are left as they are, on their own device.

    `feedback` has a covariance for each matrix, or one for all.
    """
    batch, rows, columns = weights.shape
    searching = isinstance(scales, SearchedScales)
    group = scales.group if isinstance(scales, SearchedScales) else 1
    shared = feedback.factors(group)
    factors = Factors(
        shared.order.expand(batch, -1), shared.lower.expand(batch, -1, -1), shared.pivots.expand(batch, -1)
    )
    ranks = weights.new_empty(weights.shape, dtype=torch.int8)
    codes = weights.new_empty((batch, rows, columns // group if searching else 0), dtype=torch.uint8)
    budget = _GPU_WEIGHTS if weights.is_cuda else _CPU_WEIGHTS
    stride = max(1, budget // (batch * columns * WIDTH)) * WIDTH
    for first in range(0, rows, stride):
        run = slice(first, min(first + stride, rows))
        run_ranks, run_codes = _solve_rows(weights, run, factors, levels, scales)
        _restore(ranks[:, run], run_ranks, factors.order)
        if searching:
            _restore(codes[:, run], torch.cat(run_codes, dim=1), factors.order[:, ::group] // group)
    return Rounded(ranks, codes)


def _kernels(device: torch.device) -> PanelKernels:
    if device.type == "cuda":
        from fp4mix.quantize import feedback_gpu

        return feedback_gpu
    from fp4mix.quantize import feedback_cpu

    return feedback_cpu


def _solve_rows(
    weights: Tensor, run: slice, factors: Factors, levels: Levels, scales: SearchedScales | FixedScales
) -> tuple[Tensor, list[Tensor]]:
    kernels = _kernels(weights.device)
    columns = weights.shape[2]
    errors = _pick(_rows_last(weights[:, run]), factors.order)
    if isinstance(scales, FixedScales):
        steps = _rows_last(scales.steps[:, run])
        offsets = torch.zeros_like(steps) if scales.offsets is None else _rows_last(scales.offsets[:, run])
        groups = factors.order // (columns // steps.shape[1])
    ranks, codes = torch.empty_like(errors, dtype=torch.int8), []
    for start in range(0, columns, PANEL):
        span = slice(start, start + PANEL)
        panel = Panel(
            weights=errors[:, span].contiguous(),
            carried=factors.lower[:, span, :start] @ errors[:, :start],
            lower=factors.lower[:, span, span].contiguous(),
            pivots=factors.pivots[:, span].contiguous(),
        )
        if isinstance(scales, FixedScales):
            here = groups[:, span]
            ranks[:, span] = kernels.round_fixed(panel, levels, _pick(steps, here), _pick(offsets, here))
        else:
            ranks[:, span], panel_codes = kernels.round_searching(panel, levels, scales)
            codes.append(panel_codes)
        errors[:, span] = panel.weights
    return ranks, codes


def _rows_last(matrices: Tensor) -> Tensor:
    """Transposed, and filled with zeros to whole vectors of rows."""
    batch, rows, columns = matrices.shape
    transposed = matrices.new_empty((batch, columns, rows + -rows % WIDTH))
    transposed[:, :, rows:] = 0
    for source, target in zip(matrices, transposed, strict=True):
        # torch has a fast path for transposing two dimensions, and none for three.
        target[:, :rows] = source.T
    return transposed


def _flat(order: Tensor, length: int) -> Tensor:
    return (order + length * torch.arange(len(order), device=order.device)[:, None]).flatten()


def _pick(transposed: Tensor, order: Tensor) -> Tensor:
    picked = transposed.flatten(0, 1).index_select(0, _flat(order, transposed.shape[1]))
    return picked.unflatten(0, order.shape)


def _restore(matrices: Tensor, solved: Tensor, order: Tensor) -> None:
    """Undo `_pick` and `_rows_last`."""
    for target, source in zip(matrices, _pick(solved, order.argsort(dim=1)), strict=True):
        target.copy_(source[:, : len(target)].T)
