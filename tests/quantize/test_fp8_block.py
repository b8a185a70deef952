import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from fp4mix.quantize.covariance import regularise_covariance
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.gptq import round_with_feedback
from tests.support.decode import decode_weight
from tests.support.matrices import assert_same_parts, awkward_matrix, random_matrix
from tests.support.reference_codecs import encode_fp8_block

BLOCK = VLLM_FORMATS["fp8-block"]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("shape", [(5, 128), (128, 128), (320, 384)])
def test_the_bytes_and_the_values_are_the_references(shape, dtype):
    weight = awkward_matrix(*shape, dtype=dtype)
    weight[128:256, :128] = 0
    parts = BLOCK.encode(weight, 0.0)
    assert_same_parts(parts, encode_fp8_block(weight))
    expected = decode_weight("weight", parts)
    np.testing.assert_array_equal(BLOCK.decode(parts), expected)
    np.testing.assert_array_equal(BLOCK.decode(parts | {"weight": parts["weight"][3:]}, 3), expected[3:])
    miss = expected - weight.astype(np.float64)
    assert BLOCK.squared_error(weight, parts)[0] == pytest.approx((miss**2).sum(), rel=1e-4)


def test_feedback_keeps_the_scales_and_lowers_the_outputs_error():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2048, 16, generator=generator) @ torch.randn(16, 256, generator=generator)
    inputs += 0.3 * torch.randn(2048, 256, generator=generator)
    weights = np.stack([random_matrix(200, 256, seed, np.float32) * (1 + seed) for seed in range(2)])
    covariance = regularise_covariance((inputs.T @ inputs / 2048)[None], torch.tensor([2048.0]))
    results = round_with_feedback(BLOCK, torch.from_numpy(weights), torch.zeros(2), covariance)
    for weight, parts in zip(weights, results, strict=True):
        plain = encode_fp8_block(weight)
        np.testing.assert_array_equal(parts["weight_scale"], plain["weight_scale"])
        ours, theirs = (
            (decode_weight("weight", each) - weight) @ inputs.numpy().T for each in (parts, plain)
        )
        assert np.linalg.norm(ours) < 0.5 * np.linalg.norm(theirs)


def test_each_128_inputs_of_a_token_get_a_scale():
    inputs = torch.from_numpy(random_matrix(6, 384, dtype=np.float32)).reshape(2, 3, 384)
    inputs[..., :128] *= 1e-5
    inputs[0, 0, 256:] = 0
    expected = []
    for group in inputs.split(128, dim=-1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        expected.append((group / scale).to(torch.float8_e4m3fn).float() * scale)
    assert torch.equal(BLOCK.round_inputs(inputs, None), torch.cat(expected, dim=-1))
