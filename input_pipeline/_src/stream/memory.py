"""What a config's open bundles need of a reader's memory.

All of it follows from the listing, so it is known before anything is read.
"""

from typing import NamedTuple

from ..workers import WORKER_BYTES, MemoryBudget
from .sources import ListedSources

_SLABS_HELD = 3  # one being filled, and two on their way


class ReaderMemory(NamedTuple):
    """The most that a reader takes, beside the trainer's own libraries."""

    rows_bytes: int  # for the arena, the buffers and the slabs
    workers: int

    @property
    def total_bytes(self) -> int:
        """With an allowance for each worker, and one for the threads of the trainer's process."""
        return self.rows_bytes + (self.workers + 1) * WORKER_BYTES


def reader_memory(data: ListedSources, readers: int, workers: int) -> ReaderMemory:
    """Returns the budget, or what the open windows need if that is more, and the workers."""
    settings = data.settings.reader
    budget = MemoryBudget(settings.memory_bytes, workers)
    return ReaderMemory(max(budget.limit, least_bytes(data, readers)), workers)


def least_bytes(data: ListedSources, readers: int) -> int:
    """Returns what one reader must hold: its first step's windows, slabs and excluded values."""
    sizes = zip(_open_bundles(data), data.window_bytes(), strict=True)
    windows = sum(count * size for count, size in sizes)
    row_format = data.makers[0].task.rows
    row_bytes = 4 * sum(map(row_format.words_of, row_format.fields))
    slabs = _SLABS_HELD * row_bytes * data.settings.schedule.batching.rows
    lists = {values for source in data.sources for values in source.excluded}
    return windows // readers + slabs // readers + sum(values.hashes.nbytes for values in lists)


def _open_bundles(data: ListedSources) -> list[int]:
    """Returns how many bundles each source has open at the first step, on all readers together."""
    schedule = data.new_schedule()
    progress = data.beginning().position.sources
    weights = schedule.weights(0)
    total = sum(weights)
    counts = []
    for index, weight in enumerate(weights):
        wanted = 0
        if weight:
            wanted = schedule.bundles_to_open(index, progress[index], weight, total)
        counts.append(min(wanted, data.scheduled[index].bundles))
    return counts
