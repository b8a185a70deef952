"""Round a matrix column by column, each making up for the errors before it (GPTQ, in its LDL form).

A sweep of coordinate descent follows, in which each weight also answers the errors after it. In both, torch
carries errors from one panel of columns to the next, and a kernel does the steps within a panel.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fp4mix.quantize.covariance import Factors, Feedback
from fp4mix.quantize.grids import E4M3_VALUES, FixedScales, Levels, SearchedScales
from fp4mix.quantize.kernels.simd import WIDTH

PANEL = 128
# Weights solved at once. It bounds the working memory, at about 16 bytes each.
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
    groups = columns // scales.group if isinstance(scales, SearchedScales) else 0
    ranks = weights.new_empty(weights.shape, dtype=torch.int8)
    codes = weights.new_empty((batch, rows, groups), dtype=torch.uint8)
    budget = _GPU_WEIGHTS if weights.is_cuda else _CPU_WEIGHTS
    stride = max(1, budget // (batch * columns * WIDTH)) * WIDTH
    for first in range(0, rows, stride):
        run = slice(first, first + stride)
        targets = _rows_last(weights[:, run])
        if isinstance(scales, SearchedScales):
            errors, run_codes = _round_searching(targets, feedback.factors(scales.group), levels, scales)
            _rows_first(run_codes, codes[:, run])
            values = torch.tensor(E4M3_VALUES, device=weights.device)
            steps = values[run_codes.int()] * scales.units[:, None, None]
            offsets = torch.zeros_like(steps)
        else:
            steps = _rows_last(scales.steps[:, run])
            offsets = (
                torch.zeros_like(steps) if scales.offsets is None else _rows_last(scales.offsets[:, run])
            )
            errors = _round_fixed(targets, feedback.factors(1), levels, steps, offsets)
        _rows_first(_sweep(targets, errors, feedback.covariance, levels, steps, offsets), ranks[:, run])
    return Rounded(ranks, codes)


def _kernels(device: torch.device) -> PanelKernels:
    if device.type == "cuda":
        from fp4mix.quantize.kernels import feedback_gpu

        return feedback_gpu
    from fp4mix.quantize.kernels import feedback_cpu

    return feedback_cpu


def _panels(errors: Tensor, factors: Factors) -> Iterator[tuple[slice, Panel]]:
    """Each panel of `errors`, which start as the weights in solving order. The caller rounds it."""
    lower, pivots = factors.lower.expand(len(errors), -1, -1), factors.pivots.expand(len(errors), -1)
    for start in range(0, errors.shape[1], PANEL):
        span = slice(start, start + PANEL)
        panel = Panel(
            weights=errors[:, span].contiguous(),
            carried=lower[:, span, :start] @ errors[:, :start],
            lower=lower[:, span, span].contiguous(),
            pivots=pivots[:, span].contiguous(),
        )
        yield span, panel
        errors[:, span] = panel.weights


def _round_searching(
    targets: Tensor, factors: Factors, levels: Levels, scales: SearchedScales
) -> tuple[Tensor, Tensor]:
    """The errors and the scale codes, in the order of the targets."""
    kernels, order = _kernels(targets.device), factors.order.expand(len(targets), -1)
    errors = _pick(targets, order)
    codes = torch.cat(
        [kernels.round_searching(panel, levels, scales)[1] for _, panel in _panels(errors, factors)], dim=1
    )
    return _pick(errors, order.argsort(dim=1)), _pick(codes, order[:, :: scales.group].argsort(dim=1))


def _round_fixed(targets: Tensor, factors: Factors, levels: Levels, steps: Tensor, offsets: Tensor) -> Tensor:
    """The errors, in the order of the targets."""
    kernels, order = _kernels(targets.device), factors.order.expand(len(targets), -1)
    errors, groups = _pick(targets, order), order // (targets.shape[1] // steps.shape[1])
    for span, panel in _panels(errors, factors):
        kernels.round_fixed(panel, levels, _pick(steps, groups[:, span]), _pick(offsets, groups[:, span]))
    return _pick(errors, order.argsort(dim=1))


def _sweep(
    targets: Tensor, errors: Tensor, covariance: Tensor, levels: Levels, steps: Tensor, offsets: Tensor
) -> Tensor:
    """Give each weight in turn its best level, all others held. Updates `errors` and returns the ranks."""
    batch, columns, _ = targets.shape
    kernels, ranks = _kernels(targets.device), torch.empty_like(targets, dtype=torch.int8)
    groups = (torch.arange(columns, device=targets.device) // (columns // steps.shape[1])).expand(batch, -1)
    energy = covariance.diagonal(dim1=1, dim2=2)
    for start in range(0, columns, PANEL):
        span = slice(start, start + PANEL)
        pulls = (covariance[:, span] / energy[:, span, None]).expand(batch, -1, -1).contiguous()
        # The kernel adds the pull of the panel's earlier columns, as they are by then.
        lower = pulls[:, :, span].tril(-1).contiguous()
        pulls[:, :, span].triu_(1)
        panel = Panel(
            targets[:, span].clone(memory_format=torch.contiguous_format),
            pulls @ errors,
            lower,
            energy[:, span].expand(batch, -1).contiguous(),
        )
        here = groups[:, span]
        ranks[:, span] = kernels.round_fixed(panel, levels, _pick(steps, here), _pick(offsets, here))
        errors[:, span] = panel.weights
    return ranks


def _rows_last(matrices: Tensor) -> Tensor:
    """Transposed, and filled with zeros to whole vectors of rows."""
    batch, rows, columns = matrices.shape
    transposed = matrices.new_empty((batch, columns, rows + -rows % WIDTH))
    transposed[:, :, rows:] = 0
    for source, target in zip(matrices, transposed, strict=True):
        # torch has a fast path for transposing two dimensions, and none for three.
        target[:, :rows] = source.T
    return transposed


def _rows_first(transposed: Tensor, matrices: Tensor) -> None:
    """Undo `_rows_last`, into `matrices`."""
    for source, target in zip(transposed, matrices, strict=True):
        target.copy_(source[:, : len(target)].T)


def _pick(transposed: Tensor, order: Tensor) -> Tensor:
    """For each matrix, the columns that its row of `order` lists."""
    starts = transposed.shape[1] * torch.arange(len(order), device=order.device)[:, None]
    return transposed.flatten(0, 1).index_select(0, (order + starts).flatten()).unflatten(0, order.shape)
