"""How each ggml type stores its scales, and how they are chosen.

Values are [columns, rows], as the kernels take them. Scales are uint8 symbols [blocks, count, rows].
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np

from fp4mix.quantize.formats.ggml_layouts import IntegerGrid
from fp4mix.quantize.grids import E4M3_VALUES

# Half the E4M3 value of a scale byte. llama.cpp reads the bytes from 127 up as zero.
SCALE_OF_BYTE = np.where(np.arange(256) < 127, E4M3_VALUES / 2, 0).astype(np.float32)
_RISING_SCALES = np.append(SCALE_OF_BYTE[:127], np.float32(np.inf))
_LARGEST_HALF = float(np.finfo(np.float16).max)
_UNIT_REFITS = 2
# They keep the least-squares system solvable when one column has all the importance, or none has any.
_RIDGE, _TINY = 1.00001, 1e-60

# The step and the shift of every group, each [groups, rows].
Lines = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Scales(ABC):
    grid: IntegerGrid
    # The values that share a step, and the groups in a block.
    group: int
    groups: int

    @abstractmethod
    def fit(self, columns: np.ndarray, importance: np.ndarray, search: bool) -> np.ndarray:
        """The symbols. Without `search` they come from each group's extremes alone."""

    @abstractmethod
    def lines(self, symbols: np.ndarray) -> Lines:
        """What the symbols stand for."""

    def are_valid(self, symbols: np.ndarray) -> bool:
        with np.errstate(invalid="ignore"):
            return all(np.isfinite(each).all() for each in self.lines(symbols))

    def _free_lines(self, columns: np.ndarray, importance: np.ndarray, search: bool) -> Lines:
        """The lines that would be best if they could be stored exactly, as [blocks, groups, rows]."""
        from fp4mix.quantize.kernels.ggml import fit_lines

        low, high = self.grid.low, self.grid.high
        ends = [(low, high)]
        if search and low < 0:
            ends += [(end, high) for end in np.linspace(low - 1.2, 0.84 * low, 24)]
        elif search:
            ends += product((low - 0.6, low, low + 0.4), np.linspace(0.88 * high, high + 1.2, 11))
        steps, shifts = np.empty((2, len(columns) // self.group, columns.shape[1]), np.float32)
        fit_lines(columns, importance, self.grid, np.array(ends, np.float32), steps, shifts)
        shape = (-1, self.groups, columns.shape[1])
        return steps.reshape(shape), shifts.reshape(shape)

    def _errors(self, columns: np.ndarray, importance: np.ndarray, lines: Lines) -> np.ndarray:
        from fp4mix.quantize.kernels.ggml import measure_groups

        errors = np.empty_like(lines[0])
        measure_groups(columns, importance, *lines, self.grid, errors)
        return errors.reshape(-1, self.groups, columns.shape[1])


class ByteScales(Scales):
    """A small float a group: ROCmFPX and NVFP4."""

    def fit(self, columns: np.ndarray, importance: np.ndarray, search: bool) -> np.ndarray:
        from fp4mix.quantize.kernels.ggml import choose_scale_bytes

        chosen = np.empty((len(columns) // self.group, columns.shape[1]), np.uint8)
        choose_scale_bytes(columns, importance, _RISING_SCALES, self.grid, search, chosen)
        return chosen.reshape(-1, self.groups, columns.shape[1])

    def lines(self, symbols: np.ndarray) -> Lines:
        return _lines(SCALE_OF_BYTE[symbols])

    def are_valid(self, symbols: np.ndarray) -> bool:
        return bool((symbols < 127).all())


class HalfScales(Scales):
    """An F16 step a block, and an F16 minimum if the grid starts at zero: Q8_0, Q5_0 and Q5_1."""

    def fit(self, columns: np.ndarray, importance: np.ndarray, search: bool) -> np.ndarray:
        plain = self._symbols(*self._free_lines(columns, importance, False))
        if not search:
            return plain
        found = self._symbols(*self._free_lines(columns, importance, True))
        before, after = (self._errors(columns, importance, self.lines(each)) for each in (plain, found))
        return np.where(after < before, found, plain)

    def lines(self, symbols: np.ndarray) -> Lines:
        halves = _read_halves(symbols)
        return _lines(halves[:, :1], -halves[:, 1:] if self.grid.low == 0 else None)

    def _symbols(self, steps: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        return _half_bytes(np.concatenate([steps, -shifts], axis=1) if self.grid.low == 0 else steps)


class NestedScales(Scales):
    """Each group's step is a small multiple of its block's F16 unit, and so is its shift: the K-quants.

    The symbols are the units, the steps' multiples, and the shifts' if the grid starts at zero.
    """

    def fit(self, columns: np.ndarray, importance: np.ndarray, search: bool) -> np.ndarray:
        steps, shifts = self._free_lines(columns, importance, search)
        if self.grid.low == 0:
            wanted, (least, most) = np.maximum(np.stack([steps, shifts], axis=1), 0), (0, 63)
            unit_bytes = _half_bytes(wanted.max(axis=2) / most)
            moves: Iterable[tuple[int, ...]] = product((-2, -1, 0, 1, 2), repeat=2)
        else:
            wanted, (least, most) = steps[:, None], (-128, 127)
            peaks = np.where(-steps.min(axis=1) > steps.max(axis=1), steps.min(axis=1), steps.max(axis=1))
            unit_bytes = _half_bytes(peaks[:, None] / least)
            moves = product(range(-4, 5))
        units = _read_halves(unit_bytes)[:, :, None]
        ideal = np.rint(np.divide(wanted, units, out=np.zeros_like(wanted), where=units != 0))
        best = np.clip(ideal, least, most)
        if search:
            lowest = self._errors(columns, importance, _lines(*(best * units).swapaxes(0, 1)))
            for move in filter(any, moves):
                tried = np.clip(ideal + np.array(move, np.float32)[:, None, None], least, most)
                errors = self._errors(columns, importance, _lines(*(tried * units).swapaxes(0, 1)))
                best, lowest = np.where((errors < lowest)[:, None], tried, best), np.minimum(errors, lowest)
            lowest = lowest.sum(axis=1, keepdims=True)
            for _ in range(_UNIT_REFITS):
                tried = self._refit_units(columns, importance, best, _read_halves(unit_bytes))
                lines = _lines(*(best * _read_halves(tried)[:, :, None]).swapaxes(0, 1))
                errors = self._errors(columns, importance, lines).sum(axis=1, keepdims=True)
                unit_bytes, lowest = np.where(errors < lowest, tried, unit_bytes), np.minimum(errors, lowest)
        multiples = best.astype(np.int8).view(np.uint8).reshape(len(best), -1, columns.shape[1])
        return np.concatenate([unit_bytes, multiples], axis=1)

    def _refit_units(
        self, columns: np.ndarray, importance: np.ndarray, multiples: np.ndarray, units: np.ndarray
    ) -> np.ndarray:
        """The bytes of the units after least squares, with levels and multiples held.

        The multiples are too coarse to hit a weight whose input dwarfs the others', and the units are not.
        """
        from fp4mix.quantize.kernels.ggml import sum_groups

        lines = _lines(*(multiples * units[:, :, None]).swapaxes(0, 1))
        sums = np.empty((6, *lines[0].shape), np.float32)
        sum_groups(columns, importance, *lines, self.grid, sums)
        weight, levels, levels2, misses, _, products = sums.reshape(6, *multiples[:, 0].shape).astype(
            np.float64
        )
        of_step, of_shift = multiples[:, 0], -multiples[:, -1] * (self.grid.low == 0)
        a = (of_step**2 * levels2).sum(axis=1) * _RIDGE + _TINY
        b = (of_step * of_shift * levels).sum(axis=1)
        c = (of_shift**2 * weight).sum(axis=1) * _RIDGE + _TINY
        u, v = (of_step * products).sum(axis=1), (of_shift * misses).sum(axis=1)
        moves = np.stack([c * u - b * v, a * v - b * u], axis=1) / (a * c - b * b)[:, None]
        return _half_bytes(units + moves[:, : units.shape[1]])

    def lines(self, symbols: np.ndarray) -> Lines:
        kinds = 2 if self.grid.low == 0 else 1
        units = _read_halves(symbols[:, : 2 * kinds])[:, :, None]
        multiples = symbols[:, 2 * kinds :].view(np.int8).reshape(len(symbols), kinds, self.groups, -1)
        return _lines(*(units * multiples).swapaxes(0, 1))


def _lines(steps: np.ndarray, shifts: np.ndarray | None = None) -> Lines:
    flat = np.ascontiguousarray(steps).reshape(-1, steps.shape[-1])
    return flat, np.zeros_like(flat) if shifts is None else np.ascontiguousarray(shifts).reshape(flat.shape)


def _half_bytes(numbers: np.ndarray) -> np.ndarray:
    """[blocks, n, rows] as the low and high bytes of F16, [blocks, 2n, rows]."""
    bits = np.clip(numbers, -_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).view(np.uint16)
    return np.stack([bits & 255, bits >> 8], axis=2).astype(np.uint8).reshape(len(bits), -1, bits.shape[2])


def _read_halves(symbols: np.ndarray) -> np.ndarray:
    bits = symbols[:, 0::2] | (symbols[:, 1::2].astype(np.uint16) << 8)
    return bits.view(np.float16).astype(np.float32)
