"""NVFP4: E2M1 weights, an E4M3 scale for each 16 inputs, and an F32 scale for the matrix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from fp4mix.quantize.formats.base import Format, Parts, PartSpecs
from fp4mix.quantize.grids import (
    BLOCK,
    E2M1_LEVELS,
    E2M1_MAX,
    E4M3_MAX,
    LOWEST_SCALE_CODE,
    SEARCH_OFFSETS,
    Grid,
    Rounded,
    SearchedScales,
    scale_for,
)

if TYPE_CHECKING:
    from torch import Tensor

# A search goes up to six codes above the plain block scale, and 448 is six codes above 256.
_LARGEST_PLAIN_SCALE_IN_SEARCH = 256.0


def global_scale_for(amax: float | np.ndarray, search: bool) -> np.ndarray:
    """`weight_scale_2`, for one matrix or for several."""
    return scale_for(amax, E2M1_MAX * (_LARGEST_PLAIN_SCALE_IN_SEARCH if search else E4M3_MAX))


def nvfp4_parts(packed: np.ndarray, scale_codes: np.ndarray, global_scale: np.ndarray) -> Parts:
    """The stored arrays, from the packed E2M1 codes and the E4M3 codes, both uint8."""
    return {
        "weight": packed,
        "weight_scale": scale_codes.view(ml_dtypes.float8_e4m3fn),
        "weight_scale_2": np.asarray(global_scale, np.float32),
    }


def _codes_and_scale(parts: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    global_scale = np.asarray(parts["weight_scale_2"], np.float32).reshape(())
    return parts["weight"], parts["weight_scale"].view(np.uint8), global_scale


class Nvfp4(Format):
    """Four-bit weights, multiplied with 16-bit activations."""

    name = "nvfp4-w4a16"
    algorithm = "W4A16_NVFP4"
    row_multiple = BLOCK
    has_global_scale = True

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        return {
            "weight": ("U8", (rows, columns // 2)),
            "weight_scale": ("F8_E4M3", (rows, columns // BLOCK)),
            "weight_scale_2": ("F32", ()),
        }

    def encode(
        self, weight: np.ndarray, amax: float, *, search: bool = False, importance: np.ndarray | None = None
    ) -> Parts:
        from fp4mix.quantize.kernels.cpu import encode_nvfp4

        search = search or importance is not None
        global_scale = global_scale_for(amax, search)
        return nvfp4_parts(*encode_nvfp4(weight, global_scale, search, importance), global_scale)

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid:
        global_scales = global_scale_for(amaxes.cpu().numpy(), search=True)

        def pack(rounded: Rounded) -> list[Parts]:
            import torch

            pairs = rounded.sign_and_magnitude(sign=8).view(torch.int16)
            packed = (pairs | (pairs >> 4)).byte().cpu().numpy()
            return list(map(nvfp4_parts, packed, rounded.scale_codes.cpu().numpy(), global_scales))

        scales = SearchedScales(BLOCK, weights.new_tensor(global_scales), LOWEST_SCALE_CODE, SEARCH_OFFSETS)
        return Grid(E2M1_LEVELS, scales, pack)

    def decode(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        from fp4mix.quantize.kernels.cpu import decode_nvfp4

        return decode_nvfp4(*_codes_and_scale(parts))

    def squared_error(self, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> tuple[float, float]:
        from fp4mix.quantize.kernels.cpu import nvfp4_error

        return nvfp4_error(weight, *_codes_and_scale(parts)) or super().squared_error(weight, parts)


class Nvfp4W4A4(Nvfp4):
    """The same weights. Activations become NVFP4 too, under a calibrated global scale."""

    name = "nvfp4-w4a4"
    algorithm = "NVFP4"
    input_range = E2M1_MAX * E4M3_MAX
    has_coarse_inputs = True

    def round_inputs(self, inputs: Tensor, input_scale: float | None) -> Tensor:
        from fp4mix.quantize.formats.activations import round_to_nvfp4

        if input_scale is None:
            raise ValueError(f"{self.name} needs a calibrated input scale")
        return round_to_nvfp4(inputs, input_scale)
