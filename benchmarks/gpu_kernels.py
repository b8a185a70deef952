"""Our Triton kernels beside ModelOpt's encoder and beside a plain copy, on one GPU.

python benchmarks/gpu_kernels.py
"""

import time

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from triton.testing import do_bench

from fp4mix.quantize.covariance import regularise_covariance
from fp4mix.quantize.formats.nvfp4 import global_scale_for
from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.gptq import round_with_feedback
from fp4mix.quantize.grids import BLOCK, E4M3_MAX, scale_for
from fp4mix.quantize.kernels import gpu as gpu_kernels

# Far larger than the GPU's cache.
SHAPE = (32768, 8192)
NVFP4_BYTES, FP8_BYTES = 2 + 1 / 2 + 1 / BLOCK, 2 + 1
# Bolt's matrices: the format, and [batch, rows, columns].
SOLVES = {
    "1 expert up_proj": ("nvfp4-w4a16", (1, 2560, 1024)),
    "32 experts' up_proj": ("nvfp4-w4a16", (32, 2560, 1024)),
    "32 experts' down_proj": ("nvfp4-w4a16", (32, 1024, 2560)),
    "Mamba in_proj": ("fp8", (1, 18560, 4096)),
}


def kernel_seconds(work):
    return do_bench(work, return_mode="median") / 1e3


def wall_seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def time_encoders():
    weight = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) * 0.02
    copy = torch.empty_like(weight)
    bandwidth = 2 * weight.nbytes / kernel_seconds(lambda: copy.copy_(weight))
    amax = weight.abs().max().item()
    plain, roomy = (float(global_scale_for(amax, search)) for search in (False, True))
    plain_there, fp8_scale = (
        torch.tensor(float(s), device="cuda") for s in (plain, scale_for(amax, E4M3_MAX))
    )
    importance = torch.rand(SHAPE[1], device="cuda")

    # Both sides are given the global scale.
    def their_nvfp4():
        return NVFP4QTensor.quantize(weight, BLOCK, weights_scaling_factor_2=plain_there)[0]._quantized_data

    assert torch.equal(gpu_kernels.encode_nvfp4(weight, plain, None)[0], their_nvfp4())
    nvfp4_peer = kernel_seconds(their_nvfp4)
    fp8_peer = kernel_seconds(lambda: FP8QTensor.quantize(weight, fp8_scale))
    nvfp4_max = kernel_seconds(lambda: gpu_kernels.encode_nvfp4(weight, plain, None))
    nvfp4_search = kernel_seconds(lambda: gpu_kernels.encode_nvfp4(weight, roomy, importance))
    fp8 = kernel_seconds(lambda: gpu_kernels.encode_fp8(weight, fp8_scale))

    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {bandwidth / 1e9:,.0f} GB/s")
    print(f"{'':26}G weights/s   times ModelOpt   of the copy's bandwidth")
    for name, seconds, peer, moved in [
        ("ModelOpt NVFP4 max", nvfp4_peer, nvfp4_peer, NVFP4_BYTES),
        ("NVFP4 max", nvfp4_max, nvfp4_peer, NVFP4_BYTES),
        ("NVFP4 search, weighted", nvfp4_search, nvfp4_peer, NVFP4_BYTES),
        ("ModelOpt FP8", fp8_peer, fp8_peer, FP8_BYTES),
        ("FP8", fp8, fp8_peer, FP8_BYTES),
    ]:
        rate = weight.numel() / seconds
        print(f"{name:26}{rate / 1e9:11,.0f}{peer / seconds:17.1f}{rate * moved / bandwidth:26.0%}")


def time_solver(name, number_format, shape):
    batch, _, columns = shape
    weights = torch.randn(shape, device="cuda") * 0.02
    inputs = torch.randn(batch, 2 * columns, columns, device="cuda")
    covariance, amaxes = inputs.mT @ inputs / (2 * columns), weights.abs().amax((1, 2))

    def whole_and_rounding():
        # A Covariance keeps its factors, so the second call only rounds.
        feedback = regularise_covariance(covariance, 2 * columns)
        return [
            wall_seconds(lambda: round_with_feedback(number_format, weights, amaxes, feedback)) for _ in "12"
        ]

    whole, rounding = min(whole_and_rounding() for _ in range(4))
    print(f"{name:26}{whole * 1e3:8.1f}{rounding * 1e3:15.1f}{weights.numel() / whole / 1e6:14,.0f}")


def main():
    time_encoders()
    print(f"\n{'gptq':26}      ms   without factors   M weights/s")
    for name, (format_name, shape) in SOLVES.items():
        time_solver(name, VLLM_FORMATS[format_name], shape)


if __name__ == "__main__":
    main()
