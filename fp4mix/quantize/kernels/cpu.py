"""The compiled loops behind NVFP4 and FP8. Each reads its input once, on the calling thread."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from fp4mix.quantize.grids import (
    BLOCK,
    E2M1_MAX,
    E4M3_MAX,
    E4M3_VALUES,
    HIGHEST_SCALE_CODE,
    LOWEST_SCALE_CODE,
    SEARCH_OFFSETS,
    UNIT_SCALE_CODE,
    relative_importance,
)
from fp4mix.quantize.kernels.simd import (
    WIDTH,
    from_bits,
    if_less,
    inlined,
    kernel,
    load,
    load_bytes,
    load_columns,
    load_nibbles,
    maximum,
    minimum,
    scale_and_add,
    store,
    store_bytes,
    store_pairs,
    to_bits,
    total,
    zeros,
)

# NVFP4 is encoded 16 blocks at a time, one in each lane.
TILE = WIDTH * BLOCK
_SMALLEST_FLOAT = 2.0**-149
_OFFSETS = np.array(SEARCH_OFFSETS, np.int32)
_BITS_OF_2_TO_23 = 0x4B000000


def encode_nvfp4(
    weight: np.ndarray, global_scale: np.ndarray, search: bool, importance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The packed E2M1 codes and the E4M3 codes of the block scales, both as uint8."""
    rows, columns = weight.shape
    if columns % BLOCK:
        raise ValueError(f"NVFP4 needs a row length that is a multiple of {BLOCK}, not {columns}")
    values = _readable(weight.reshape(1, -1), TILE)[0]
    packed = np.empty(values.size // 2, np.uint8)
    scales = np.empty(values.size // BLOCK, np.uint8)
    if not search:
        _encode_nvfp4_plain(values, global_scale[()], packed.view(np.int32), scales)
    else:
        # A tile may run past the end of a row, so the first columns are repeated after the last.
        wrapped = np.resize(relative_importance(importance, columns), columns + TILE)
        _encode_nvfp4_searching(values, global_scale[()], wrapped, packed.view(np.int32), scales)
    return (
        packed[: weight.size // 2].reshape(rows, columns // 2),
        scales[: weight.size // BLOCK].reshape(rows, columns // BLOCK),
    )


def decode_nvfp4(packed: np.ndarray, scales: np.ndarray, global_scale: np.ndarray) -> np.ndarray:
    decoded = np.empty(_nvfp4_shape(packed, scales), np.float32)
    _decode_nvfp4(_frozen(packed), _frozen(scales).ravel(), _steps(global_scale), decoded)
    return decoded


def nvfp4_error(
    weight: np.ndarray, packed: np.ndarray, scales: np.ndarray, global_scale: np.ndarray
) -> tuple[float, float] | None:
    """`Format.squared_error`, or None if F32 cannot hold the squares."""
    _require_shape("the weight", weight, _nvfp4_shape(packed, scales))
    values = _readable(weight, BLOCK)
    return _if_in_range(*_nvfp4_error(values, _frozen(packed), _frozen(scales).ravel(), _steps(global_scale)))


def encode_fp8(weight: np.ndarray, row_scales: np.ndarray) -> np.ndarray:
    """The E4M3 codes, as uint8."""
    values = _readable(weight, WIDTH)
    codes = np.empty(values.shape, np.uint8)
    _encode_fp8(values, _frozen(row_scales), codes)
    return np.ascontiguousarray(codes[:, : weight.shape[1]])


def decode_fp8(codes: np.ndarray, row_scales: np.ndarray) -> np.ndarray:
    padded = _padded(codes, WIDTH)
    decoded = np.empty(padded.shape, np.float32)
    _decode_fp8(padded, _frozen(row_scales), decoded)
    return np.ascontiguousarray(decoded[:, : codes.shape[1]])


def fp8_error(weight: np.ndarray, codes: np.ndarray, row_scales: np.ndarray) -> tuple[float, float] | None:
    """`Format.squared_error`, or None if F32 cannot hold the squares."""
    _require_shape("the weight", weight, codes.shape)
    return _if_in_range(*_fp8_error(_readable(weight, WIDTH), _padded(codes, WIDTH), _frozen(row_scales)))


def _require_shape(role: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    # The kernels check no bounds.
    if array.shape != shape:
        raise ValueError(f"{role} has shape {array.shape}, not {shape}")


def _nvfp4_shape(packed: np.ndarray, scales: np.ndarray) -> tuple[int, int]:
    rows, blocks = scales.shape
    _require_shape("the packed weight", packed, (rows, blocks * BLOCK // 2))
    return rows, blocks * BLOCK


def _steps(global_scale: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return E4M3_VALUES * global_scale


def _if_in_range(error: float, energy: float) -> tuple[float, float] | None:
    return (error, energy) if energy > 1e-20 and math.isfinite(error + energy) else None


def _frozen(array: np.ndarray) -> np.ndarray:
    # numba would compile a kernel once for writable arrays and again for read-only ones.
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _readable(matrix: np.ndarray, multiple: int) -> np.ndarray:
    """The matrix as `load` takes it, each row filled with zeros to a multiple."""
    is_bf16 = matrix.dtype == ml_dtypes.bfloat16
    values = matrix.view(np.uint16) if is_bf16 else matrix.astype(np.float32, copy=False)
    return _padded(values, multiple)


def _padded(matrix: np.ndarray, multiple: int) -> np.ndarray:
    missing = -matrix.shape[1] % multiple
    return _frozen(np.pad(matrix, ((0, 0), (0, missing))) if missing else matrix)


@inlined
def _magnitude(values: Any) -> Any:
    return from_bits(to_bits(values) & 0x7FFFFFFF)


@inlined
def _binade(magnitude: Any, smallest: float) -> Any:
    """The power of two at or below the magnitude, but no less than `smallest`."""
    return from_bits(to_bits(maximum(magnitude, smallest)) & 0x7F800000)


@inlined
def _e2m1_code(values: Any) -> Any:
    """The code, in the low bits of the float 2^23.

    Against the magnitude, the code is the lowest of four straight lines. Adding 2^23 rounds, ties to even.
    """
    magnitude = _magnitude(values)
    below_four = minimum(scale_and_add(magnitude, 2.0, 2.0**23), magnitude + (2.0**23 + 2))
    from_four = minimum(scale_and_add(magnitude, 0.5, 2.0**23 + 4), 2.0**23 + 7)
    code = to_bits(minimum(below_four, from_four))
    # As in ModelOpt, -0.0 gets no sign and any other negative does.
    return if_less(values, 0.0, code | 8, code)


@inlined
def _e4m3_code(magnitude: Any) -> Any:
    clipped = minimum(magnitude, E4M3_MAX)
    binade = _binade(clipped, 2.0**-6)
    # This sum has room for three bits of mantissa, so its low bits count eighths of the binade.
    eighths = to_bits(scale_and_add(binade, 2.0**20, clipped)) & 31
    return eighths + (to_bits(binade) >> 20) - (121 << 3)


@inlined
def _scale_value(code: Any) -> Any:
    """The value of an E4M3 code that is positive and normal."""
    return from_bits((code << 20) + (120 << 23))


@inlined
def _value(code: Any, exponent_bits: int, mantissa_bits: int) -> Any:
    """The value of the code in the low bits."""
    sign_bit = exponent_bits + mantissa_bits
    bias = (1 << (exponent_bits - 1)) - 1
    as_normal = from_bits(((code & ((1 << sign_bit) - 1)) << (23 - mantissa_bits)) + ((127 - bias) << 23))
    # The second is right for subnormal codes, and is the smaller only for those.
    magnitude = minimum(as_normal, as_normal + as_normal - 2.0 ** (1 - bias))
    return from_bits(to_bits(magnitude) | ((code >> sign_bit) << 31))


@inlined
def _nvfp4_block(packed: Any, scales: Any, steps: Any, block: int) -> Any:
    return _value(load_nibbles(packed, block * (BLOCK // 2)), 2, 1) * steps[scales[np.uintp(block)]]


@inlined
def _fp8_run(codes: Any, start: int, scale: Any) -> Any:
    value = _value(load_bytes(codes, start), 4, 3)
    return if_less(E4M3_MAX, _magnitude(value), np.nan, value) * scale


@inlined
def _plain_scale_code(columns: Any, global_scale: Any) -> Any:
    largest = _magnitude(columns[0])
    for k in range(1, BLOCK):
        largest = maximum(largest, _magnitude(columns[k]))
    ideal = largest / (np.float32(E2M1_MAX) * global_scale)
    return if_less(ideal, _SMALLEST_FLOAT, UNIT_SCALE_CODE, maximum(_e4m3_code(ideal), LOWEST_SCALE_CODE))


@inlined
def _column_error(tile: Any, k: int) -> Any:
    columns, importance, reciprocal = tile
    scaled = _magnitude(columns[k]) * reciprocal
    clipped = minimum(scaled, E2M1_MAX)
    binade = _binade(clipped, 1.0)
    miss = scaled - scale_and_add(binade, -(2.0**22), scale_and_add(binade, 2.0**22, clipped))
    return miss * miss * importance[k]


@inlined
def _four_errors(tile: Any, k: int) -> Any:
    first_pair = _column_error(tile, k) + _column_error(tile, k + 1)
    return first_pair + (_column_error(tile, k + 2) + _column_error(tile, k + 3))


@inlined
def _block_error(columns: Any, importance: Any, code: Any, global_scale: Any) -> Any:
    scale = _scale_value(code)
    tile = (columns, importance, 1.0 / (scale * global_scale))
    # Summed in pairs, the order that the GPU kernel keeps too, so that both pick the same scale.
    error = (_four_errors(tile, 0) + _four_errors(tile, 4)) + (_four_errors(tile, 8) + _four_errors(tile, 12))
    return error * (scale * scale)


@inlined
def _eight_codes(columns: Any, first: int, step: Any) -> Any:
    word = _e2m1_code(columns[first + 7] / step)
    for k in range(6, -1, -1):
        word = (word << 4) + _e2m1_code(columns[first + k] / step)
    # What is left of the exponents of the last two codes.
    return word - ((_BITS_OF_2_TO_23 * 17) & 0xFFFFFFFF)


@inlined
def _store_tile(columns: Any, code: Any, global_scale: Any, block: int, words: Any, scales: Any) -> None:
    step = _scale_value(code) * global_scale
    store_pairs(words, 2 * block, _eight_codes(columns, 0, step), _eight_codes(columns, 8, step))
    store_bytes(scales, block, code)


@kernel
def _encode_nvfp4_plain(values: Any, global_scale: Any, words: Any, scales: Any) -> None:
    for block in range(0, scales.size, WIDTH):
        columns = load_columns(values, block * BLOCK)
        _store_tile(columns, _plain_scale_code(columns, global_scale), global_scale, block, words, scales)


@kernel
def _encode_nvfp4_searching(values: Any, global_scale: Any, importance: Any, words: Any, scales: Any) -> None:
    row_length = importance.size - TILE
    for block in range(0, scales.size, WIDTH):
        columns = load_columns(values, block * BLOCK)
        column_importance = load_columns(importance, block * BLOCK % row_length)
        plain = best = _plain_scale_code(columns, global_scale)
        least = zeros() + np.inf
        for offset in _OFFSETS:
            code = minimum(maximum(plain + offset, LOWEST_SCALE_CODE), HIGHEST_SCALE_CODE)
            error = _block_error(columns, column_importance, code, global_scale)
            best = if_less(error, least, code, best)
            least = minimum(error, least)
        _store_tile(columns, best, global_scale, block, words, scales)


@kernel
def _decode_nvfp4(packed: Any, scales: Any, steps: Any, decoded: Any) -> None:
    for block in range(scales.size):
        store(decoded, block * BLOCK, _nvfp4_block(packed, scales, steps, block))


@kernel
def _nvfp4_error(values: Any, packed: Any, scales: Any, steps: Any) -> tuple[float, float]:
    error = energy = 0.0
    blocks = values.shape[1] // BLOCK
    for row in range(values.shape[0]):
        errors = energies = zeros()
        for block in range(row * blocks, (row + 1) * blocks):
            original = load(values, block * BLOCK)
            miss = _nvfp4_block(packed, scales, steps, block) - original
            errors, energies = errors + miss * miss, energies + original * original
        error, energy = error + total(errors), energy + total(energies)
    return error, energy


@kernel
def _encode_fp8(values: Any, row_scales: Any, codes: Any) -> None:
    rows, columns = values.shape
    for row in range(rows):
        scale = row_scales[row]
        for start in range(row * columns, (row + 1) * columns, WIDTH):
            scaled = load(values, start) / scale
            store_bytes(codes, start, _e4m3_code(_magnitude(scaled)) | ((to_bits(scaled) >> 24) & 0x80))


@kernel
def _decode_fp8(codes: Any, row_scales: Any, decoded: Any) -> None:
    rows, columns = codes.shape
    for row in range(rows):
        scale = row_scales[row]
        for start in range(row * columns, (row + 1) * columns, WIDTH):
            store(decoded, start, _fp8_run(codes, start, scale))


@kernel
def _fp8_error(values: Any, codes: Any, row_scales: Any) -> tuple[float, float]:
    error = energy = 0.0
    rows, columns = codes.shape
    for row in range(rows):
        scale = row_scales[row]
        errors = energies = zeros()
        for start in range(row * columns, (row + 1) * columns, WIDTH):
            original = load(values, start)
            miss = _fp8_run(codes, start, scale) - original
            errors, energies = errors + miss * miss, energies + original * original
        error, energy = error + total(errors), energy + total(energies)
    return error, energy
