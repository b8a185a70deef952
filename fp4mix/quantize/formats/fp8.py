"""FP8: E4M3 weights with an F32 scale for the matrix, for each row or for each block."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

import ml_dtypes
import numpy as np

from fp4mix.quantize.formats.base import Format, Parts, PartSpecs
from fp4mix.quantize.grids import E4M3_LEVELS, E4M3_MAX, FixedScales, Grid, Rounded, scale_for
from fp4mix.quantize.kernels.magnitude import largest_magnitudes

if TYPE_CHECKING:
    from torch import Tensor

Matrix = TypeVar("Matrix", np.ndarray, "Tensor")

FP8_BLOCK = 128
# vLLM's floor for the largest magnitude in a group of activations.
_SMALLEST_GROUP_AMAX = 1e-10


def fp8_parts(codes: np.ndarray, scale: np.ndarray) -> Parts:
    """The stored arrays, from the uint8 E4M3 codes and the scales."""
    return {"weight": codes.view(ml_dtypes.float8_e4m3fn), "weight_scale": np.asarray(scale, np.float32)}


def row_scales_for(amaxes: np.ndarray) -> np.ndarray:
    """A row of zeros gets the scale 1, as in ModelOpt."""
    return scale_for(np.where(amaxes == 0, E4M3_MAX, amaxes), E4M3_MAX)


def _grid(steps: Tensor, scales: Iterable[np.ndarray]) -> Grid:
    def pack(rounded: Rounded) -> list[Parts]:
        return list(map(fp8_parts, rounded.sign_and_magnitude(sign=128).cpu().numpy(), scales))

    return Grid(E4M3_LEVELS, FixedScales(steps), pack)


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
            scale = self.scales_for(largest_magnitudes(self.segments(weight), axis=1), weight.shape)
        codes = encode_fp8(self.segments(weight), self.segment_scales(scale, len(weight)))
        return fp8_parts(codes.reshape(weight.shape), scale)

    def segments(self, matrix: Matrix) -> Matrix:
        """The matrix cut so that each row has one scale, which is how the kernels take it."""
        return matrix

    def scales_for(self, amaxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The stored scales of a matrix of this shape, from each segment's largest magnitude."""
        return row_scales_for(amaxes)

    def segment_scales(self, scale: np.ndarray, rows: int, first_row: int = 0) -> np.ndarray:
        """From the stored scales to those of the segments in some rows."""
        scales = np.asarray(scale, np.float32).reshape(-1)
        return np.broadcast_to(scales, rows) if scales.size == 1 else scales[first_row : first_row + rows]

    def _for_kernels(
        self, parts: Mapping[str, np.ndarray], first_row: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        codes = parts["weight"].view(np.uint8)
        return self.segments(codes), self.segment_scales(parts["weight_scale"], len(codes), first_row)

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid:
        largest = amaxes if self.has_global_scale else weights.amax(dim=2).maximum(-weights.amin(dim=2))
        scales = scale_for(largest.cpu().numpy(), E4M3_MAX)
        steps = weights.new_tensor(scales).reshape(len(weights), -1, 1)
        return _grid(steps.expand(*weights.shape[:2], 1), scales)

    def decode(self, parts: Mapping[str, np.ndarray], first_row: int = 0) -> np.ndarray:
        """The codes may be a run that starts at `first_row` of the matrix whose scales these are."""
        from fp4mix.quantize.kernels.cpu import decode_fp8

        return decode_fp8(*self._for_kernels(parts, first_row)).reshape(parts["weight"].shape)

    def squared_error(self, weight: np.ndarray, parts: Mapping[str, np.ndarray]) -> tuple[float, float]:
        from fp4mix.quantize.kernels.cpu import fp8_error

        return fp8_error(self.segments(weight), *self._for_kernels(parts)) or super().squared_error(
            weight, parts
        )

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


class Fp8Block(Fp8):
    """A scale for each 128 x 128 weights. vLLM finds one for each 128 inputs of a token as it runs."""

    name = "fp8-block"
    algorithm = "FP8_PB_WO"
    row_multiple = block_rows = FP8_BLOCK
    input_range = None
    has_global_scale = False

    def part_specs(self, rows: int, columns: int) -> PartSpecs:
        grid = (-(-rows // FP8_BLOCK), 1, columns // FP8_BLOCK, 1)
        return super().part_specs(rows, columns) | {"weight_scale": ("F32", grid)}

    def segments(self, matrix: Matrix) -> Matrix:
        return matrix.reshape(-1, FP8_BLOCK)

    def scales_for(self, amaxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        blocks = np.maximum.reduceat(amaxes.reshape(shape[0], -1), range(0, shape[0], FP8_BLOCK))
        return row_scales_for(blocks)[:, None, :, None]

    def segment_scales(self, scale: np.ndarray, rows: int, first_row: int = 0) -> np.ndarray:
        return scale[np.arange(first_row, first_row + rows) // FP8_BLOCK].reshape(-1)

    def grid(self, weights: Tensor, amaxes: Tensor, energies: Tensor) -> Grid:
        batch, rows, _ = weights.shape
        segments = weights.unflatten(2, (-1, FP8_BLOCK))
        largest = segments.amax(dim=3).maximum(-segments.amin(dim=3)).cpu().numpy()
        scales = [self.scales_for(each, weights.shape[1:]) for each in largest]
        steps = weights.new_tensor(np.stack([self.segment_scales(scale, rows) for scale in scales]))
        return _grid(steps.reshape(batch, rows, -1), scales)

    def round_inputs(self, inputs: Tensor, input_scale: float | None) -> Tensor:
        from fp4mix.quantize.formats.activations import round_tokens_to_fp8

        groups = inputs.unflatten(-1, (-1, FP8_BLOCK))
        return round_tokens_to_fp8(groups, _SMALLEST_GROUP_AMAX / E4M3_MAX).flatten(-2)
