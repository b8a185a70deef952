"""FP8: E4M3 weights with an F32 scale for the matrix, or one for each row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from fp4mix.quantize.formats.base import Format, Parts, PartSpecs
from fp4mix.quantize.grids import E4M3_LEVELS, E4M3_MAX, FixedScales, Grid, Rounded, scale_for
from fp4mix.quantize.kernels.magnitude import largest_magnitudes

if TYPE_CHECKING:
    from torch import Tensor


def fp8_parts(codes: np.ndarray, scale: np.ndarray) -> Parts:
    """The stored arrays, from the uint8 E4M3 codes and one scale, or one a row."""
    return {"weight": codes.view(ml_dtypes.float8_e4m3fn), "weight_scale": np.asarray(scale, np.float32)}


def row_scales_for(amaxes: np.ndarray) -> np.ndarray:
    """A row of zeros gets the scale 1, as in ModelOpt."""
    return scale_for(np.where(amaxes == 0, E4M3_MAX, amaxes), E4M3_MAX)


def _for_each_row(scale: np.ndarray, rows: int) -> np.ndarray:
    return np.broadcast_to(np.asarray(scale, np.float32).reshape(-1), rows)


def _codes_and_scales(parts: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    codes = parts["weight"].view(np.uint8)
    return codes, _for_each_row(parts["weight_scale"], len(codes))


class Fp8(Format):
    """One scale for the weights, and a calibrated one for the activations.

    There is nothing to search: a float's relative error hardly depends on the scale.
    """

    name = "fp8"
    algorithm = "FP8"
    input_range: float | None = E4M3_MAX
    has_global_scale = True

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        return {
            "weight": ("F8_E4M3", (rows, columns)),
            "weight_scale": ("F32", () if self.has_global_scale else (rows,)),
        }

    def encode(
        self, weight: np.ndarray, amax: float, *, search: bool = False, importance: np.ndarray | None = None
    ) -> Parts:
        from fp4mix.quantize.kernels.cpu import encode_fp8

        if self.has_global_scale:
            scale = scale_for(amax, E4M3_MAX)
        else:
            scale = row_scales_for(largest_magnitudes(weight, axis=1))
        return fp8_parts(encode_fp8(weight, _for_each_row(scale, len(weight))), scale)

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid:
        largest = amaxes if self.has_global_scale else weights.amax(dim=2).maximum(-weights.amin(dim=2))
        scales = scale_for(largest.cpu().numpy(), E4M3_MAX)

        def pack(rounded: Rounded) -> list[Parts]:
            return list(map(fp8_parts, rounded.sign_and_magnitude(sign=128).cpu().numpy(), scales))

        steps = weights.new_tensor(scales).reshape(len(weights), -1, 1)
        return Grid(E4M3_LEVELS, FixedScales(steps.expand(*weights.shape[:2], 1)), pack)

    def decode(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        from fp4mix.quantize.kernels.cpu import decode_fp8

        return decode_fp8(*_codes_and_scales(parts))

    def squared_error(self, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> tuple[float, float]:
        from fp4mix.quantize.kernels.cpu import fp8_error

        return fp8_error(weight, *_codes_and_scales(parts)) or super().squared_error(weight, parts)

    def round_inputs(self, inputs: Tensor, input_scale: float | None) -> Tensor:
        from fp4mix.quantize.formats.activations import round_to_fp8

        if input_scale is None:
            raise ValueError(f"{self.name} needs a calibrated input scale")
        return round_to_fp8(inputs, input_scale)


class Fp8Dynamic(Fp8):
    """A scale for each output row. vLLM finds one for each token as it runs, so nothing is calibrated."""

    name = "fp8-dynamic"
    algorithm = "FP8_PER_CHANNEL_PER_TOKEN"
    input_range = None
    has_global_scale = False

    def round_inputs(self, inputs: Tensor, input_scale: float | None) -> Tensor:
        from fp4mix.quantize.formats.activations import round_tokens_to_fp8

        return round_tokens_to_fp8(inputs)
