"""The steps of error feedback within a panel, in Triton. Each thread is a row of one matrix of the batch.

The arithmetic is that of feedback_cpu.py, in the same order, so a panel gives the same codes. The loops
over a group's columns are not unrolled: Triton would take minutes to compile that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4mix.quantize.grids import HIGHEST_SCALE_CODE, Levels, SearchedScales
from fp4mix.quantize.kernels.gpu import THREADS, e4m3_code, from_bits, integers_on, launch, to_bits

if TYPE_CHECKING:
    from fp4mix.quantize.kernels.panel import Panel

_ROWS = tl.constexpr(THREADS)
_HIGHEST_SCALE_CODE = tl.constexpr(HIGHEST_SCALE_CODE)


def round_searching(panel: Panel, levels: Levels, scales: SearchedScales) -> tuple[Tensor, Tensor]:
    batch, columns, rows = panel.weights.shape
    indices = torch.empty_like(panel.weights, dtype=torch.int8)
    codes = indices.new_empty((batch, columns // scales.group, rows), dtype=torch.uint8)
    offsets = integers_on(indices.device, scales.candidates)
    search = (scales.units.contiguous(), offsets, len(offsets), scales.lowest_code, scales.group)
    _run(_round_searching, panel, levels, indices, codes, panel.pivots, *search)
    return indices, codes


def round_fixed(panel: Panel, levels: Levels, steps: Tensor, offsets: Tensor) -> Tensor:
    indices = torch.empty_like(panel.weights, dtype=torch.int8)
    _run(_round_fixed, panel, levels, indices, steps, offsets)
    return indices


def _run(kernel: Any, panel: Panel, levels: Levels, *arguments: Any) -> None:
    batch, columns, rows = panel.weights.shape
    common = (panel.weights, panel.carried, panel.lower, columns, rows, levels)
    launch(kernel, (triton.cdiv(rows, THREADS), batch), *common, *arguments)


@triton.jit
def _nearest(values: tl.tensor, levels: tl.constexpr) -> tl.tuple:
    """The nearest level and its index."""
    dropped_bits: tl.constexpr = 23 - levels.mantissa_bits
    clipped = tl.minimum(tl.maximum(values, 1.0 * levels.lowest), 1.0 * levels.highest)
    size = tl.abs(clipped)
    exponent = to_bits(tl.maximum(size, levels.smallest_normal)) & 0x7F800000
    rounder = from_bits(exponent + (dropped_bits << 23))
    level = (size + rounder) - rounder
    binades = exponent - to_bits(tl.full((), levels.smallest_normal, tl.float32))
    level_index = to_bits(size + rounder) - to_bits(rounder) + (binades >> dropped_bits)
    top = tl.abs(size - levels.highest) < tl.abs(size - level)
    level_index, level = (
        tl.where(top, level_index + 1, level_index),
        tl.where(top, 1.0 * levels.highest, level),
    )
    return tl.where(clipped < 0, -level, level), tl.where(clipped < 0, -level_index, level_index)


@triton.jit
def _step(code: tl.tensor, unit: tl.tensor) -> tl.tensor:
    normal = from_bits((code << 20) + (120 << 23))
    return tl.minimum(normal, normal * 2.0 - 2.0**-6) * unit


@triton.jit
def _column(tile: tl.tensor, j: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[1])[None, :] == j, tile, 0.0), axis=1)


@triton.jit
def _largest_unrounded(own: tl.tensor, shifts: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The largest of the weights that the group would take if it were not rounded."""
    column = tl.arange(0, own.shape[1])[None, :]
    for j in range(own.shape[1] - 1):
        shifts = tl.where(column > j, shifts - _column(shifts, j)[:, None] * tl.load(factors + j), shifts)
    return tl.max(tl.abs(own + shifts), axis=1)


@triton.jit
def _round_group(
    aims: tl.tensor,
    step: tl.tensor,
    place: tl.tuple,
    levels: tl.constexpr,
    final: tl.constexpr,
) -> tl.tensor:
    """The cost of rounding a group under one scale. The `final` pass stores the errors and the indices."""
    weights, indices, rows, inside, factors, pivots = place
    reciprocal, cost = tl.div_rn(1.0, step), tl.zeros_like(step)
    for j in range(aims.shape[1]):
        aim = _column(aims, j)
        level, level_index = _nearest(aim * reciprocal, levels)
        value = level * step
        error = tl.load(weights + j * rows, inside, other=0.0) - value
        aims = aims + error[:, None] * tl.load(factors + j)
        cost = cost + (aim - value) * (aim - value) * tl.load(pivots + j)
        if final:
            tl.store(weights + j * rows, error, inside)
            tl.store(indices + j * rows, level_index.to(tl.int8), inside)
    return cost


# Told that rows are aligned, Triton would give a thread four of them and spread a group over threads.
@triton.jit(do_not_specialize=["columns", "rows"])
def _round_searching(
    weights: tl.tensor,
    carried: tl.tensor,
    lower: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    levels: tl.constexpr,
    indices: tl.tensor,
    codes: tl.tensor,
    pivots: tl.tensor,
    units: tl.tensor,
    offsets: tl.tensor,
    candidates: tl.tensor,
    lowest_code: tl.constexpr,
    group: tl.constexpr,
) -> None:
    matrix, row = tl.program_id(1), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    inside, origin, unit = row < rows, matrix * columns * rows + row, tl.load(units + matrix)
    within = tl.arange(0, group)[None, :]
    for first in range(0, columns, group):
        column, at = matrix * columns + first, origin + first * rows
        factors = lower + (column + within) * columns
        own = tl.load(weights + at[:, None] + within * rows, inside[:, None], other=0.0)
        sums = tl.load(carried + at[:, None] + within * rows, inside[:, None], other=0.0)
        for i in range(first):
            sums = sums + tl.load(weights + origin + i * rows, inside, other=0.0)[:, None] * tl.load(
                factors + i
            )

        largest = _largest_unrounded(own, sums, factors + first)
        plain = e4m3_code(tl.div_rn(largest, unit * levels.highest))
        aims, place = (
            own + sums,
            (weights + at, indices + at, rows, inside, factors + first, pivots + column),
        )
        best = tl.minimum(tl.maximum(plain + tl.load(offsets), lowest_code), _HIGHEST_SCALE_CODE)
        least = tl.full((_ROWS,), float("inf"), tl.float32)
        for index in range(candidates):
            code = tl.minimum(tl.maximum(plain + tl.load(offsets + index), lowest_code), _HIGHEST_SCALE_CODE)
            cost = _round_group(aims, _step(code, unit), place, levels, False)
            best, least = tl.where(cost < least, code, best), tl.minimum(cost, least)

        tl.store(codes + column // group * rows + row, best.to(tl.uint8), inside)
        _round_group(aims, _step(best, unit), place, levels, True)
        # Later groups read these errors back.
        tl.debug_barrier()


@triton.jit(do_not_specialize=["columns", "rows"])
def _round_fixed(
    weights: tl.tensor,
    carried: tl.tensor,
    lower: tl.tensor,
    columns: tl.tensor,
    rows: tl.tensor,
    levels: tl.constexpr,
    indices: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
) -> None:
    matrix, row = tl.program_id(1), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    inside, origin = row < rows, matrix * columns * rows + row
    for j in range(columns):
        at, factors = origin + j * rows, lower + (matrix * columns + j) * columns
        total = tl.load(carried + at, inside, other=0.0)
        for i in tl.range(j, loop_unroll_factor=8):
            total = total + tl.load(weights + origin + i * rows, inside, other=0.0) * tl.load(factors + i)
        weight, offset = tl.load(weights + at, inside, other=0.0), tl.load(offsets + at, inside, other=0.0)
        step = tl.load(steps + at, inside, other=0.0)
        scaled = tl.div_rn(weight + total - offset, tl.where(step == 0, 1.0, step))
        level, level_index = _nearest(tl.where(step == 0, 0.0, scaled), levels)
        tl.store(weights + at, weight - (level * step + offset), inside)
        tl.store(indices + at, level_index.to(tl.int8), inside)
        tl.debug_barrier()
