"""The matrix product of block FP8. vLLM itself rounds the inputs."""

from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum

BLOCK = 128


class BlockFp8Kernel(linear.Fp8BlockScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        weight = B.float() * Bs.repeat_interleave(BLOCK, 0)[: len(B)].repeat_interleave(BLOCK, 1)
        return A.float() * As.repeat_interleave(BLOCK, 1) @ weight.T


def install():
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [BlockFp8Kernel]
