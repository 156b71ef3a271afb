"""Says what a start is doing, once it has taken long."""

import time
from collections.abc import Callable, Sequence

from ..base import HostMetrics, log, redact

FIRST_AFTER_S = 15.0
_THEN_EVERY_S = 30.0
_MOST_NAMES = 3


class SlowStart:
    """Logs a line now and then, for as long as `tell` is called."""

    def __init__(self, metrics: HostMetrics) -> None:
        self._metrics = metrics
        self._began_at: float | None = None
        self._next_after_s = FIRST_AFTER_S

    def begin(self) -> None:
        """Starts the clock, unless it is running."""
        self._began_at = self._began_at or time.monotonic()

    def tell(self, doing: Callable[[], str]) -> None:
        """`doing` words the work, as in "listing 'web'"."""
        seconds = time.monotonic() - (self._began_at or time.monotonic())
        if seconds < self._next_after_s:
            return
        self._next_after_s = seconds + _THEN_EVERY_S
        megabytes = self._metrics.totals().get("bytes", 0) / 1e6
        line = f"Still starting after {seconds:.0f} s: {doing()}; {megabytes:,.0f} MB read"
        path = self._metrics.oldest_read()
        if path:
            line += f"; waiting for {path}"
        log.warning("%s", redact(line))


def some_of(names: Sequence[str]) -> str:
    """Words a list of sources.

    >>> some_of(["a", "b", "c", "d", "e"])
    "'a', 'b', 'c' and 2 more"
    """
    shown = ", ".join(map(repr, names[:_MOST_NAMES]))
    if len(names) <= _MOST_NAMES:
        return shown
    return f"{shown} and {len(names) - _MOST_NAMES:,} more"
