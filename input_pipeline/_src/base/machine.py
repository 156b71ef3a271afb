"""The cores and the memory that this process may use, which a container's cgroup may limit."""

import ctypes
import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa


def usable_cores(root: Path = Path("/")) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = [
        *_limits(root, "", "cpu.max"),
        *_limits(root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    limits = [*_limits(root, "", "memory.max"), *_limits(root, "memory", "memory.limit_in_bytes")]
    return min(
        [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)]
    )


def _limits(root: Path, controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our group and each above it that sets a limit. Version 2 names no controller."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (
            (Path(group), *Path(group).parents) if controller in controllers.split(",") else ()
        ):
            paths = [
                root / "sys/fs/cgroup" / controller / folder.relative_to("/") / file
                for file in files
            ]
            words = [word for path in paths if path.exists() for word in path.read_text().split()]
            if words and all(map(str.isdigit, words)):  # No limit is written as "max" or -1.
                yield list(map(int, words))


def peak_memory(process: int | None = None) -> int:
    """The most bytes that a process has had resident. For another than this one, only Linux tells."""
    # Linux's `ru_maxrss` would count the parent's peak too.
    return _status_bytes(process, "VmHWM") or (
        0 if process else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )


def resident_memory() -> int:
    """This process's bytes, or 0 outside Linux."""
    return _status_bytes(None, "VmRSS")


def _status_bytes(process: int | None, name: str) -> int:
    status = Path(f"/proc/{process or 'self'}/status")
    found = status.exists() and re.search(rf"{name}:\s*(\d+)", status.read_text())
    return 1024 * int(found[1]) if found else 0


def release_freed_memory() -> None:
    """Arrow's allocator and glibc's keep what has been freed, unless they are asked to return it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
