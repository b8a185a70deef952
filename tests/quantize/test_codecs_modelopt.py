"""Under `max`, every format stores what ModelOpt's own export stores."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn

from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.grids import scale_for
from fp4mix.quantize.kernels.magnitude import absolute_max
from tests.support.matrices import assert_same_parts, awkward_matrix, random_matrix

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PRESETS = {
    "nvfp4-w4a16": "W4A16_NVFP4_CFG",
    "nvfp4-w4a4": "NVFP4_DEFAULT_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8-block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
}
LARGEST_INPUT = 13.75


def modelopt_parts(name, weight):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight

    dtype = getattr(torch, weight.dtype.name)
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype))
    model[0].weight.data = torch.from_numpy(weight.astype(np.float32)).to(dtype)
    inputs = torch.linspace(-LARGEST_INPUT, 1, weight.shape[1], dtype=dtype)[None]
    # Only the input is observed: a whole forward pass would need ModelOpt's CUDA kernels.
    mtq.quantize(model, getattr(mtq, PRESETS[name]), lambda model: model[0].input_quantizer(inputs))
    _export_quantized_weight(model[0], dtype)
    return {key: as_numpy(tensor) for key, tensor in model[0].state_dict().items() if "quantizer" not in key}


def as_numpy(tensor):
    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.view(torch.uint8).numpy().view(float8_e4m3fn)
    return tensor.numpy()


def our_parts(name, weight):
    number_format = VLLM_FORMATS[name]
    parts = number_format.encode(weight, absolute_max(weight))
    if number_format.input_range:
        parts["input_scale"] = scale_for(LARGEST_INPUT, number_format.input_range)
    return parts


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("name", VLLM_FORMATS)
def test_the_bytes_are_modelopts(name, dtype):
    # Row 2 needs subnormal block scales, which the next test covers.
    weights = random_matrix(96, 576, 1, dtype), np.delete(awkward_matrix(64, 208, 2, dtype), 2, axis=0)
    for weight in [random_matrix(256, 384, 1, dtype)] if name == "fp8-block" else weights:
        assert_same_parts(our_parts(name, weight), modelopt_parts(name, weight))


def test_only_blocks_whose_scale_marlin_would_erase_differ():
    weight = awkward_matrix(64, 208)
    ours, theirs = our_parts("nvfp4-w4a16", weight), modelopt_parts("nvfp4-w4a16", weight)
    subnormal = theirs["weight_scale"].astype(np.float32) < 2**-6
    assert subnormal.any()
    assert (ours["weight_scale"][subnormal] == 2**-6).all()
    assert (ours["weight_scale"] == theirs["weight_scale"])[~subnormal].all()
    assert (ours["weight"] == theirs["weight"])[np.repeat(~subnormal, 8, axis=1)].all()


def test_a_zero_matrix_has_none_of_modelopts_nan_scales():
    weight = np.zeros((4, 32), bfloat16)
    assert np.isnan(modelopt_parts("nvfp4-w4a16", weight)["weight_scale"].astype(np.float32)).all()
    assert (our_parts("nvfp4-w4a16", weight)["weight_scale"] == 1).all()
