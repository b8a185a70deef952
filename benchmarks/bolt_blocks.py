"""Export random blocks of Bolt 74B's real sizes, and report the peak memory and the time for each block.

The model is a Mamba block, an attention block and the largest MoE block, with the real vocabulary: 7.8 GB.
Run from the repository's root: python -m benchmarks.bolt_blocks FOLDER
"""

import argparse
import json
import shutil
import sys
import time
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

import fp4mix
from benchmarks.measure import measure, processor
from tests.support import bolt_headers, layouts
from tests.support.tiny_tokenizer import write_tokenizer

BLOCKS = {"M": "Mamba", "*": "attention", "E": "MoE"}
LARGEST_MOE = "496x2560"


def random_bytes(name, dtype, shape, pool):
    """Normal values, cut from one pool because drawing four billion takes minutes."""
    count = int(np.prod(shape))
    if len(shape) == 1:
        value = {"A_log": 0.0, "dt_bias": -2.0}.get(name.split(".")[-1], 0.0 if "bias" in name else 1.0)
        return np.full(count, value, np.float32 if dtype == "F32" else ml_dtypes.bfloat16).tobytes()
    start = zlib.crc32(name.encode()) % (len(pool) // 2)
    return np.resize(pool[start : start + count], count).tobytes()


def build(folder, experts):
    config = bolt_headers.bolt_config()
    config["llm_config"] |= bolt_headers.block_settings("".join(BLOCKS), experts, top_k=9)
    layout = {name: spec for name, spec in layouts.bolt(config).items() if name.startswith("language_model.")}
    pool = np.random.default_rng(0).standard_normal(50_000_017, np.float32) * 0.02
    pool = pool.astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True)
    bolt_headers.write_shards(folder, layout, 4, lambda name: random_bytes(name, *layout[name], pool))
    write_tokenizer(folder, reasoning=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_samples(path, samples, length, vocabulary=131072):
    ids = np.random.default_rng(1).integers(vocabulary, size=(samples, length))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))


def timed_export(times_file, options):
    """Runs in a process of its own, so that its peak memory is its own."""
    options = json.loads(options)
    # CPU time holds up on a busy machine. A GPU's work shows only in the wall time.
    clock = time.process_time if options["device"] == "cpu" else time.monotonic
    marks = []
    fp4mix.export_model(**options, progress=lambda name, _: marks.append((name, clock())))
    ends = [moment for _, moment in marks[1:]] + [clock()]
    seconds = {name: end - start for (name, start), end in zip(marks, ends, strict=True)}
    Path(times_file).write_text(json.dumps(seconds))


def whole_model_seconds(seconds, experts):
    """MoE blocks are scaled by their expert weights, which overstates the cost of the smaller ones."""

    def size(text):
        return np.prod([int(number) for number in text.split("x")])

    moe_blocks = sum(map(size, bolt_headers.EXPERTS.split())) / size(experts)
    counts = {"Mamba": bolt_headers.PATTERN.count("M"), "attention": bolt_headers.PATTERN.count("*")}
    return sum(seconds[name] * count for name, count in (counts | {"MoE": moe_blocks}).items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs 15 GB; the model is kept there for the next run")
    parser.add_argument("--rounding", nargs="+", default=["max", "gptq"])
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--experts", default=LARGEST_MOE, help="count x width")
    args = parser.parse_args()

    source, output = args.folder / f"source-{args.experts}", args.folder / "output"
    if not (source / "config.json").exists():
        shutil.rmtree(source, ignore_errors=True)
        build(source, args.experts)
    data, times = args.folder / "samples.jsonl", args.folder / "times.json"
    write_samples(data, args.samples, args.seq_len)
    print(f"{processor()}, device {args.device}, {args.samples} x {args.seq_len} tokens", flush=True)
    for rounding in args.rounding:
        options = {"source": str(source), "recipe": "nemotron-bolt", "rounding": rounding, "calib": str(data)}
        options |= {"samples": args.samples, "seq_len": args.seq_len, "device": args.device}
        estimate = fp4mix.plan_export(**options).peak_memory_bytes
        child = "import sys; from benchmarks.bolt_blocks import timed_export; timed_export(*sys.argv[1:])"
        usage = measure([sys.executable, "-c", child, times, json.dumps(options | {"output": str(output)})])
        shutil.rmtree(output)
        stages = json.loads(times.read_text())
        seconds = {name: stages[f"layer {n} of {len(BLOCKS)}"] for n, name in enumerate(BLOCKS.values(), 1)}
        print(f"{rounding}: {usage}; `plan` estimated {estimate / 2**20:,.0f} MiB")
        unit = "CPU-s" if args.device == "cpu" else "s"
        print("  " + ", ".join(f"{name} {value:.1f} {unit}" for name, value in seconds.items()))
        whole = whole_model_seconds(seconds, args.experts)
        print(f"  extrapolated to all 88 blocks: {whole:,.0f} {unit}", flush=True)


if __name__ == "__main__":
    main()
