"""The wall time, CPU time and peak memory of a command. Other benchmarks import `measure`."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Usage:
    wall_seconds: float
    cpu_seconds: float
    # The resident memory of the largest process.
    peak_bytes: int

    def __str__(self):
        return f"{self.wall_seconds:.2f} s, {self.cpu_seconds:.2f} CPU-s, {self.peak_bytes / 2**20:,.0f} MiB"


def measure(command, **options):
    """Run the command, with `options` as for subprocess.run. Its output is shown only if it fails."""
    with tempfile.NamedTemporaryFile("r") as figures:
        # A child starts with its parent's peak memory on record, so a small process goes in between.
        launcher = [sys.executable, "-S", __file__, figures.name, *map(str, command)]
        result = subprocess.run(launcher, capture_output=True, text=True, **options)
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
        return Usage(*json.load(figures))


def processor():
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"


def _launch(figures, *command):
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(figures).write_text(json.dumps([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak]))
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(_launch(*sys.argv[1:]))
