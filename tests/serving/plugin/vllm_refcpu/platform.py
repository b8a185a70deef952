"""vLLM's CPU platform, without compiled kernels."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# vLLM picks compiled kernels by instruction set; take the same path on every host.
for probe in ("_is_avx512_supported", "_is_avx512_bf16_supported", "_is_amx_tile_supported"):
    setattr(torch.cpu, probe, lambda: False)


class RefCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # x86 demands triton-cpu, which has no wheel; other CPUs get vLLM's Triton-free runner.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        # The base class spawns workers to bind their threads, and each then imports vLLM anew.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
