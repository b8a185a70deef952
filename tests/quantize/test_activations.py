"""The simulated rounding of activations, against casts by torch and ml_dtypes."""

import numpy as np
import pytest
import torch
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from tests.support.matrices import awkward_matrix
from tests.support.reference_codecs import nearest

INPUTS = torch.from_numpy(awkward_matrix(12, 128, dtype=np.float32)).reshape(3, 4, 128)


@pytest.mark.parametrize("scale", [1.0, 0.0371])
def test_static_fp8_is_a_saturating_cast_for_every_bf16_value(scale):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    values = values[values.isfinite()]
    expected = (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(VLLM_FORMATS["fp8"].round_inputs(values, scale), expected.bfloat16())


def test_dynamic_fp8_scales_each_token():
    scales = (INPUTS.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    expected = (INPUTS / scales).to(torch.float8_e4m3fn).float() * scales
    assert torch.equal(VLLM_FORMATS["fp8-dynamic"].round_inputs(INPUTS, None), expected)


@pytest.mark.parametrize("calibrated_max", [21.0, 2.0, 2688.0])
def test_w4a4_rounds_each_block_under_the_calibrated_scale(calibrated_max):
    scale = calibrated_max / 2688
    blocks = INPUTS.numpy().reshape(-1, 16)
    ideal = np.abs(blocks).max(1, keepdims=True) / (6 * scale)
    step = nearest(ideal, float8_e4m3fn, 448).astype(np.float32) * scale
    scaled = np.divide(blocks, step, out=np.zeros_like(blocks), where=step > 0)
    expected = nearest(scaled, float4_e2m1fn, 6).astype(np.float32) * step
    rounded = VLLM_FORMATS["nvfp4-w4a4"].round_inputs(INPUTS, scale)
    np.testing.assert_array_equal(rounded.numpy(), expected.reshape(INPUTS.shape))


@pytest.mark.parametrize("name", VLLM_FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inputs_are_left_alone_and_only_w4a16_returns_them(name, dtype):
    inputs = INPUTS.to(dtype, copy=True)
    rounded = VLLM_FORMATS[name].round_inputs(inputs, 0.05)
    assert torch.equal(inputs, INPUTS.to(dtype))
    assert (rounded.dtype, rounded.shape) == (dtype, inputs.shape)
    assert torch.equal(rounded, inputs) == (name == "nvfp4-w4a16")


@pytest.mark.parametrize("name", ["fp8", "nvfp4-w4a4"])
def test_a_missing_input_scale_is_not_replaced_by_a_default(name):
    with pytest.raises(ValueError, match="needs a calibrated input scale"):
        VLLM_FORMATS[name].round_inputs(INPUTS, None)
