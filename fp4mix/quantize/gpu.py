"""`Format.encode` on a CUDA device."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fp4mix.quantize import gpu_kernels
from fp4mix.quantize.base import Format, Parts
from fp4mix.quantize.fp8 import Fp8, fp8_parts, row_scales_for
from fp4mix.quantize.minifloat import E4M3_MAX, relative_importance, scale_for
from fp4mix.quantize.nvfp4 import Nvfp4, global_scale_for, nvfp4_parts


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
        if number_format.has_global_scale:
            scale = scale_for(amax, E4M3_MAX)
        else:
            scale = row_scales_for(torch.linalg.vector_norm(rows, torch.inf, dim=1).float().cpu().numpy())
        return fp8_parts(gpu_kernels.encode_fp8(rows, _as_tensor(scale).to(device)).cpu().numpy(), scale)
    raise ValueError(f"{number_format.name} has no GPU encoder")


def _as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return _as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, requirements="W"))
