"""What all the iterators of one reader share."""

import resource
from typing import Self

from ..base import usable_memory
from ..config import DataSettings
from .arena import Arena
from .growth import Growth
from .memory import MemoryBudget
from .pool import JobPool

_MOST_ARENA_BYTES = 256 << 30  # of addresses; only what is in use takes memory


class Resources:
    """The arena, the budget and the workers. They end when their last holder lets go."""

    def __init__(self, settings: DataSettings) -> None:
        growth = Growth(settings.reader.processes)
        self.arena = Arena.create(_arena_capacity())
        self.memory = MemoryBudget(settings.reader.memory_bytes, growth.limit)
        self.workers = JobPool(settings, growth, self.memory, self.arena)
        self._holders = 0

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:
            self.workers.close()

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


def _arena_capacity() -> int:
    """The arena is a file that is mapped whole, so `ulimit -f` and `ulimit -v` bound it too."""
    capacity = min(usable_memory(), _MOST_ARENA_BYTES)
    file_size, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if file_size != resource.RLIM_INFINITY:
        capacity = min(capacity, file_size)
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if addresses != resource.RLIM_INFINITY:
        capacity = min(capacity, addresses // 4)
    return capacity
