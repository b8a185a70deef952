"""The tensor types of GGUF files, by the name that recipes use. Importing loads neither numba nor torch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fp4mix.errors import InputError
from fp4mix.quantize.formats.base import Format, Parts, PartSpecs
from fp4mix.quantize.formats.ggml_layouts import (
    INT8_LEVELS,
    Bits,
    IntegerGrid,
    five_bit_codes,
    in_planes,
    in_sequence,
    k_quant_scales,
    move_table,
    sign_and_magnitude,
)
from fp4mix.quantize.formats.ggml_scales import ByteScales, HalfScales, NestedScales, Scales
from fp4mix.quantize.formats.nvfp4 import global_scale_for
from fp4mix.quantize.grids import FixedScales, Grid, Levels, Rounded, SearchedScales
from fp4mix.quantize.kernels.magnitude import absolute_max

if TYPE_CHECKING:
    from torch import Tensor

_LANES = 16
# Rows encoded at once. A power of two would put every column in the same cache set.
_RUN = 15 * _LANES
_UNPACKING = [2, 3, 0, 1, 4]
# The scale bytes that error feedback tries, counted from the one that puts a group's largest weight on top.
_COARSE_GRID_CANDIDATES = (0, -1, 1, -2, 2, -3, 3, -4, 4, 5, 6)
_FINE_GRID_CANDIDATES = (0, 1, -1, 2, 3)


class GgmlFormat(Format):
    """The part "weight" is the tensor as the file holds it, one row of the matrix a row."""

    type_id: int
    # The bytes that `row_multiple` values take.
    block_bytes: int
    # What llama.cpp uses when a row does not hold whole blocks.
    fallback = "f16"

    @property
    def needs_fork(self) -> bool:
        """Whether stock llama.cpp refuses the type."""
        return "rocmfp" in self.name

    def fault(self, parts: Mapping[str, np.ndarray]) -> str | None:
        """What in these stored rows llama.cpp would refuse, or its builds would disagree on."""
        return None if np.isfinite(absolute_max(parts["weight"])) else "a value is not finite"


class Half(GgmlFormat):
    name, type_id, block_bytes = "f16", 1, 2

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        return {"weight": ("F16", (rows, columns))}

    def encode(
        self, weight: np.ndarray, amax: float, *, search: bool = False, importance: np.ndarray | None = None
    ) -> Parts:
        if (largest := absolute_max(weight)) > float(np.finfo(np.float16).max):
            raise InputError(f"A weight of {largest:g} does not fit in F16. Give its tensor `format: keep`.")
        return {"weight": weight.astype(np.float16)}

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> None:
        return None

    def decode(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        return parts["weight"].view(np.float16).astype(np.float32)


class BlockFormat(GgmlFormat):
    """Blocks of codes and scales. A value is `step * level - shift`, with a step and shift for each group."""

    def __init__(
        self,
        name: str,
        type_id: int,
        scales: Scales,
        levels: Sequence[int],
        code_bits: Iterable[Bits],
        scale_bits: Iterable[Bits],
        fallback: str = "f16",
    ) -> None:
        self.name, self.type_id, self.scales, self.fallback = name, type_id, scales, fallback
        self.row_multiple = scales.group * scales.groups
        self._code_moves, self._scale_moves = move_table(code_bits), move_table(scale_bits)
        self.block_bytes = int(max(self._code_moves[:, 2].max(), self._scale_moves[:, 2].max())) + 1
        self._level_of_code = np.array(levels, np.float32)
        self._code_of_level = np.zeros(256, np.uint8)
        # Backwards, so that zero gets its first code.
        for code, level in reversed(list(enumerate(levels))):
            self._code_of_level[level] = code

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        return {"weight": ("U8", (rows, columns // self.row_multiple * self.block_bytes))}

    def encode(
        self, weight: np.ndarray, amax: float, *, search: bool = False, importance: np.ndarray | None = None
    ) -> Parts:
        from fp4mix.quantize.kernels.ggml import round_to_codes

        search = search or importance is not None
        weighting = scaled_importance(importance, weight.shape[1])
        packed = np.empty(self.part_specs(*weight.shape)["weight"][1], np.uint8)
        for run in _runs(len(weight)):
            columns = as_columns(weight[run].astype(np.float32, order="C"))
            if self.has_global_scale:
                columns /= self.tensor_scale(amax)
            symbols, codes = self.scales.fit(columns, weighting, search), np.empty(columns.shape, np.uint8)
            round_to_codes(columns, *self.scales.lines(symbols), self.scales.grid, self._code_of_level, codes)
            packed[run] = self.pack(codes, symbols)[: len(packed[run])]
        return self.parts(packed, amax)

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid:
        scales, largest, (batch, rows, _) = self.scales, amaxes.tolist(), weights.shape
        # As a small float type whose subnormal numbers are 1 apart.
        smallest_normal = scales.grid.doubles_at / 2
        levels = Levels(int(math.log2(smallest_normal)), smallest_normal, scales.grid.low, scales.grid.high)

        def pack(rounded: Rounded, symbols: Sequence[np.ndarray] = ()) -> list[Parts]:
            searched = (each.T.reshape(-1, scales.groups, rows) for each in rounded.scale_codes.cpu().numpy())
            codes = (self.codes_of_levels(each).T for each in rounded.level_indices.cpu().numpy())
            packed = map(np.ascontiguousarray, map(self.pack, codes, symbols or searched))
            return list(map(self.parts, packed, largest))

        if isinstance(scales, ByteScales):
            units = weights.new_tensor([self.tensor_scale(amax) / 2 for amax in largest])
            candidates = _COARSE_GRID_CANDIDATES if scales.grid.high < 16 else _FINE_GRID_CANDIDATES
            return Grid(levels, SearchedScales(scales.group, units, 1, candidates), pack)
        fitted = [
            scales.fit(as_columns(matrix), scaled_importance(energy, len(energy)), True)[:, :, :rows]
            for matrix, energy in zip(
                weights.cpu().numpy(), energies.expand(batch, -1).cpu().numpy(), strict=True
            )
        ]
        lines = weights.new_tensor(np.array([scales.lines(each) for each in fitted])).mT
        return Grid(levels, FixedScales(lines[:, 0], -lines[:, 1]), partial(pack, symbols=fitted))

    def decode(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        from fp4mix.quantize.kernels.ggml import codes_to_values

        packed = parts["weight"]
        values = np.empty((len(packed), packed.shape[1] // self.block_bytes * self.row_multiple), np.float32)
        for run in _runs(len(packed)):
            codes, symbols = self.unpack(packed[run])
            codes_to_values(codes, self._level_of_code, *self.scales.lines(symbols), values[run])
        if self.has_global_scale:
            values *= parts["scale"].reshape(())
        return values

    def fault(self, parts: Mapping[str, np.ndarray]) -> str | None:
        codes, symbols = self.unpack(parts["weight"])
        if self.has_global_scale and not 0 < parts["scale"].item() < np.inf:
            return "its scale tensor is not a positive number"
        if not self.scales.are_valid(symbols):
            return "a block's scale is not a valid number"
        off_grid = np.flatnonzero(self._level_of_code < self.scales.grid.low)
        return next(
            (f"it has code {code}, which is never written" for code in off_grid if code in codes), None
        )

    def tensor_scale(self, amax: float) -> np.float32:
        """What the whole matrix is divided by before it is rounded."""
        return np.float32(global_scale_for(amax, search=True) if self.has_global_scale else 1)

    def parts(self, packed: np.ndarray, amax: float) -> Parts:
        return {"weight": packed}

    def codes_of_levels(self, indices: np.ndarray) -> np.ndarray:
        """From int8 numbers that count levels outward from zero, and are negative below it."""
        magnitudes = np.unique(np.abs(self._level_of_code)).astype(np.int64)
        level_index = np.array(INT8_LEVELS)
        level_of_index = np.sign(level_index) * magnitudes.take(np.abs(level_index), mode="clip")
        return self._code_of_level[level_of_index][indices.view(np.uint8)]

    def pack(self, codes: np.ndarray, symbols: np.ndarray) -> np.ndarray:
        """The stored bytes of each row, from codes [columns, rows] and the symbols of the scales."""
        from fp4mix.quantize.kernels.ggml import move_bits

        rows = codes.shape[1]
        blocks = np.zeros((len(symbols), self.block_bytes, rows), np.uint8)
        move_bits(np.ascontiguousarray(codes).reshape(len(symbols), -1, rows), self._code_moves, blocks)
        move_bits(np.ascontiguousarray(symbols), self._scale_moves, blocks)
        return blocks.reshape(-1, rows).T

    def unpack(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The codes [columns, rows] and the symbols of the scales."""
        from fp4mix.quantize.kernels.ggml import move_bits

        blocks = packed.T.copy().reshape(-1, self.block_bytes, len(packed))
        found = []
        for moves in (self._code_moves, self._scale_moves):
            found.append(np.zeros((len(blocks), moves[:, 0].max() + 1, len(packed)), np.uint8))
            move_bits(blocks, np.ascontiguousarray(moves[:, _UNPACKING]), found[-1])
        return found[0].reshape(-1, len(packed)), found[1]


class ScaledBlockFormat(BlockFormat):
    """The same, with an F32 tensor `<name>.scale` that llama.cpp multiplies the product by."""

    has_global_scale = True

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        return {**super().part_specs(rows, columns), "scale": ("F32", ())}

    def parts(self, packed: np.ndarray, amax: float) -> Parts:
        return {"weight": packed, "scale": np.asarray(self.tensor_scale(amax))}


def as_columns(values: np.ndarray) -> np.ndarray:
    """F32 rows as the kernels take them: transposed, and filled up with rows of zeros."""
    from fp4mix.quantize.kernels.ggml import transpose

    columns = np.zeros((values.shape[1], len(values) + -len(values) % _LANES), np.float32)
    transpose(np.require(values, requirements=["C", "W"]), columns)
    return columns


def scaled_importance(importance: np.ndarray | None, columns: int) -> np.ndarray:
    """Scaled by a power of two to at most 1, so that sums of errors neither overflow nor vanish."""
    if importance is None or not importance.max() > 0:
        return np.ones(columns, np.float32)
    return np.ldexp(np.maximum(importance, 0), -np.frexp(importance.max())[1]).astype(np.float32)


def _runs(rows: int) -> Iterator[slice]:
    return (slice(first, first + _RUN) for first in range(0, rows, _RUN))


def _rocmfpx(name: str, type_id: int, grid: IntegerGrid, groups: int, levels: Sequence[int]) -> BlockFormat:
    bits = (len(levels) - 1).bit_length()
    codes = in_planes(32, 0, 4, 16, 0) if bits == 4 else in_sequence(32, bits, 0)
    scales = ByteScales(grid, 32 // groups, groups)
    return BlockFormat(name, type_id, scales, levels, codes, in_sequence(groups, 8, 4 * bits))


def _nvfp4(kind: type[BlockFormat], name: str) -> BlockFormat:
    scales = ByteScales(IntegerGrid(-12.0, 12.0, 4.0, 8.0), 16, 4)
    levels = sign_and_magnitude((0, 1, 2, 3, 4, 6, 8, 12))
    return kind(name, 40, scales, levels, in_planes(64, 0, 4, 8, 4), in_sequence(4, 8, 0), fallback="q5_0")


_ROCMFP4_GRID = IntegerGrid(-10.0, 10.0, 4.0)
_ROCMFP4_LEVELS = sign_and_magnitude((0, 1, 2, 3, 4, 6, 8, 10))
# Code 32 is -32 in some builds and 0 in others. The grid ends at -31, so it is never written.
_SIX_BIT_LEVELS = (*range(32), -32, *range(-1, -32, -1))

_FORMATS = (
    _rocmfpx("q4_0_rocmfp4", 100, _ROCMFP4_GRID, 2, _ROCMFP4_LEVELS),
    _rocmfpx("q4_0_rocmfp4_fast", 101, _ROCMFP4_GRID, 1, _ROCMFP4_LEVELS),
    _rocmfpx("q6_0_rocmfpx", 102, IntegerGrid(-31.0, 31.0), 2, _SIX_BIT_LEVELS),
    _rocmfpx("q8_0_rocmfpx", 103, IntegerGrid(-127.0, 127.0), 1, INT8_LEVELS),
    _rocmfpx("q3_0_rocmfpx", 104, IntegerGrid(-4.0, 4.0, 2.0), 2, sign_and_magnitude((0, 1, 2, 4))),
    _nvfp4(ScaledBlockFormat, "ggml-nvfp4"),
    _nvfp4(BlockFormat, "ggml-nvfp4-unscaled"),
    BlockFormat(
        "q4_k",
        12,
        NestedScales(IntegerGrid(0.0, 15.0), 32, 8),
        range(16),
        in_planes(256, 0, 4, 32, 16),
        k_quant_scales(),
        fallback="q5_0",
    ),
    BlockFormat(
        "q5_k",
        13,
        NestedScales(IntegerGrid(0.0, 31.0), 32, 8),
        range(32),
        in_planes(256, 4, 1, 32, 16) + in_planes(256, 0, 4, 32, 48),
        k_quant_scales(),
        fallback="q5_1",
    ),
    BlockFormat(
        "q6_k",
        14,
        NestedScales(IntegerGrid(-32.0, 31.0), 16, 16),
        range(-32, 32),
        in_planes(256, 0, 4, 64, 0) + in_planes(256, 4, 2, 32, 128),
        in_sequence(2, 8, 208) + in_sequence(16, 8, 192, first=2),
        fallback="q8_0",
    ),
    BlockFormat(
        "q5_0",
        6,
        HalfScales(IntegerGrid(-16.0, 15.0), 32, 1),
        range(-16, 16),
        five_bit_codes(2),
        in_sequence(2, 8, 0),
    ),
    BlockFormat(
        "q5_1",
        7,
        HalfScales(IntegerGrid(0.0, 31.0), 32, 1),
        range(32),
        five_bit_codes(4),
        in_sequence(4, 8, 0),
    ),
    BlockFormat(
        "q8_0",
        8,
        HalfScales(IntegerGrid(-127.0, 127.0), 32, 1),
        INT8_LEVELS,
        in_sequence(32, 8, 2),
        in_sequence(2, 8, 0),
    ),
    Half(),
)

GGUF_FORMATS: dict[str, GgmlFormat] = {number_format.name: number_format for number_format in _FORMATS}


def format_for_rows(wanted: GgmlFormat, columns: int) -> GgmlFormat:
    """`wanted`, or the type that takes its place when rows of this length do not hold whole blocks."""
    while columns % wanted.row_multiple:
        wanted = GGUF_FORMATS[wanted.fallback]
    return wanted
