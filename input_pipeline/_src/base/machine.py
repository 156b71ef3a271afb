"""The cores and the memory that this process may use, which a container's cgroup may limit.

The cgroup files are read here, since psutil ignores them, and loky reads only those of the root
group: it misses the limits that Slurm and systemd set.
"""

import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

_ALL_CONTROLLERS = ""  # Version 2 of cgroups has one hierarchy, which has no name.


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores that this process may run on, or fewer if a cgroup has a quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    version_1 = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    version_2 = _limits(root, _ALL_CONTROLLERS, ["cpu.max"])
    for quota, period in [*version_1, *version_2]:
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the bytes of the machine's memory, or fewer if a cgroup has a limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    version_1 = _limits(root, "memory", ["memory.limit_in_bytes"])
    version_2 = _limits(root, _ALL_CONTROLLERS, ["memory.max"])
    for [limit] in [*version_1, *version_2]:
        memory = min(memory, limit)
    return memory


def _limits(root: Path, controller: str, files: list[str]) -> Iterator[list[int]]:
    """Yields the numbers in these files, for each of our cgroups that sets a limit in them."""
    for folder in _cgroup_folders(root, controller):
        words = []
        for file in files:
            words += _text_if_any(folder / file).split()
        if words and all(word.isdigit() for word in words):  # "max" or -1 means no limit.
            yield [int(word) for word in words]


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup, and those of all the groups above it."""
    hierarchy = root / "sys/fs/cgroup" / controller
    for line in _text_if_any(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)  # such as "4:cpu,cpuacct:/job"
        if controller in controllers.split(","):
            group = Path(name).relative_to("/")
            for each in [group, *group.parents]:
                yield hierarchy / each


def peak_memory(process: int | None = None) -> int:
    """Returns the most bytes that a process has had resident, by default this one.

    Outside Linux, it gives 0 for another process.
    """
    peak = _status_bytes(process, "VmHWM")
    if peak or process:
        return peak
    # On Linux, this would count the parent's peak too.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _status_bytes(process: int | None, name: str) -> int:
    """Reads a size from a process's status in /proc, or gives 0 if there is none."""
    status = _text_if_any(Path(f"/proc/{process or 'self'}/status"))
    kilobytes = re.search(rf"{name}:\s*(\d+)", status)
    if not kilobytes:
        return 0
    return 1024 * int(kilobytes[1])


def _text_if_any(path: Path) -> str:
    if not path.exists():
        return ""
    return path.read_text()
