"""NVFP4 weights through the Python side of vLLM's Marlin path.

vLLM pads, permutes and re-encodes the scales (as S0E5M3) as it does on a GPU. Only the CUDA repack and matrix
products are replaced: they undo that encoding, and unpack the nibbles with vLLM's own `break_fp4_bytes`.
"""

import torch
from torch.nn import functional
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

# Address -> (the packed tensor, held so that its address is not reused; the weight in F32).
_decoded = {}


def gptq_marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    assert num_bits == 4 and b_q_weight.shape == (size_k // 8, size_n)
    return b_q_weight.T.contiguous().view(size_k // 16, size_n * 2)  # Marlin's shape, in plain order.


def decode(packed, scales, global_scale, dtype):
    rows, columns = marlin_utils.marlin_repacked_nk(packed, 4)
    permuted = (scales.view(torch.uint8).to(torch.int16) << 7).view(torch.half).float() / 2**7
    positions = torch.arange(permuted.numel()).view(permuted.shape)
    order = marlin_utils.marlin_permute_scales(positions, columns, rows, 16)
    block_scales = permuted.new_empty(permuted.numel())
    block_scales[order.view(-1, 4)[:, [0, 2, 1, 3]].flatten()] = permuted.flatten()
    block_scales = block_scales.view(columns // 16, rows).T[..., None]
    global_scale = global_scale.double() / marlin_utils_fp4.nvfp4_marlin_process_global_scale(1.0, dtype)
    values = break_fp4_bytes(packed.view(torch.uint8).view(rows, columns // 2), torch.float32)
    return (values.view(rows, -1, 16) * block_scales * global_scale.float()).view(rows, columns)


def weight_of(packed, scales, global_scale, dtype):
    if packed.data_ptr() not in _decoded:
        _decoded[packed.data_ptr()] = packed, decode(packed, scales, global_scale, dtype)
    return _decoded[packed.data_ptr()][1]


def marlin_gemm(*, a, b_q_weight, b_bias, b_scales, global_scale, **_):
    if b_bias is not None:
        b_bias = b_bias[marlin_utils.marlin_permute_bias(torch.arange(len(b_bias))).argsort()].float()
    weight = weight_of(b_q_weight, b_scales, global_scale, a.dtype)
    return functional.linear(a.float(), weight, b_bias).to(a.dtype)


def moe_align_block_size(topk_ids, block_size, expert_count, expert_map, **_):
    """In place of Marlin's sorted blocks, one expert id for each row."""
    experts = topk_ids.flatten().long()
    return None, experts if expert_map is None else expert_map[experts], None


def moe_wna16_marlin_gemm(
    x, out, packed, bias, scales, global_scales, zeros, workspace, order, experts, padded, routing, **options
):
    assert bias is None and zeros is None
    result = torch.zeros(out.shape)
    for expert in experts[experts >= 0].unique().tolist():
        rows = (experts == expert).nonzero()[:, 0]
        weight = weight_of(packed[expert], scales[expert], global_scales[expert], x.dtype)
        result[rows] = x[rows // options["top_k"]].float() @ weight.T
    if options["mul_topk_weights"]:
        result *= routing.reshape(-1, 1)
    return out.copy_(result)


def install():
    from vllm import _custom_ops
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.nvfp4 import marlin
    from vllm.model_executor.layers.fused_moe.experts import marlin_moe
    from vllm.platforms import PlatformEnum

    # For W4A4 linears: vLLM's own emulation, which rounds the inputs, unless Marlin is asked for.
    kernels = [linear.EmulationNvFp4LinearKernel, linear.MarlinNvFp4LinearKernel]
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = kernels
    marlin.is_fp4_marlin_supported = lambda: True
    marlin_moe.MarlinExpertsBase._supports_current_device = staticmethod(lambda: True)
    marlin_moe.get_marlin_workspace = lambda device: None
    marlin_moe.moe_align_block_size = moe_align_block_size
    _custom_ops.gptq_marlin_repack = gptq_marlin_repack
    _custom_ops.moe_wna16_marlin_gemm = moe_wna16_marlin_gemm
    _custom_ops.moe_sum = lambda x, out, *_: out.copy_(x.float().sum(1))
    torch.ops.vllm.marlin_gemm = marlin_gemm
