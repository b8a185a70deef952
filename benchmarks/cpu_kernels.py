"""Our encoders beside ModelOpt's on one CPU core. Exits with 1 if a target is missed.

    python benchmarks/cpu_kernels.py

Both sides start from a BF16 matrix and find its largest magnitude themselves.
"""

import statistics
import sys
import time

import numpy as np
import torch
from measure import processor
from ml_dtypes import bfloat16
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.quantize.kernels.magnitude import absolute_max

# One matrix of a Bolt expert. There are enough of them not to stay in a core's cache.
SHAPE = (2048, 1024)
MATRICES = 8
ROUNDS = 7
NVFP4_PEER, FP8_PEER = "ModelOpt NVFP4 max", "ModelOpt FP8"
TARGETS = {"NVFP4 max": 25, "NVFP4 search": 10}


def contenders(arrays):
    """By name: what to do to each matrix, given its index, and the peer to compare that with."""
    nvfp4, fp8 = VLLM_FORMATS["nvfp4-w4a16"], VLLM_FORMATS["fp8"]
    tensors = [torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) for array in arrays]
    importance = np.random.default_rng(1).lognormal(size=SHAPE[1]).astype(np.float32)

    def ours(number_format, **options):
        return lambda i: number_format.encode(arrays[i], absolute_max(arrays[i]), **options)

    parts = [ours(nvfp4)(i) for i in range(MATRICES)]
    theirs = NVFP4QTensor.quantize(tensors[0], 16)[0]._quantized_data
    np.testing.assert_array_equal(parts[0]["weight"], theirs.numpy())
    return {
        NVFP4_PEER: (lambda i: NVFP4QTensor.quantize(tensors[i], 16), None),
        "NVFP4 max": (ours(nvfp4), NVFP4_PEER),
        "NVFP4 search": (ours(nvfp4, search=True), NVFP4_PEER),
        "NVFP4 weighted": (ours(nvfp4, search=True, importance=importance), NVFP4_PEER),
        "NVFP4 decode": (lambda i: nvfp4.decode(parts[i]), None),
        "NVFP4 squared error": (lambda i: nvfp4.squared_error(arrays[i], parts[i]), None),
        FP8_PEER: (lambda i: FP8QTensor.quantize(tensors[i]), None),
        "FP8": (ours(fp8), FP8_PEER),
        "FP8 per row": (ours(VLLM_FORMATS["fp8-dynamic"]), FP8_PEER),
    }


def seconds(work):
    start = time.thread_time()
    for index in range(MATRICES):
        work(index)
    return time.thread_time() - start


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    arrays = [(0.02 * rng.standard_normal(SHAPE, np.float32)).astype(bfloat16) for _ in range(MATRICES)]
    table = contenders(arrays)
    # Taking turns spreads the machine's noise evenly. The first round compiles and is dropped.
    rounds = [{name: seconds(work) for name, (work, _) in table.items()} for _ in range(ROUNDS + 1)][1:]
    rates = {name: MATRICES * arrays[0].size / statistics.median(r[name] for r in rounds) for name in table}

    print(f"One of {processor()}\n{'':22}M weights/s   times ModelOpt")
    missed = False
    for name, (_, peer) in table.items():
        line = f"{name:22}{rates[name] / 1e6:11,.0f}"
        if peer:
            line += f"{rates[name] / rates[peer]:10.1f}"
        if name in TARGETS:
            met = rates[name] >= TARGETS[name] * rates[peer]
            line += f"   target {TARGETS[name]}: {'met' if met else 'MISSED'}"
            missed |= not met
        print(line)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
