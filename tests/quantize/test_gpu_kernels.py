"""The Triton kernels give the CPU's bytes. test_gpu_interpreted.py runs these without a GPU."""

import os
from dataclasses import astuple

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from fp4mix.quantize.covariance import regularise_covariance
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.gptq import round_with_feedback
from fp4mix.quantize.grids import E2M1_LEVELS, E4M3_LEVELS, SEARCH_OFFSETS, Levels, SearchedScales
from fp4mix.quantize.kernels import feedback_cpu
from fp4mix.quantize.kernels.magnitude import absolute_max
from fp4mix.quantize.kernels.panel import Panel
from tests.support.matrices import assert_same_parts, awkward_matrix, random_importance, random_matrix

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="no CUDA device"),
]
every_encoder = pytest.mark.parametrize(
    ("name", "rounding"),
    [("nvfp4-w4a16", rounding) for rounding in ("max", "search", "weighted")]
    + [("fp8", "max"), ("fp8-dynamic", "max")],
)


def check_encoder(name, rounding, weight, amax):
    from fp4mix.quantize.formats.on_gpu import decode_on, encode_on

    importance = random_importance(weight.shape[1]) if rounding == "weighted" else None
    options = {"search": rounding != "max", "importance": importance}
    expected = VLLM_FORMATS[name].encode(weight, amax, **options)
    assert_same_parts(encode_on(DEVICE, VLLM_FORMATS[name], weight, amax, **options), expected)
    decoded = decode_on(DEVICE, VLLM_FORMATS[name], expected).cpu().numpy()
    np.testing.assert_array_equal(decoded, VLLM_FORMATS[name].decode(expected))


@every_encoder
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_encoders_give_the_cpus_bytes(name, rounding, dtype):
    for shape in [(5, 16), (7, 2064)] + ([] if INTERPRETED else [(4099, 1856)]):
        weight = awkward_matrix(*shape, dtype=dtype)
        check_encoder(name, rounding, weight, absolute_max(weight))


@every_encoder
@pytest.mark.parametrize("amax", [0.0, 1e-33, 300.7, 2688.0, 1e30])
def test_every_bf16_value_up_to_the_largest_gives_the_cpus_bytes(name, rounding, amax):
    values = np.arange(0, 2**16, 17 if INTERPRETED else 1, dtype=np.uint16).view(bfloat16).astype(np.float32)
    weight = np.resize(values[np.abs(values) <= amax], (4, len(values) // 64 * 16)).astype(bfloat16)
    check_encoder(name, rounding, weight, amax)


@pytest.mark.parametrize("name", ["fp8", "fp8-dynamic"])
def test_fp8_takes_any_row_length(name):
    for columns in (1, 40):
        weight = random_matrix(3, columns)
        check_encoder(name, "max", weight, absolute_max(weight))


def test_fp8_blocks_give_the_cpus_bytes():
    check_encoder("fp8-block", "max", awkward_matrix(130, 256), 0.0)


def problem(batch, rows, columns):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(batch, 512, columns, generator=generator)
    inputs += torch.randn(batch, 512, 4, generator=generator) @ torch.randn(4, columns, generator=generator)
    weights = np.stack([random_matrix(rows, columns, seed, np.float32) for seed in range(batch)])
    return torch.from_numpy(weights), inputs.mT @ inputs / 512


def panels(columns, group):
    """One panel for the CPU and a copy for Triton. The rows end in the middle of a program."""
    batch, rows = (2, 48) if INTERPRETED else (5, 2000)
    weights, covariance = problem(batch, rows, columns)
    weights[:, 0] = 0
    factors = regularise_covariance(covariance, 512).factors(group)
    panel = Panel(
        weights.mT.contiguous(), 0.1 * weights.mT.flip(1).contiguous(), factors.lower, factors.pivots
    )
    return panel, Panel(*(tensor.to(DEVICE, copy=True) for tensor in astuple(panel)))


@pytest.mark.parametrize(
    ("levels", "group", "unit", "lowest_code", "candidates"),
    [(E2M1_LEVELS, 16, 1e-3, 8, SEARCH_OFFSETS), (Levels(1, 2.0, -10, 10), 32, 0.5, 1, (0, 1))],
    ids=["nvfp4", "rocmfp4"],
)
def test_a_panel_with_searched_scales_gives_the_cpus_codes(levels, group, unit, lowest_code, candidates):
    from fp4mix.quantize.kernels import feedback_gpu

    here, there = panels(32 if INTERPRETED else 128, group)
    units = unit * torch.arange(1, len(here.weights) + 1)
    expected = feedback_cpu.round_searching(
        here, levels, SearchedScales(group, units, lowest_code, candidates)
    )
    scales = SearchedScales(group, units.to(DEVICE), lowest_code, candidates)
    found = feedback_gpu.round_searching(there, levels, scales)
    for ours, theirs in zip((*found, there.weights), (*expected, here.weights), strict=True):
        assert torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize(
    ("levels", "step"), [(E4M3_LEVELS, 1e-3), (Levels.integers(-32, 31), 4e-3)], ids=["fp8", "6-bit"]
)
def test_a_panel_with_fixed_scales_gives_the_cpus_codes(levels, step):
    from fp4mix.quantize.kernels import feedback_gpu

    here, there = panels(19 if INTERPRETED else 123, 1)
    generator = torch.Generator().manual_seed(1)
    steps = step * torch.randint(-2, 3, here.weights.shape, generator=generator)
    offsets = step * torch.rand(here.weights.shape, generator=generator)
    expected = feedback_cpu.round_fixed(here, levels, steps, offsets)
    found = feedback_gpu.round_fixed(there, levels, steps.to(DEVICE), offsets.to(DEVICE))
    assert torch.equal(found.cpu(), expected)
    assert torch.equal(there.weights.cpu(), here.weights)


if not INTERPRETED:

    @pytest.mark.parametrize("name", ["nvfp4-w4a16", "fp8", "fp8-dynamic"])
    def test_a_batch_solved_on_the_gpu_is_as_good_as_on_the_cpu(name):
        number_format = VLLM_FORMATS[name]
        weights, covariance = problem(3, 200, 400)

        def output_error(parts):
            miss = torch.from_numpy(np.stack([number_format.decode(each) for each in parts])) - weights
            return ((miss @ covariance) * miss).sum((1, 2))

        def solve_on(device):
            feedback = regularise_covariance(covariance.to(device), 512)
            there = weights.to(device)
            return output_error(round_with_feedback(number_format, there, there.abs().amax((1, 2)), feedback))

        # Matrix products add in another order, so a few codes differ.
        torch.testing.assert_close(solve_on("cuda"), solve_on("cpu"), rtol=0.01, atol=0)
        plain = [
            number_format.encode(weight, absolute_max(weight), search=True) for weight in weights.numpy()
        ]
        assert (solve_on("cuda") < 0.6 * output_error(plain)).all()

    def test_a_matrix_of_more_than_2_to_the_31_weights():
        from fp4mix.quantize.formats.on_gpu import encode_on

        if torch.cuda.mem_get_info()[0] < 8 * 2**30:
            pytest.skip("needs 8 GiB of free GPU memory")
        last_rows = random_matrix(4, 4096)
        weight = torch.zeros((2**19 + 4, 4096), dtype=torch.bfloat16, device="cuda")
        weight[-4:] = torch.from_numpy(last_rows.astype(np.float32))
        for number_format in VLLM_FORMATS.values():
            parts = encode_on("cuda", number_format, weight, 1.0, search=True)
            ends = {name: array[-4:] if array.ndim else array for name, array in parts.items()}
            if number_format.block_rows > 1:
                ends["weight_scale"] = ends["weight_scale"][-1:]
            assert_same_parts(ends, number_format.encode(last_rows, 1.0, search=True))
