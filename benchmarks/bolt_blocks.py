"""Export random blocks of Bolt 74B's real sizes, and report the peak memory and the time for each block.

By default they are a Mamba block, an attention block and the largest MoE block, with the real vocabulary:
7.8 GB. Exits with 1 if a peak is above the estimate of `plan`, or above --most-gib.
Run from the repository's root: python -m benchmarks.bolt_blocks FOLDER
"""

import argparse
import json
import math
import shutil
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import yaml

import fp4mix
from benchmarks.measure import measure, processor
from tests.support import bolt_headers, layouts
from tests.support.exports import as_flags, write_recipe
from tests.support.tiny_tokenizer import write_tokenizer

BLOCKS = {"M": "Mamba", "*": "attention", "E": "MoE"}
LARGEST_MOE = "496x2560"
# The `fp4mix` command, which also writes each stage's time to the file named first.
TIMED_COMMAND = """
import json, pathlib, sys, time
import fp4mix.cli

def timed_export(*paths, progress, **options):
    del fp4mix.export_model
    # CPU time holds up on a busy machine. A GPU's work shows only in the wall time.
    clock = time.process_time if options["device"] == "cpu" else time.monotonic
    marks = []
    result = fp4mix.export_model(*paths, **options, progress=lambda name, _: marks.append((name, clock())))
    ends = [moment for _, moment in marks[1:]] + [clock()]
    times.write_text(json.dumps({name: end - start for (name, start), end in zip(marks, ends)}))
    return result

times, fp4mix.export_model = pathlib.Path(sys.argv.pop(1)), timed_export
fp4mix.cli.main()
"""


def random_bytes(name, dtype, shape, pool):
    """Normal values, cut from one pool because drawing four billion takes minutes."""
    count = int(np.prod(shape))
    if len(shape) == 1:
        value = {"A_log": 0.0, "dt_bias": -2.0}.get(name.split(".")[-1], 0.0 if "bias" in name else 1.0)
        return np.full(count, value, np.float32 if dtype == "F32" else ml_dtypes.bfloat16).tobytes()
    start = zlib.crc32(name.encode()) % (len(pool) // 2)
    return np.resize(pool[start : start + count], count).tobytes()


def build(folder, blocks, experts):
    config = bolt_headers.bolt_config()
    config["llm_config"] |= bolt_headers.block_settings(blocks, f"{experts} " * blocks.count("E"), top_k=9)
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


def write_bolt_recipe(folder):
    """`nemotron-bolt`, with optional rules, since some kinds of block may be left out."""
    recipe = yaml.safe_load((Path(fp4mix.__file__).parent / "recipes/builtin/nemotron-bolt.yaml").read_text())
    return write_recipe(folder, *(rule | {"optional": True} for rule in recipe.pop("rules")), **recipe)


def whole_model_seconds(seconds, experts):
    """MoE blocks are scaled by their expert weights, which overstates the cost of the smaller ones."""

    def size(text):
        return np.prod([int(number) for number in text.split("x")])

    moe_blocks = sum(map(size, bolt_headers.EXPERTS.split())) / size(experts)
    counts = {"Mamba": bolt_headers.PATTERN.count("M"), "attention": bolt_headers.PATTERN.count("*")}
    return sum(seconds[name] * count for name, count in (counts | {"MoE": moe_blocks}).items())


def export(source, data, rounding, args):
    """Print the figures of one export, and return whether its memory stayed within bounds."""
    output, times = args.folder / "output", args.folder / "times.json"
    options = {"recipe": write_bolt_recipe(args.folder), "rounding": rounding, "calib": data}
    options |= {"samples": args.samples, "seq_len": args.seq_len, "device": args.device}
    estimate = fp4mix.plan_export(source, **options).peak_memory_bytes
    usage = measure(
        [sys.executable, "-c", TIMED_COMMAND, times, "export", source, output, *as_flags(options)]
    )
    shutil.rmtree(output)
    stages, count = json.loads(times.read_text()), len(args.blocks)
    seconds = {BLOCKS[block]: stages[f"layer {n} of {count}"] for n, block in enumerate(args.blocks, 1)}
    print(f"{rounding}: {usage}; `plan` estimated {estimate / 2**20:,.0f} MiB")
    unit = "CPU-s" if args.device == "cpu" else "s"
    print("  " + ", ".join(f"{name} {value:.1f} {unit}" for name, value in seconds.items()))
    if len(seconds) == len(BLOCKS):
        print(f"  extrapolated to all 88 blocks: {whole_model_seconds(seconds, args.experts):,.0f} {unit}")
    # The estimate is for a CPU.
    bound = min(estimate if args.device == "cpu" else math.inf, args.most_gib * 2**30)
    if usage.peak_bytes > bound:
        print(f"  MISSED: the peak is above {bound / 2**20:,.0f} MiB")
    sys.stdout.flush()
    return usage.peak_bytes <= bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs 15 GB; the model is kept there for the next run")
    parser.add_argument("--rounding", nargs="+", default=["max", "gptq"])
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--blocks", default="".join(BLOCKS), help="a letter for each, of M, * and E")
    parser.add_argument("--experts", default=LARGEST_MOE, help="count x width")
    parser.add_argument("--most-gib", type=float, default=math.inf, help="a further bound on the peak")
    args = parser.parse_args()

    source = args.folder / f"source-{args.blocks.replace('*', 'A')}-{args.experts}"
    if not (source / "config.json").exists():
        shutil.rmtree(source, ignore_errors=True)
        build(source, args.blocks, args.experts)
    data = args.folder / "samples.jsonl"
    write_samples(data, args.samples, args.seq_len)
    print(f"{processor()}, device {args.device}, {args.samples} x {args.seq_len} tokens", flush=True)
    fits = [export(source, data, rounding, args) for rounding in args.rounding]
    return 0 if all(fits) else 1


if __name__ == "__main__":
    sys.exit(main())
