"""The steps of error feedback within a panel, compiled for the CPU. Each vector lane is a row."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fp4mix.quantize.grids import E4M3_LEVELS, HIGHEST_SCALE_CODE, Levels, SearchedScales
from fp4mix.quantize.kernels.simd import (
    WIDTH,
    from_bits,
    if_less,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    store,
    store_bytes,
    to_bits,
)

if TYPE_CHECKING:
    from fp4mix.quantize.kernels.panel import Panel

# Fewer tiles of 16 rows than this take less time than starting a thread does.
_TILES_PER_THREAD = 32


def round_searching(panel: Panel, levels: Levels, scales: SearchedScales) -> tuple[Tensor, Tensor]:
    batch, columns, rows = panel.weights.shape
    indices = np.empty((batch, columns, rows), np.uint8)
    codes = np.empty((batch, columns // scales.group, rows), np.uint8)
    search = (scales.units.contiguous().numpy(), scales.lowest_code, np.array(scales.candidates, np.int32))
    _run(_round_searching, panel, _numbers(levels), *search, indices, codes)
    return torch.from_numpy(indices.view(np.int8)), torch.from_numpy(codes)


def round_fixed(panel: Panel, levels: Levels, steps: Tensor, offsets: Tensor) -> Tensor:
    indices = np.empty(panel.weights.shape, np.uint8)
    _run(_round_fixed, panel, _numbers(levels), steps.numpy(), offsets.numpy(), indices)
    return torch.from_numpy(indices.view(np.int8))


def _numbers(levels: Levels) -> tuple[Any, ...]:
    limits = (levels.smallest_normal, levels.lowest, levels.highest)
    return (np.int32(23 - levels.mantissa_bits), *map(np.float32, limits))


_E4M3 = _numbers(E4M3_LEVELS)


def _run(function: Callable[..., None], panel: Panel, *arguments: Any) -> None:
    """Rows do not depend on each other, so the result is the same for any number of threads."""
    # The kernels index `lower` flat: in numba every slice costs an atomic reference count.
    arrays = [
        tensor.numpy() for tensor in (panel.weights, panel.carried, panel.lower.flatten(), panel.pivots)
    ]
    tiles = len(panel.weights) * panel.weights.shape[2] // WIDTH
    threads = min(torch.get_num_threads(), tiles // _TILES_PER_THREAD)
    if threads <= 1:
        function(0, tiles, *arrays, *arguments)
        return
    edges = [tiles * share // threads for share in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda first, last: function(first, last, *arrays, *arguments), edges, edges[1:]))


@inlined
def _magnitude(values: Any) -> Any:
    return from_bits(to_bits(values) & 0x7FFFFFFF)


@inlined
def _nearest(values: Any, levels: Any) -> Any:
    """The nearest level and its index."""
    dropped_bits, smallest_normal, lowest, highest = levels
    clipped = minimum(maximum(values, lowest), highest)
    size = _magnitude(clipped)
    # Adding a power of two this large leaves only the small type's mantissa, ties to even.
    exponent = to_bits(maximum(size, smallest_normal)) & 0x7F800000
    rounder = from_bits(exponent + (dropped_bits << 23))
    level = (size + rounder) - rounder
    binades = exponent - to_bits(minimum(rounder, smallest_normal))
    level_index = to_bits(size + rounder) - to_bits(rounder) + (binades >> dropped_bits)
    # The highest level need not belong to the float type: ROCmFP4 has 10 in place of 12.
    to_top, to_level = _magnitude(size - highest), _magnitude(size - level)
    level_index = if_less(to_top, to_level, level_index + 1, level_index)
    level = if_less(to_top, to_level, highest, level)
    return if_less(clipped, 0.0, 0.0 - level, level), if_less(clipped, 0.0, 0 - level_index, level_index)


@inlined
def _scale_value(code: Any) -> Any:
    normal = from_bits((code << 20) + (120 << 23))
    return minimum(normal, normal * 2.0 - 2.0**-6)


@inlined
def _add_errors(total: Any, lower: Any, factor: int, errors: Any, error: int, count: int) -> Any:
    """Add `count` products of factors and errors, which begin at these places in the flat arrays."""
    for i in range(count):
        total = total + load(errors, error + i * WIDTH) * lower[np.uintp(factor + i)]
    return total


@inlined
def _add_errors_to_four(
    sums: Any, at: int, lower: Any, factor: int, stride: int, errors: Any, count: int
) -> None:
    """`_add_errors` for four neighbouring columns. Sums that do not wait for each other keep the CPU busy."""
    a, b = load(sums, at), load(sums, at + WIDTH)
    c, d = load(sums, at + 2 * WIDTH), load(sums, at + 3 * WIDTH)
    for i in range(count):
        error = load(errors, i * WIDTH)
        a = a + error * lower[np.uintp(factor + i)]
        b = b + error * lower[np.uintp(factor + stride + i)]
        c = c + error * lower[np.uintp(factor + 2 * stride + i)]
        d = d + error * lower[np.uintp(factor + 3 * stride + i)]
    store(sums, at, a)
    store(sums, at + WIDTH, b)
    store(sums, at + 2 * WIDTH, c)
    store(sums, at + 3 * WIDTH, d)


@kernel
def _round_searching(
    first_tile: int,
    last_tile: int,
    weights: Any,
    carried: Any,
    lower: Any,
    pivots: Any,
    levels: Any,
    units: Any,
    lowest_code: int,
    candidates: Any,
    indices: Any,
    codes: Any,
) -> None:
    _, columns, rows = weights.shape
    group = columns // codes.shape[1]
    errors = np.empty(columns * WIDTH, np.float32)
    own, aims = np.empty(group * WIDTH, np.float32), np.empty(group * WIDTH, np.float32)
    trials = np.empty(len(candidates) * group * WIDTH, np.float32)
    steps = np.empty(len(candidates) * WIDTH, np.float32)
    reciprocals, costs = np.empty_like(steps), np.empty_like(steps)
    for tile in range(first_tile, last_tile):
        matrix, row = divmod(tile * WIDTH, rows)
        unit = units[matrix]
        for first in range(0, columns, group):
            at = (matrix * columns + first) * rows + row
            corner = (matrix * columns + first) * columns + first
            for j in range(group):
                store(own, j * WIDTH, load(weights, at + j * rows))
                store(aims, j * WIDTH, load(carried, at + j * rows))
            for j in range(0, group, 4):
                _add_errors_to_four(
                    aims, j * WIDTH, lower, corner + j * columns - first, columns, errors, first
                )

            # The largest of the weights that the group would take if it were not rounded.
            largest = _magnitude(load(own, 0) + load(aims, 0))
            for j in range(group):
                weight, carry = load(own, j * WIDTH), load(aims, j * WIDTH)
                shift = _add_errors(carry, lower, corner + j * columns, trials, 0, j)
                store(trials, j * WIDTH, 0.0 - shift)
                store(aims, j * WIDTH, weight + carry)
                largest = maximum(largest, _magnitude(weight + shift))
            plain = _nearest(largest / (levels[3] * unit), _E4M3)[1]

            for c in range(len(candidates)):
                code = minimum(maximum(plain + candidates[c], lowest_code), HIGHEST_SCALE_CODE)
                step = _scale_value(code) * unit
                store(steps, c * WIDTH, step)
                store(reciprocals, c * WIDTH, 1.0 / step)
            costs[:] = 0
            # Candidates are the inner loop because they do not wait for each other.
            for j in range(group):
                factor, pivot = corner + j * columns, pivots[matrix, first + j]
                for c in range(len(candidates)):
                    aim = _add_errors(load(aims, j * WIDTH), lower, factor, trials, c * group * WIDTH, j)
                    value = _nearest(aim * load(reciprocals, c * WIDTH), levels)[0] * load(steps, c * WIDTH)
                    store(trials, (c * group + j) * WIDTH, load(own, j * WIDTH) - value)
                    store(costs, c * WIDTH, load(costs, c * WIDTH) + (aim - value) * (aim - value) * pivot)

            best, least = plain + candidates[0], load(costs, 0)
            for c in range(1, len(candidates)):
                best = if_less(load(costs, c * WIDTH), least, plain + candidates[c], best)
                least = minimum(load(costs, c * WIDTH), least)
            best = minimum(maximum(best, lowest_code), HIGHEST_SCALE_CODE)
            store_bytes(codes, (matrix * columns + first) // group * rows + row, best)

            step = _scale_value(best) * unit
            reciprocal = 1.0 / step
            for j in range(group):
                aim = _add_errors(
                    load(aims, j * WIDTH), lower, corner + j * columns, errors, first * WIDTH, j
                )
                level, level_index = _nearest(aim * reciprocal, levels)
                error = load(own, j * WIDTH) - level * step
                store(errors, (first + j) * WIDTH, error)
                store(weights, at + j * rows, error)
                store_bytes(indices, at + j * rows, level_index)


@kernel
def _round_fixed(
    first_tile: int,
    last_tile: int,
    weights: Any,
    carried: Any,
    lower: Any,
    pivots: Any,
    levels: Any,
    steps: Any,
    offsets: Any,
    indices: Any,
) -> None:
    _, columns, rows = weights.shape
    errors = np.empty(columns * WIDTH, np.float32)
    for tile in range(first_tile, last_tile):
        matrix, row = divmod(tile * WIDTH, rows)
        for j in range(columns):
            at = (matrix * columns + j) * rows + row
            weight, step, offset = load(weights, at), load(steps, at), load(offsets, at)
            aim = weight + _add_errors(
                load(carried, at), lower, (matrix * columns + j) * columns, errors, 0, j
            )
            level, level_index = _nearest(
                if_less(_magnitude(step), 2.0**-149, step, (aim - offset) / step), levels
            )
            error = weight - (level * step + offset)
            store(errors, j * WIDTH, error)
            store(weights, at, error)
            store_bytes(indices, at, level_index)
