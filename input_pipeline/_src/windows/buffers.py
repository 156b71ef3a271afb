"""Limits the bytes that one process keeps between windows, such as its shuffle buffers."""

import threading
import weakref

from ..base import warn_once


class BufferBudget:
    """Counts what each owner holds. An owner's bytes are given back when it is collected.

    A limit that `is_strict` comes from the user. The default gives way where keeping to it would
    stall the run.
    """

    def __init__(self, limit: int, is_strict: bool, concurrent_reads: int = 2) -> None:
        self.limit = limit
        self.is_strict = is_strict
        # A buffer is counted only once it is full, so only a few may fill from a disk at a time.
        self.read_slots = threading.Semaphore(concurrent_reads)
        self._lock = threading.Lock()
        self._held = weakref.WeakKeyDictionary[object, int]()

    def hold(self, owner: object, size: int, is_slow_to_regain: bool = False) -> bool:
        """Returns whether `owner` may hold `size` bytes, in the place of what it held so far."""
        with self._lock:
            self._held.pop(owner, 0)
            fits = size == 0 or sum(self._held.values()) + size <= self.limit
            is_allowed = fits or (is_slow_to_regain and not self.is_strict)
            if is_allowed:
                self._held[owner] = size
        if is_allowed and not fits:
            warn_once(
                "This reader holds more than the default data_memory_budget_mb, since its large "
                "compressed files would take long to enter again. Let more hosts read, or run "
                "`input-pipeline prepare`."
            )
        return is_allowed

    def held(self) -> int:
        with self._lock:
            return sum(self._held.values())
