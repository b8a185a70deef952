"""Our ggml encoders against llama.cpp's, on one thread and the same importances: speed and weighted error.

    python benchmarks/gguf_kernels.py path/to/libggml-base.so

A stock build knows the K-quants and their fallbacks. A build of the ROCmFPX fork knows its own types too.
"""

import argparse
import ctypes
import time

import numpy as np

from fp4mix.quantize.formats.ggml import GGUF_FORMATS

ROWS, COLUMNS = 480, 2560


def best_time(work):
    times = []
    for _ in range(3):
        start = time.thread_time()
        result = work()
        times.append(time.thread_time() - start)
    return min(times), result


def compare(library, number_format, weight, importance):
    def theirs():
        packed = np.empty(number_format.part_specs(*weight.shape)["weight"][1], np.uint8)
        arrays = [array.ctypes.data for array in (weight, packed, importance)]
        library.ggml_quantize_chunk(number_format.type_id, *arrays[:2], 0, *weight.shape, arrays[2])
        return {"weight": packed}

    our_time, our_parts = best_time(lambda: number_format.encode(weight, 0.0, importance=importance))
    their_time, their_parts = best_time(theirs)
    decode_time, _ = best_time(lambda: number_format.decode(our_parts))
    our_error, their_error = (
        (np.square(number_format.decode(parts) - weight, dtype=np.float64) * importance).sum()
        for parts in (our_parts, their_parts)
    )
    millions = weight.size / 1e6
    print(
        f"| `{number_format.name}` | {millions / our_time:.0f} | {their_time / our_time:.1f} "
        f"| {our_error / their_error:.3f} | {millions / decode_time:.0f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    library = ctypes.CDLL(parser.parse_args().library)
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, number, number, number, pointer]
    is_fork = hasattr(library, "rocmfp4_quantize_q4_0")
    random = np.random.default_rng(0)
    weight = (random.standard_t(8, (ROWS, COLUMNS)) * 0.04).astype(np.float32)
    importance = random.lognormal(0, 1, COLUMNS).astype(np.float32)
    print(
        "| Type | Encoding, M weights/s | Speed, ours over theirs | Error, ours over theirs | Decoding, M/s |"
    )
    print("|---|---|---|---|---|")
    for number_format in GGUF_FORMATS.values():
        comparable = number_format.row_multiple > 1 and not number_format.has_global_scale
        if comparable and (is_fork or not number_format.needs_fork):
            compare(library, number_format, weight, importance)


if __name__ == "__main__":
    main()
