"""A whole export beside ModelOpt's and beside a copy of the source. Exits with 1 if a target is missed.

    python benchmarks/export_speed.py [SOURCE] [--work FOLDER]

Each is a fresh process, with the source in the page cache. Our export also hashes, verifies and forces its
files to disk. ModelOpt's and `cp -r` do none of that.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import measure, processor
from safetensors import safe_open
from trained_models import download

TIMES_FASTER, SHARE_OF_MEMORY = 10, 0.25


def packed_bytes(folder):
    """The size of the NVFP4 weights, to show that both exports did the same work."""
    total = 0
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "numpy") as file:
            tensors = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118
            total += sum(t.get_shape()[0] * t.get_shape()[1] for t in tensors if t.get_dtype() == "U8")
    return total


def run(name, command, output, repeats):
    """The median run, and what it packed."""
    runs = []
    for _ in range(repeats):
        os.sync()
        runs.append(measure(command))
        packed = packed_bytes(output)
        shutil.rmtree(output)
    usage = sorted(runs, key=lambda run: run.wall_seconds)[repeats // 2]
    print(f"{name:16}{usage}", flush=True)
    return usage, packed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", help="a folder or a Hub id; by default Granite")
    parser.add_argument("--work", help="the folder to write in; by default the temporary one")
    arguments = parser.parse_args()
    source = arguments.source or download("granite")
    if not os.path.isdir(source):
        source = snapshot_download(source, allow_patterns=["*.safetensors", "*.json", "*.txt"])

    print(processor())
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        output = Path(work, "out")
        export = [sys.executable, "-m", "fp4mix", "export", source, output, "--recipe", "mlp-nvfp4"]
        peer = [sys.executable, Path(__file__).with_name("modelopt_export.py"), source, output]
        # Of three runs the median is not the one that reads the disk or compiles the kernels.
        copy, _ = run("cp -r", ["cp", "-rL", source, output], output, 3)
        ours, our_bytes = run("fp4mix max", [*export, "--rounding", "max"], output, 3)
        run("fp4mix search", [*export, "--rounding", "search"], output, 3)
        theirs, their_bytes = run("ModelOpt max", peer, output, 1)
    if our_bytes != their_bytes:
        sys.exit(
            f"The exports differ: {our_bytes:,} bytes of NVFP4 weights against ModelOpt's {their_bytes:,}."
        )

    faster, memory = theirs.wall_seconds / ours.wall_seconds, ours.peak_bytes / theirs.peak_bytes
    print(f"max is {faster:.1f} times as fast as ModelOpt (target: at least {TIMES_FASTER})")
    print(f"max takes {memory:.3f} of ModelOpt's memory (target: at most {SHARE_OF_MEMORY})")
    print(f"max takes {ours.wall_seconds / copy.wall_seconds:.1f} times as long as cp -r")
    return int(faster < TIMES_FASTER or memory > SHARE_OF_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
