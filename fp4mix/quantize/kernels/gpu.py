"""NVFP4 and FP8 encoders in Triton. They do what cpu.py does, step for step, and give its bytes."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4mix.quantize import grids

# A kernel may read only those globals that are constexpr.
_BLOCK = tl.constexpr(grids.BLOCK)
_E2M1_MAX = tl.constexpr(grids.E2M1_MAX)
_E4M3_MAX = tl.constexpr(grids.E4M3_MAX)
_LOWEST_SCALE_CODE = tl.constexpr(grids.LOWEST_SCALE_CODE)
_UNIT_SCALE_CODE = tl.constexpr(grids.UNIT_SCALE_CODE)
_HIGHEST_SCALE_CODE = tl.constexpr(grids.HIGHEST_SCALE_CODE)

# A program's threads and its work, as tuned on an H100. A search needs more registers for each block.
THREADS = 64
_PLAIN_BLOCKS = 128
_SEARCH_BLOCKS = 32
_FP8_WEIGHTS = 2048


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    """Run on the device of the first argument. A fused multiply-add would round unlike the CPU."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, num_warps=THREADS // 32, enable_fp_fusion=False)


@cache
def integers_on(device: torch.device, values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def encode_nvfp4(weight: Tensor, global_scale: float, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """The packed E2M1 codes and the E4M3 codes of the block scales, both as uint8.

    Given each column's `importance`, as `grids.relative_importance` makes it, the scales are searched.
    """
    rows, columns = weight.shape
    if columns % grids.BLOCK:
        raise ValueError(f"NVFP4 needs a row length that is a multiple of {grids.BLOCK}, not {columns}")
    words = weight.new_empty((rows, columns // 8), dtype=torch.int32)
    scales = weight.new_empty((rows, columns // grids.BLOCK), dtype=torch.uint8)
    offsets = () if importance is None else grids.SEARCH_OFFSETS
    search = (importance, integers_on(weight.device, offsets), len(offsets))
    tile = _SEARCH_BLOCKS if offsets else _PLAIN_BLOCKS
    grid = (triton.cdiv(scales.numel(), tile),)
    sizes = (scales.numel(), scales.shape[1], tile)
    launch(_encode_nvfp4, grid, _readable(weight), global_scale, words, scales, *search, *sizes)
    return words.view(torch.uint8), scales


def encode_fp8(weight: Tensor, scales: Tensor) -> Tensor:
    """The E4M3 codes as uint8, under one F32 scale or one for each row."""
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    run = weight.numel() // scales.numel()
    grid = (scales.numel() * triton.cdiv(run, _FP8_WEIGHTS),)
    launch(_encode_fp8, grid, _readable(weight), scales, codes, run, _FP8_WEIGHTS)
    return codes


def _readable(weight: Tensor) -> Tensor:
    # Triton's interpreter converts BF16 slowly and drops subnormals, so the kernels widen the bits.
    return weight.contiguous().view(torch.int16 if weight.dtype == torch.bfloat16 else weight.dtype)


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, other=0)
    return from_bits(values.to(tl.int32) << 16) if values.dtype == tl.int16 else values.to(tl.float32)


@triton.jit
def _binade(magnitude: tl.tensor, smallest: tl.constexpr) -> tl.tensor:
    return from_bits(to_bits(tl.maximum(magnitude, smallest)) & 0x7F800000)


@triton.jit
def _e2m1_code(values: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(values)
    below_four = tl.minimum(tl.fma(magnitude, 2.0, 2.0**23), magnitude + (2.0**23 + 2))
    from_four = tl.minimum(tl.fma(magnitude, 0.5, 2.0**23 + 4), 2.0**23 + 7)
    return (to_bits(tl.minimum(below_four, from_four)) & 7) | tl.where(values < 0, 8, 0)


@triton.jit
def e4m3_code(magnitude: tl.tensor) -> tl.tensor:
    # The cast to float8 would be one instruction, but older GPUs than Ada lack it.
    clipped = tl.minimum(magnitude, _E4M3_MAX)
    binade = _binade(clipped, 2.0**-6)
    return (to_bits(tl.fma(binade, 2.0**20, clipped)) & 31) + (to_bits(binade) >> 20) - (121 << 3)


@triton.jit
def _scale_value(code: tl.tensor) -> tl.tensor:
    return from_bits((code << 20) + (120 << 23))


@triton.jit
def _add_pairs(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), axis=2)


@triton.jit
def _block_errors(
    magnitudes: tl.tensor, importance: tl.tensor, code: tl.tensor, global_scale: tl.tensor
) -> tl.tensor:
    scale = _scale_value(code)
    scaled = magnitudes * tl.div_rn(1.0, scale * global_scale)[:, None]
    clipped = tl.minimum(scaled, _E2M1_MAX)
    binade = _binade(clipped, 1.0)
    miss = scaled - tl.fma(binade, -(2.0**22), tl.fma(binade, 2.0**22, clipped))
    return tl.sum(_add_pairs(_add_pairs(_add_pairs(miss * miss * importance))), axis=1) * (scale * scale)


@triton.jit
def _encode_nvfp4(
    weights: tl.tensor,
    global_scale: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    importance: tl.tensor,
    offsets: tl.tensor,
    candidates: tl.constexpr,
    blocks: tl.tensor,
    blocks_in_row: tl.tensor,
    tile: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * tile
    block, column = tl.arange(0, tile), tl.arange(0, _BLOCK)[None, :]
    inside = block < tl.minimum(blocks - first, tile).to(tl.int32)
    values = _load(weights + first * _BLOCK + (block[:, None] * _BLOCK + column), inside[:, None])
    magnitudes = tl.abs(values)
    ideal = tl.div_rn(tl.max(magnitudes, axis=1), global_scale * _E2M1_MAX)
    best = tl.where(ideal == 0, _UNIT_SCALE_CODE, tl.maximum(e4m3_code(ideal), _LOWEST_SCALE_CODE))

    if candidates:
        place = ((first % blocks_in_row).to(tl.int32) + block) % blocks_in_row
        column_importance = tl.load(importance + (place[:, None] * _BLOCK + column))
        plain, least = best, tl.full((tile,), float("inf"), tl.float32)
        for index in tl.static_range(candidates):
            code = tl.minimum(
                tl.maximum(plain + tl.load(offsets + index), _LOWEST_SCALE_CODE), _HIGHEST_SCALE_CODE
            )
            error = _block_errors(magnitudes, column_importance, code, global_scale)
            best = tl.where(error < least, code, best)
            least = tl.minimum(error, least)

    codes = _e2m1_code(tl.div_rn(values, (_scale_value(best) * global_scale)[:, None]))
    packed = tl.sum(tl.reshape(codes << (4 * (column % 8)), (tile, 2, 8)), axis=2)
    tl.store(words + first * 2 + (block[:, None] * 2 + tl.arange(0, 2)[None, :]), packed, inside[:, None])
    tl.store(scales + first + block, best.to(tl.uint8), inside)


@triton.jit
def _encode_fp8(
    weights: tl.tensor, scales: tl.tensor, codes: tl.tensor, run: tl.tensor, tile: tl.constexpr
) -> None:
    """Each `run` weights share a scale."""
    programs = tl.cdiv(run, tile)
    index, first = tl.program_id(0) // programs, (tl.program_id(0) % programs).to(tl.int64) * tile
    place = first + tl.arange(0, tile)
    start = index.to(tl.int64) * run
    scaled = tl.div_rn(_load(weights + start + place, place < run), tl.load(scales + index))
    code = e4m3_code(tl.abs(scaled)) | ((to_bits(scaled) >> 24) & 0x80)
    tl.store(codes + start + place, code.to(tl.uint8), place < run)
