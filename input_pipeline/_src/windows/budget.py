"""Counts the bytes that a reader holds, and says whether it may hold more."""

import threading
import time
import weakref

from ..base import release_freed_memory, resident_memory, threads, warn_once

DEFAULT_BYTES = 1000 * 10**6
BYTES_PER_WORKER = 32 * 10**6
_LEAST_GROWTH = 64 * 10**6
_LOOK_EVERY_S = 0.1
_RELEASE_EVERY_S = 10


class MemoryBudget:
    """Windows that are in use are always held. Buffers may take half of the budget, and the look-ahead gets the rest.

    A budget that the user gave is strict. The default gives way where keeping to it would stall the run.
    """

    def __init__(self, given: int | None, workers: int = 0) -> None:
        self.is_strict, self.limit = (
            given is not None,
            given or DEFAULT_BYTES + BYTES_PER_WORKER * workers,
        )
        self.buffer_limit = self.limit // 2
        self.reading = threading.Semaphore(
            threads.CORES + 1
        )  # A chapter is counted only once it has been read.
        self._lock = threading.Lock()
        self._buffers = weakref.WeakKeyDictionary[object, int]()
        self._windows = weakref.WeakKeyDictionary[object, int]()
        self._least_resident = resident_memory()  # since freed memory was last returned
        self._next_look = 0.0
        self._next_release = time.monotonic() + _RELEASE_EVERY_S

    def hold_buffer(self, owner: object, size: int, is_dear: bool = False) -> bool:
        """Whether `owner` may hold `size` bytes from now on. What `is_dear` takes very long to get again."""
        with self._lock:
            self._buffers.pop(owner, 0)
            fits = not size or sum(self._buffers.values()) + size <= self.buffer_limit
            if allowed := fits or (is_dear and not self.is_strict):
                self._buffers[owner] = size
        if allowed and not fits:
            warn_once(
                "This reader holds more than the default data_memory_budget_mb, since its large compressed files "
                "would take long to enter again. Let more hosts read, or run `input-pipeline prepare`."
            )
        return allowed

    def buffered(self) -> int:
        with self._lock:
            return sum(self._buffers.values())

    def room_for_windows(self, owner: object, in_use: int, ahead: int) -> int:
        """How many more bytes `owner` may make ahead, beside those that it has in use and has made ahead."""
        with self._lock:
            self._windows[owner] = in_use + ahead
            room = self.limit - sum(self._buffers.values()) - sum(self._windows.values())
        if self.is_strict and in_use > self.limit:
            warn_once(
                "The rows that this reader has open are more than data_memory_budget_mb allows, so it holds more and "
                "cannot read ahead. Raise the budget, or let more hosts read."
            )
        return room if self.is_strict else max(room, in_use // 4 - ahead)

    def shed_freed(self) -> None:
        """Returns freed memory now and then, and as soon as the process has grown by a share of the budget.

        Kept, it would double the peak, and creep up for minutes like a leak.
        """
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look, resident = now + _LOOK_EVERY_S, resident_memory()
        if now > self._next_release or resident > self._least_resident + max(
            self.limit // 8, _LEAST_GROWTH
        ):
            release_freed_memory()
            self._least_resident, self._next_release = resident_memory(), now + _RELEASE_EVERY_S
        self._least_resident = min(self._least_resident, resident)
