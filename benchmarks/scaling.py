"""How an export's memory and time grow with layers, experts and tokens, as ratios to a base model.

Run from the repository's root: python -m benchmarks.scaling
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.bolt_blocks import write_samples
from benchmarks.measure import measure, processor
from tests.support import bolt_headers
from tests.support.tiny_models import build

BASE = {"repeats": 1, "experts": 64, "samples": 8}
CHANGES = {
    "10 x the layers": {"repeats": 10},
    "4 x the experts": {"experts": 256},
    "16 x the experts": {"experts": 1024},
    "4 x the tokens": {"samples": 32},
    "16 x the tokens": {"samples": 128},
}
SEQ_LEN = 256
# Prints the CPU time that the layers took, which leaves out imports and compiling.
CHILD = """
import json, sys, time, fp4mix
marks = {}
def mark(name, finished):
    marks[name] = time.process_time()
fp4mix.export_model(**json.loads(sys.argv[2]), progress=mark)
open(sys.argv[1], "w").write(str(marks["head"] - marks["embeddings"]))
"""


def run(folder, rounding, repeats, experts, samples):
    blocks = bolt_headers.block_settings("M*E" * repeats, f"{experts}x256 " * repeats, top_k=4)
    source = build("bolt", folder / "source", hidden_size=512, moe_latent_size=128, **blocks)
    write_samples(folder / "samples.jsonl", samples, SEQ_LEN, vocabulary=384)
    options = {"source": source, "output": folder / "out", "calib": folder / "samples.jsonl"}
    options |= {"rounding": rounding, "samples": samples, "seq_len": SEQ_LEN, "device": "cpu"}
    usage = measure([sys.executable, "-c", CHILD, folder / "seconds", json.dumps(options, default=str)])
    return float((folder / "seconds").read_text()), usage.peak_bytes


def run_in_scratch(rounding, change):
    with tempfile.TemporaryDirectory() as scratch:
        return run(Path(scratch), rounding, **BASE | change)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounding", default="gptq")
    rounding = parser.parse_args().rounding
    run_in_scratch(rounding, {})  # Fills numba's cache.
    seconds, peak = run_in_scratch(rounding, {})
    print(f"{processor()}, {rounding}. Base: {seconds:.1f} CPU-s, {peak / 2**20:,.0f} MiB", flush=True)
    for label, change in CHANGES.items():
        own_seconds, own_peak = run_in_scratch(rounding, change)
        print(f"{label}: time x {own_seconds / seconds:.1f}, memory x {own_peak / peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
