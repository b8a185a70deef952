"""The compiled loops behind every ggml type. A value is stored as `step * level - shift`.

Matrices arrive transposed, as [columns, rows] with a multiple of 16 rows, so that one vector holds the same
column of 16 rows and they share its importance. Steps, shifts and errors are [groups, rows].
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fp4mix.quantize.kernels.simd import (
    WIDTH,
    if_less,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    store,
    store_bytes,
    to_bits,
    total,
    zeros,
)

HIGHEST_SCALE_BYTE = 126
# Adding this to a float and taking it away again rounds to a whole number.
_ROUNDER = 1.5 * 2**23
_TINY = 1e-30
# Keeps a least-squares fit near its start when a single column has nearly all the importance.
_RIDGE = 1.0001


@inlined
def _reciprocal(step: Any) -> Any:
    return if_less(step * step, _TINY, zeros(), 1.0 / step)


@inlined
def _nearest(scaled: Any, grid: Any) -> Any:
    clipped = minimum(maximum(scaled, grid.low), grid.high)
    rounder = zeros() + _ROUNDER
    if grid.doubles_at < grid.high:
        squared = clipped * clipped
        rounder = if_less(squared, grid.doubles_at**2, rounder, 2 * _ROUNDER)
        rounder = if_less(squared, grid.quadruples_at**2, rounder, 4 * _ROUNDER)
    return (clipped + rounder) - rounder


@inlined
def _extremes(columns: Any, first: int, size: int, row: int) -> Any:
    lowest = highest = zeros()
    for column in range(first, first + size):
        values = load(columns, column * columns.shape[1] + row)
        lowest, highest = minimum(lowest, values), maximum(highest, values)
    return lowest, highest


@inlined
def _error(columns: Any, importance: Any, span: Any, step: Any, shift: Any, grid: Any) -> Any:
    """The weighted squared error of a group, and the part of it that comes from values beyond the grid."""
    first, size, row = span
    reciprocal = _reciprocal(step)
    error = clipping = zeros()
    for column in range(first, first + size):
        values = load(columns, column * columns.shape[1] + row) + shift
        scaled = values * reciprocal
        miss = values - step * _nearest(scaled, grid)
        cost = miss * miss * importance[column]
        error = error + cost
        clipping = clipping + if_less(grid.high**2, scaled * scaled, cost, 0.0)
    return error, clipping


@kernel
def transpose(values: Any, columns: Any) -> None:
    for row in range(0, values.shape[0], WIDTH):
        stop = min(row + WIDTH, values.shape[0])
        for column in range(values.shape[1]):
            for lane in range(row, stop):
                columns[column, lane] = values[lane, column]


@kernel
def choose_scale_bytes(
    columns: Any, importance: Any, scales: Any, grid: Any, search: bool, chosen: Any
) -> None:
    """The byte of the smallest scale that clips nothing, or with `search` the best of all 126.

    Few need trying. A scale is never better than its half if that clips nothing, because these grids hold the
    double of each level; and clipping only grows as the scale shrinks.
    """
    size = columns.shape[0] // chosen.shape[0]
    peaks, steps = np.empty(WIDTH, np.float32), np.empty(WIDTH, np.float32)
    starts = np.empty(WIDTH, np.int64)
    for group in range(chosen.shape[0]):
        for row in range(0, columns.shape[1], WIDTH):
            lowest, highest = _extremes(columns, group * size, size, row)
            store(peaks, 0, maximum(0.0 - lowest, highest))
            above = 7
            for lane in range(WIDTH):
                start = 0
                for bit in (64, 32, 16, 8, 4, 2, 1):
                    start += bit * (scales[start + bit - 1] * grid.high < peaks[lane])
                starts[lane] = chosen[group, row + lane] = min(start, HIGHEST_SCALE_BYTE)
                # Below byte 16 the half of a scale may not be a scale.
                above = max(above, (15 - start) * (start > 0))
            if not search:
                continue
            least, best, offset = zeros() + np.inf, zeros(), 0
            while offset > -HIGHEST_SCALE_BYTE:
                for lane in range(WIDTH):
                    steps[lane] = scales[min(max(starts[lane] + offset, 1), HIGHEST_SCALE_BYTE)]
                step = load(steps, 0)
                error, clipping = _error(columns, importance, (group * size, size, row), step, zeros(), grid)
                best = if_less(error, least, offset, best)
                least = minimum(error, least)
                hopeful = if_less(clipping, least, step - scales[1], 0.0)
                if offset < 0 and total(hopeful) == 0:
                    break
                offset = offset + 1 if 0 <= offset < above else min(offset, 0) - 1
            store(peaks, 0, best)
            for lane in range(WIDTH):
                byte = min(max(starts[lane] + int(peaks[lane]), 1), HIGHEST_SCALE_BYTE)
                chosen[group, row + lane] = byte * (starts[lane] > 0)


@inlined
def _sums(columns: Any, importance: Any, span: Any, step: Any, shift: Any, grid: Any) -> Any:
    """A group's weighted sums of 1, level, level², miss, miss², and level * miss."""
    first, size, row = span
    reciprocal = _reciprocal(step)
    weight = np.float32(_TINY)
    levels = misses = levels2 = misses2 = products = zeros()
    for column in range(first, first + size):
        values = load(columns, column * columns.shape[1] + row) + shift
        level = _nearest(values * reciprocal, grid)
        miss = values - step * level
        weighted_level, weighted_miss = level * importance[column], miss * importance[column]
        weight += importance[column]
        levels, levels2 = levels + weighted_level, levels2 + weighted_level * level
        misses, misses2 = misses + weighted_miss, misses2 + weighted_miss * miss
        products = products + weighted_level * miss
    return zeros() + weight, levels, levels2, misses, misses2, products


@inlined
def _refit(columns: Any, importance: Any, span: Any, step: Any, shift: Any, grid: Any) -> Any:
    """Keep the levels that a step and shift give, and move both by least squares. Returns the error too."""
    weight, levels, levels2, misses, misses2, products = _sums(columns, importance, span, step, shift, grid)
    if grid.low < 0:
        levels = misses = zeros()
    mean_level, mean_miss = levels / (weight * _RIDGE), misses / (weight * _RIDGE)
    slope = (products - levels * mean_miss) / (levels2 * _RIDGE - levels * mean_level + _TINY)
    intercept = mean_miss - slope * mean_level
    return step + slope, shift - intercept, misses2 - slope * products - intercept * misses


@kernel
def fit_lines(columns: Any, importance: Any, grid: Any, ends: Any, steps: Any, shifts: Any) -> None:
    """The best step and shift found by putting a group's extremes on each pair of `ends`, then refitting.

    A grid with negative levels has no shift: its largest magnitude goes to the low end, whatever its sign.
    """
    size = columns.shape[0] // steps.shape[0]
    for group in range(steps.shape[0]):
        for row in range(0, columns.shape[1], WIDTH):
            lowest, highest = _extremes(columns, group * size, size, row)
            peak = if_less(0.0 - lowest, highest, highest, lowest)
            least, best_step, best_shift = zeros() + np.inf, zeros(), zeros()
            for index in range(ends.shape[0]):
                if grid.low < 0:
                    step, shift = peak / ends[index, 0], zeros()
                else:
                    step = (highest - lowest) / (ends[index, 1] - ends[index, 0])
                    shift = step * ends[index, 0] - lowest
                error = zeros()
                if ends.shape[0] > 1:
                    span = (group * size, size, row)
                    step, shift, error = _refit(columns, importance, span, step, shift, grid)
                best_step = if_less(error, least, step, best_step)
                best_shift = if_less(error, least, shift, best_shift)
                least = minimum(error, least)
            store(steps, group * steps.shape[1] + row, best_step)
            store(shifts, group * steps.shape[1] + row, best_shift)


@kernel
def measure_groups(columns: Any, importance: Any, steps: Any, shifts: Any, grid: Any, errors: Any) -> None:
    size = columns.shape[0] // steps.shape[0]
    for group in range(steps.shape[0]):
        for row in range(0, columns.shape[1], WIDTH):
            at = group * steps.shape[1] + row
            span = (group * size, size, row)
            store(errors, at, _error(columns, importance, span, load(steps, at), load(shifts, at), grid)[0])


@kernel
def sum_groups(columns: Any, importance: Any, steps: Any, shifts: Any, grid: Any, sums: Any) -> None:
    """Fill `sums`, [6, groups, rows], with those of `_sums`."""
    size = columns.shape[0] // steps.shape[0]
    for group in range(steps.shape[0]):
        for row in range(0, columns.shape[1], WIDTH):
            at = group * steps.shape[1] + row
            found = _sums(
                columns, importance, (group * size, size, row), load(steps, at), load(shifts, at), grid
            )
            for index in range(len(found)):
                store(sums, index * steps.size + at, found[index])


@kernel
def round_to_codes(columns: Any, steps: Any, shifts: Any, grid: Any, code_of_level: Any, codes: Any) -> None:
    """`code_of_level` is indexed by a level's two's-complement byte."""
    size, rows = columns.shape[0] // steps.shape[0], columns.shape[1]
    for group in range(steps.shape[0]):
        for row in range(0, rows, WIDTH):
            reciprocal, shift = _reciprocal(load(steps, group * rows + row)), load(shifts, group * rows + row)
            for at in range(group * size * rows + row, (group + 1) * size * rows, rows):
                level = _nearest((load(columns, at) + shift) * reciprocal, grid)
                store_bytes(codes, at, to_bits(level + _ROUNDER))
    flat = codes.reshape(-1)
    for at in range(flat.size):
        flat[at] = code_of_level[flat[at]]


@kernel
def codes_to_values(codes: Any, level_of_code: Any, steps: Any, shifts: Any, values: Any) -> None:
    """Fill `values`, which is [rows, columns]."""
    size = codes.shape[0] // steps.shape[0]
    for first in range(0, values.shape[0], WIDTH):
        for group in range(steps.shape[0]):
            for row in range(first, min(first + WIDTH, values.shape[0])):
                step, shift = steps[group, row], shifts[group, row]
                for column in range(np.uint64(group * size), np.uint64((group + 1) * size)):
                    values[row, column] = step * level_of_code[codes[column, row]] - shift


@kernel
def move_bits(source: Any, table: Any, target: Any) -> None:
    """Between uint8 arrays [blocks, n, rows], by rows of (from, its shift, to, its shift, mask)."""
    for block in range(source.shape[0]):
        for move in range(table.shape[0]):
            taken, given = source[block, table[move, 0]], target[block, table[move, 2]]
            down, up, mask = (
                np.uint8(table[move, 1] & 7),
                np.uint8(table[move, 3] & 7),
                np.uint8(table[move, 4]),
            )
            for row in range(taken.size):
                given[row] |= ((taken[row] >> down) & mask) << up
