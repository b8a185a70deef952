"""The wall time of calibrated exports of SmolLM2, beside llm-compressor's GPTQ. Run it on two idle cores.

    python benchmarks/calibrated_speed.py --llm-compressor-python PEER/bin/python

Exits with 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from accuracy import Benchmark, Export
from measure import measure, processor

LEAST_RATIO = 2
DEFAULTS_SECONDS, FIRST_COMMAND_SECONDS = 600, 180


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llm-compressor-python", default=sys.executable)
    parser.add_argument("--repeats", type=int, default=2, help="of the comparison")
    arguments, missed = parser.parse_args(), []
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder, output = Path(folder), Path(folder, "out")
        benchmark = Benchmark(arguments)

        def seconds(label, method, data, *flags, **variables):
            command = benchmark.command(Export("smollm2", method, data), output)
            usage = measure([*command, *flags], env=os.environ | variables)
            shutil.rmtree(output)
            print(f"{label}: {usage}", flush=True)
            return usage.wall_seconds

        # A new user has no compiled kernels yet.
        first = seconds("The README's command", "gptq", "builtin", "--samples", 8, NUMBA_CACHE_DIR=folder)
        if first > FIRST_COMMAND_SECONDS:
            missed.append(f"the README's command takes over {FIRST_COMMAND_SECONDS} s")
        if seconds("All defaults", "gptq", "builtin") > DEFAULTS_SECONDS:
            missed.append(f"the defaults take over {DEFAULTS_SECONDS} s")
        ratio = statistics.mean(
            seconds("llm-compressor, narrow set", "llm-compressor-gptq", "narrow")
            / seconds("fp4mix, narrow set", "gptq", "narrow")
            for _ in range(arguments.repeats)
        )
    print(f"On the narrow set fp4mix is {ratio:.2f} times as fast as llm-compressor")
    if ratio < LEAST_RATIO:
        missed.append(f"that is below {LEAST_RATIO}")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
