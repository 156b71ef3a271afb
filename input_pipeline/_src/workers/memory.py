"""Shares out the bytes of `data_memory_budget_mb` between buffers and windows."""

import threading
import weakref

from ..base import ConfigError, warn_once

DEFAULT_BYTES = 1000 * 10**6
BYTES_PER_WORKER = 32 * 10**6  # The default grows by this, so that many workers have work.


class MemoryBudget:
    """Windows in use are always held. Buffers may take half, and the look-ahead gets the rest.

    A budget that the user gave is strict. The default gives way where keeping to it would stall
    the run.
    """

    def __init__(self, given: int | None, workers: int = 0) -> None:
        self.is_strict = given is not None
        self.limit = given or DEFAULT_BYTES + BYTES_PER_WORKER * workers
        self.buffer_limit = self.limit // 2
        self._lock = threading.Lock()
        self._windows = weakref.WeakKeyDictionary[object, int]()  # the bytes of each owner

    def reserve(self, least: int) -> None:
        """Leaves to buffers only what these bytes, which a reader must hold, do not need."""
        spare = self.limit - least
        if not self.is_strict:
            spare = max(spare, self.limit // 8)
        elif spare < 0:
            raise ConfigError(
                f"data_memory_budget_mb={self.limit // 10**6}, but each reader needs about "
                f"{-(-least // 10**6):,} MB for the rows that it has open. Raise the budget, let "
                "more hosts read by lowering expansion_factor_real_data, or use a smaller batch "
                "or fewer sources."
            )
        self.buffer_limit = min(self.buffer_limit, spare)

    def room_for_windows(self, owner: object, in_use: int, ahead: int, buffered: int) -> int:
        """Returns how many more bytes of windows `owner` may have made ahead of their steps.

        It has windows of `in_use` and `ahead` bytes, and all buffers have `buffered` bytes.
        """
        with self._lock:
            self._windows[owner] = in_use + ahead
            room = self.limit - buffered - sum(self._windows.values())
        if not self.is_strict:
            return max(room, in_use // 4 - ahead)
        if in_use > self.limit:
            warn_once(
                "The rows that this reader has open are more than data_memory_budget_mb allows, "
                "so it holds more and cannot read ahead. Raise the budget, or let more hosts read."
            )
        return room
