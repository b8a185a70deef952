"""NVFP4 and FP8 in plain numpy, with ml_dtypes doing the rounding. The kernels are tested against this."""

import numpy as np
from ml_dtypes import float4_e2m1fn as e2m1
from ml_dtypes import float8_e4m3fn as e4m3

F32 = np.float32


def scale_of(amax, largest):
    amax = np.asarray(amax, F32)
    return np.asarray(np.maximum(np.where(amax == 0, F32(1), amax) / F32(largest), F32(2.0**-100)))


def nearest(values, kind, largest):
    return np.clip(values, -largest, largest).astype(kind)


def block_errors(blocks, scales, global_scale, importance):
    """In F64 and in units of the global scale, for each block."""
    step = (scales.astype(F32) * global_scale)[..., None]
    miss = nearest(blocks / step, e2m1, 6).astype(np.float64) * step - blocks
    return ((miss / global_scale) ** 2 * importance.reshape(-1, 16)).sum(-1)


def encode_nvfp4(weight, amax, search=False, importance=None):
    rows, columns = weight.shape
    blocks = weight.astype(F32).reshape(rows, -1, 16)
    global_scale = scale_of(amax, 6 * 256 if search else 6 * 448)
    ideal = np.abs(blocks).max(-1) / (F32(6) * global_scale)
    scales = np.clip(np.where(ideal == 0, F32(1), ideal), 2.0**-6, 448).astype(e4m3)
    if search:
        importance = np.ones(columns) if importance is None else importance
        plain = scales.view(np.uint8).astype(int)
        tried = np.stack([np.clip(plain + offset, 8, 126) for offset in (0, -2, -1, 1, 2, 3, 4, 5, 6)])
        tried = tried.astype(np.uint8).view(e4m3)
        best = block_errors(blocks, tried, global_scale, importance).argmin(0)
        scales = np.take_along_axis(tried, best[None], 0)[0]
    scaled = (blocks / (scales.astype(F32) * global_scale)[..., None]).reshape(rows, columns)
    codes = nearest(np.abs(scaled), e2m1, 6).view(np.uint8) | (scaled < 0).astype(np.uint8) << 3
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": global_scale}


def decode_nvfp4(parts):
    packed = parts["weight"]
    values = np.stack([packed & 15, packed >> 4], -1).view(e2m1).astype(F32).reshape(len(packed), -1)
    return values * np.repeat(parts["weight_scale"].astype(F32) * parts["weight_scale_2"], 16, axis=1)


def encode_fp8(weight, amax):
    """`amax` is one number, or one a row."""
    scale = scale_of(amax, 448)
    return {"weight": nearest(weight.astype(F32) / scale.reshape(-1, 1), e4m3, 448), "weight_scale": scale}


def decode_fp8(parts):
    return parts["weight"].astype(F32) * parts["weight_scale"].reshape(-1, 1)


def encode_fp8_block(weight):
    rows, columns = weight.shape
    codes, scales = np.empty(weight.shape, e4m3), np.empty((-(-rows // 128), 1, columns // 128, 1), F32)
    for row, column in np.ndindex(scales.shape[::2]):
        place = np.s_[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]
        block = encode_fp8(weight[place], np.abs(weight[place].astype(F32)).max() or 448)
        codes[place], scales[row, 0, column, 0] = block["weight"], block["weight_scale"]
    return {"weight": codes, "weight_scale": scales}
