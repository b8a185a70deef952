"""Round a matrix column by column, each making up for the errors before it (GPTQ, in its LDL form).

A sweep of coordinate descent follows, in which each weight also answers the errors after it. In both, torch
carries errors from one panel of columns to the next, and a kernel does the steps within a panel.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp4mix.quantize.covariance import Covariance, Factors
from fp4mix.quantize.formats.base import Format, Parts
from fp4mix.quantize.grids import E4M3_VALUES, FixedScales, Levels, Rounded, SearchedScales
from fp4mix.quantize.kernels.panel import Panel, PanelKernels
from fp4mix.quantize.kernels.simd import WIDTH

PANEL = 128
# Weights solved at once. It bounds the working memory, at about 16 bytes each.
_CPU_WEIGHTS = 2**24
_GPU_WEIGHTS = 2**28


def round_with_feedback(
    number_format: Format, weights: Tensor, amaxes: Tensor, covariance: Covariance
) -> list[Parts]:
    """The stored parts of F32 matrices [batch, rows, columns], whose largest magnitudes are `amaxes`."""
    grid = number_format.grid(weights, amaxes, covariance.matrices.diagonal(dim1=1, dim2=2))
    if grid is None:
        return [number_format.encode(matrix, 0.0) for matrix in weights.cpu().numpy()]
    return grid.pack(solve(weights, covariance, grid.levels, grid.scales))


def solve(
    weights: Tensor, covariance: Covariance, levels: Levels, scales: SearchedScales | FixedScales
) -> Rounded:
    """Round F32 matrices [batch, rows, columns], which are left as they are, on their own device.

    `covariance` has one for each matrix, or one for all.
    """
    batch, rows, columns = weights.shape
    groups = columns // scales.group if isinstance(scales, SearchedScales) else 0
    indices = weights.new_empty(weights.shape, dtype=torch.int8)
    codes = weights.new_empty((batch, rows, groups), dtype=torch.uint8)
    budget = _GPU_WEIGHTS if weights.is_cuda else _CPU_WEIGHTS
    stride = max(1, budget // (batch * columns * WIDTH)) * WIDTH
    for first in range(0, rows, stride):
        run = slice(first, first + stride)
        targets = _rows_last(weights[:, run])
        if isinstance(scales, SearchedScales):
            errors, run_codes = _round_searching(targets, covariance.factors(scales.group), levels, scales)
            _rows_first(run_codes, codes[:, run])
            values = torch.tensor(E4M3_VALUES, device=weights.device)
            steps = values[run_codes.int()] * scales.units[:, None, None]
            offsets = torch.zeros_like(steps)
        else:
            steps = _rows_last(scales.steps[:, run])
            offsets = (
                torch.zeros_like(steps) if scales.offsets is None else _rows_last(scales.offsets[:, run])
            )
            errors = _round_fixed(targets, covariance.factors(1), levels, steps, offsets)
        _rows_first(_sweep(targets, errors, covariance.matrices, levels, steps, offsets), indices[:, run])
    return Rounded(indices, codes)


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
    """Give each weight in turn its best level, all others held. Updates `errors` and returns the indices."""
    batch, columns, _ = targets.shape
    kernels, indices = _kernels(targets.device), torch.empty_like(targets, dtype=torch.int8)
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
        indices[:, span] = kernels.round_fixed(panel, levels, _pick(steps, here), _pick(offsets, here))
        errors[:, span] = panel.weights
    return indices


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
