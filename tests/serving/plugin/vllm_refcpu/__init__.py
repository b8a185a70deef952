"""Runs the official (CUDA) vLLM wheel on a CPU: plain torch stands in for its compiled kernels.

vLLM finds the two hooks below through the `.dist-info` folder beside this package, once their parent is on
PYTHONPATH. Nothing is installed, so the environment still serves on a GPU afterwards. The stand-ins replace
private names, which ties them to one release.
"""

import functools
from importlib import metadata

VLLM_VERSION = "0.35.0"


def platform_plugin():
    return "vllm_refcpu.platform.RefCpuPlatform"


@functools.cache
def ops_plugin():
    if (found := metadata.version("vllm")) != VLLM_VERSION:
        raise RuntimeError(f"The CPU plugin is written for vLLM {VLLM_VERSION}, not {found}.")
    from vllm.config import model
    from vllm.model_executor.models import registry

    from . import attention, block_fp8, delta_net, latent, mamba, marlin, moe, runner

    for module in (runner, attention, latent, delta_net, mamba, marlin, block_fp8, moe):
        module.install()
    # Trained Gemma 3 models overflow in F16, which the tight comparison needs. The tiny one does not.
    del model._FLOAT16_NOT_SUPPORTED_MODELS["gemma3"]
    # vLLM inspects each model class in a new interpreter so as not to initialise CUDA. There is none here.
    registry._run_in_subprocess = lambda inspect: inspect()
