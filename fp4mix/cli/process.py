"""Settings for the command's own process. A program that imports fp4mix keeps its own."""

from __future__ import annotations

import ctypes
import gc
import os
import platform
from pathlib import Path

from fp4mix.machine import core_count, cpu_quota

# Options of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call it before numpy or torch is imported."""
    # Nothing here multiplies with numpy's BLAS, whose idle threads would spin against ours.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "1")
    # torch counts the machine's cores. Threads beyond a container's quota only get it throttled.
    if cpu_quota() == (cores := core_count()):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    # Imports and plans make many lasting objects, which the default setting scans over and over.
    gc.set_threshold(200_000)
    _avoid_page_faults()


def _avoid_page_faults() -> None:
    """Every batch frees buffers that the next one needs: keep the small, and give the large huge pages."""
    is_tuned = os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
