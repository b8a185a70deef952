"""`Format.encode` and `Format.decode` on a CUDA device."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fp4mix.quantize.formats.base import Format, Parts
from fp4mix.quantize.formats.fp8 import Fp8, fp8_parts
from fp4mix.quantize.formats.nvfp4 import Nvfp4, global_scale_for, nvfp4_parts
from fp4mix.quantize.grids import BLOCK, E4M3_MAX, relative_importance, scale_for
from fp4mix.quantize.kernels import gpu as gpu_kernels


def encode_on(
    device: str | torch.device,
    number_format: Format,
    weight: np.ndarray | Tensor,
    amax: float,
    *,
    search: bool = False,
    importance: np.ndarray | None = None,
) -> Parts:
    """The parts that `number_format.encode` gives, byte for byte. The weight may be on the device already."""
    rows = (weight if isinstance(weight, Tensor) else _as_tensor(weight)).to(device)
    if isinstance(number_format, Nvfp4):
        search = search or importance is not None
        global_scale = global_scale_for(amax, search)
        relative = _as_tensor(relative_importance(importance, rows.shape[1])).to(device) if search else None
        packed, codes = gpu_kernels.encode_nvfp4(rows, float(global_scale), relative)
        return nvfp4_parts(packed.cpu().numpy(), codes.cpu().numpy(), global_scale)
    if isinstance(number_format, Fp8):
        segments = number_format.segments(rows)
        if number_format.has_global_scale:
            scale = each = scale_for(amax, E4M3_MAX)
        else:
            largest = torch.linalg.vector_norm(segments, torch.inf, dim=1).float().cpu().numpy()
            scale = number_format.scales_for(largest, rows.shape)
            each = number_format.segment_scales(scale, len(rows))
        codes = gpu_kernels.encode_fp8(segments, _as_tensor(each).to(device))
        return fp8_parts(codes.reshape(rows.shape).cpu().numpy(), scale)
    raise ValueError(f"{number_format.name} has no GPU encoder")


def decode_on(device: str | torch.device, number_format: Format, parts: Mapping[str, np.ndarray]) -> Tensor:
    """The values that `number_format.decode` gives. Only the codes travel to the device."""
    there = {name: _as_tensor(array).to(device) for name, array in parts.items()}
    if isinstance(number_format, Nvfp4):
        steps = there["weight_scale"].float() * there["weight_scale_2"]
        pairs = _e2m1_pairs(steps.device).index_select(0, there["weight"].flatten().int())
        return pairs.view(*steps.shape, BLOCK).mul_(steps[:, :, None]).flatten(1)
    if isinstance(number_format, Fp8):
        values = there["weight"].float()
        scales = _as_tensor(number_format.segment_scales(parts["weight_scale"], len(values))).to(device)
        return number_format.segments(values).mul_(scales[:, None]).reshape(values.shape)
    raise ValueError(f"{number_format.name} has no GPU decoder")


@cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    """The two values in each byte."""
    byte = np.arange(256, dtype=np.uint8)
    pairs = np.stack([byte & 15, byte >> 4], axis=1).view(ml_dtypes.float4_e2m1fn)
    return torch.from_numpy(pairs.astype(np.float32)).to(device)


def _as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return _as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return _as_tensor(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(np.require(array, requirements="W"))
