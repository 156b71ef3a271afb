"""What all the iterators of one reader share."""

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
        self.arena = Arena.create(min(usable_memory(), _MOST_ARENA_BYTES))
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
