"""Activations as vLLM's kernels round them. Each function keeps the shape, the dtype and the device."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4mix.quantize.grids import BLOCK, E2M1_MAX, E4M3_MAX

# vLLM's floor for a token's scale.
_SMALLEST_TOKEN_SCALE = 1 / (E4M3_MAX * 512)


def round_to_fp8(inputs: Tensor, scale: float | Tensor) -> Tensor:
    """E4M3 under a given scale, saturating. The FP8 KV cache rounds in the same way."""
    return _nearest_e4m3(inputs.float() / scale).mul_(scale).to(inputs.dtype)


def round_tokens_to_fp8(inputs: Tensor, smallest_scale: float = _SMALLEST_TOKEN_SCALE) -> Tensor:
    """E4M3 under each token's own scale."""
    largest = inputs.abs().amax(-1, keepdim=True).float()
    return round_to_fp8(inputs, (largest / E4M3_MAX).clamp_(min=smallest_scale))


def round_to_nvfp4(inputs: Tensor, global_scale: float) -> Tensor:
    """NVFP4 under a given global scale. Unlike a weight's, a block's scale may be subnormal or zero."""
    blocks = inputs.float().unflatten(-1, (-1, BLOCK))
    step = _nearest_e4m3(blocks.abs().amax(-1, keepdim=True) / (E2M1_MAX * global_scale)).mul_(global_scale)
    scaled = blocks / torch.where(step == 0, 1.0, step)
    return _nearest(scaled, 1, 1.0, E2M1_MAX).mul_(step).flatten(-2).to(inputs.dtype)


def _nearest_e4m3(values: Tensor) -> Tensor:
    # Several times faster on a CPU than a cast to torch's float8 and back.
    return _nearest(values, 3, 2.0**-6, E4M3_MAX)


def _nearest(values: Tensor, mantissa_bits: int, smallest_normal: float, largest: float) -> Tensor:
    """Round F32 values in place to a small float type, ties to even."""
    values.clamp_(-largest, largest)
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=smallest_normal)
    # A sum with this has no room for more than the small type's mantissa, whatever the sign.
    rounder = power_of_two.mul_(1.5 * 2.0 ** (23 - mantissa_bits))
    return values.add_(rounder).sub_(rounder)
