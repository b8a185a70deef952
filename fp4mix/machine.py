"""The memory and the cores that this process may use within its containers, and threads on those cores."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_PROCESS = Path("/proc/self")
# More threads than this only wait for the disk.
_MOST_THREADS = 16


def memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def cpu_quota() -> int | None:
    """In cores. None: no container sets one."""
    settings = (
        _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _control_groups("cpu")
    )
    # An unlimited group gives a period alone.
    return min((math.ceil(pair[0] / pair[1]) for pair in settings if len(pair) == 2), default=None)


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def thread_count() -> int:
    return min(core_count(), _MOST_THREADS)


def run_in_threads(tasks: Iterable[Callable[[], T]]) -> list[T]:
    """Each thread takes its next task itself: a future for each would wake the caller thousands of times."""
    waiting, results = deque(enumerate(tasks)), {}

    def work() -> None:
        try:
            while True:
                try:
                    place, task = waiting.popleft()
                except IndexError:
                    return
                results[place] = task()
        finally:
            waiting.clear()

    threads = thread_count()
    with ThreadPoolExecutor(threads) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(min(threads, len(waiting)))]:
                worker.result()
        finally:
            # After a failure or Ctrl-C, only the running tasks are waited for.
            waiting.clear()
    return [results[place] for place in range(len(results))]


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroups, v1 and v2, and of those around them, whose limits bind too."""
    paths = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        is_wanted = kind == "cgroup2" or controller in options.split(",")
        if is_wanted and kind in paths and paths[kind].is_relative_to(root):
            inner = paths[kind].relative_to(root)
            yield from (mount_point / group for group in (inner, *inner.parents))


def _numbers(*files: Path) -> list[int]:
    """Without "max" and -1, which mean no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
