"""One host's share of the windows: it has them made, waits for them, and says what went wrong."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ..base import DataError, HostMetrics, log
from ..config import DataSettings
from ..windows import BundleKey, PlainKey, Window, WindowKey, WindowPlan, WindowSummary
from ..workers import WindowExecutor
from .transport import POLL_S

T = TypeVar("T")


class Reader:
    """A host that does not read has one too, which is never asked for a window.

    Args:
      plan_of: Gives the plan of a window.
      window_bytes: A guess at the size of each source's windows, until some have been made.
      process: This host's number in JAX, for messages.
    """

    def __init__(
        self,
        executor: WindowExecutor,
        plan_of: Callable[[WindowKey], WindowPlan],
        window_bytes: Sequence[int],
        settings: DataSettings,
        process: int,
        metrics: HostMetrics,
    ) -> None:
        self.executor = executor
        self.timeout_s = settings.storage.stall_timeout_s
        self.futures: dict[PlainKey, Future[Window]] = {}
        self._plan_of = plan_of
        self._window_bytes = list(window_bytes)
        self._settings = settings
        self._process = process
        self._metrics = metrics
        self._work_seen = 0.0
        self._is_closed = False
        # A window goes through these three in turn. The last two have its bytes.
        self._requested: dict[WindowKey, None] = {}  # It waits for room in the budget.
        self._ahead: dict[PlainKey, int] = {}  # No step has taken a row of it yet.
        self._in_use: dict[PlainKey, int] = {}
        self._needed: set[PlainKey] = set()  # A step has waited for these.

    def request(self, key: WindowKey) -> None:
        """Notes that a window is wanted, after those so far. `start` begins the work."""
        self._requested[key] = None

    def start(self, needed: Sequence[WindowKey] = ()) -> None:
        """Starts on the windows that are `needed` now, and on as many others as fit the budget."""
        resources = self.executor.resources
        for key in needed:
            if key in self._requested or self._has_failed_early(key):
                self._submit(key)
            if key in self.futures:
                self._needed.add(key)
        if needed:
            resources.workers.hurry(self.futures[key] for key in needed if key in self.futures)
        if not self._requested:
            return
        room = resources.memory.room_for_windows(
            owner=self,
            in_use=sum(self._in_use.values()),
            ahead=sum(self._ahead.values()),
            buffered=resources.workers.buffered_bytes(),
        )
        for key in list(self._requested):
            room -= self._window_bytes[key.source]
            if room < 0 and self._ahead:
                break
            self._submit(key)

    def drop(self, key: WindowKey) -> None:
        """Frees a window, or stops the work on it."""
        for windows in (self._requested, self._ahead, self._in_use):
            windows.pop(key, None)
        self._needed.discard(key)
        future = self.futures.pop(key, None)
        if future:
            future.cancel()

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Closes the files of all other bundles."""
        self.executor.keep_bundles(kept)

    def window(self, key: PlainKey) -> Window:
        """Returns a window whose summary is known."""
        if key in self._ahead:
            self._in_use[key] = self._ahead.pop(key)
        return self.futures[key].result()

    def has(self, key: PlainKey) -> bool:
        """Whether a window has been made."""
        future = self.futures.get(key)
        return future is not None and future.done()

    def summary(self, key: WindowKey) -> WindowSummary | None:
        """Returns None until the window has been made, or has failed while a step needs it."""
        if key in self._requested or not self.futures[key].done():
            return None
        if self._has_failed_early(key):
            return None
        if self._error(key):
            return WindowSummary(failed=1)
        window = self.futures[key].result()
        if key in self._ahead:
            size = window.nbytes
            self._ahead[key] = size
            self._window_bytes[key.source] = (3 * self._window_bytes[key.source] + size) // 4
        return window.summary

    def explain(self, key: WindowKey) -> BaseException:
        """Says why the schedule cannot go past a window: it failed, or has too many bad records."""
        error = self._error(key)
        if error:
            return error
        problem = self.executor.maker_of(key).problems(self.window(key))[0]
        limit = self._settings.schedule.max_bad_records
        if not limit:
            return DataError(
                f"{problem} Mend the data, or set max_bad_records to skip such records."
            )
        return DataError(
            f"{problem} That is more than max_bad_records={limit} allows, or leaves no record."
        )

    def wait(self, keys: list[WindowKey], idle_since: float) -> float:
        """Waits for these windows, for a few seconds at most, and fails them after a stall.

        It is given the time at which the work last got on, and returns that time.
        """
        stalls_at = idle_since + self.timeout_s
        seconds = max(0, min(POLL_S, stalls_at - time.perf_counter()))
        late = concurrent.futures.wait([self.futures[key] for key in keys], seconds).not_done
        work_done = self._metrics.work_done()
        if work_done != self._work_seen or len(late) < len(keys):
            self._work_seen = work_done
            return time.perf_counter()
        if time.perf_counter() >= stalls_at:
            for key in keys:
                self._fail(key, self._stall_message(key))
        return idle_since

    def fail_if_no_rows(self, key: WindowKey, since: float) -> None:
        """Fails a window if its source has given only empty ones for too long."""
        if time.perf_counter() - since <= self.timeout_s:
            return
        source = self._settings.sources[key.source]
        filters = [type(each).__name__ for each in source.transforms if hasattr(each, "filter")]
        if source.filters:
            filters.append(source.filters_key)
        filters += source.lengths.keys
        cause = "they are empty, bad or filtered out"
        if filters:
            cause = f"the filter {' or '.join(filters)} drops them"
        self._fail(
            key,
            f"The source {source.name!r} has given no row for data_stall_timeout_s="
            f"{self.timeout_s:g}. Its records are being read, but {cause}. Mend the filter or the "
            "data, or raise the timeout.",
        )

    def close(self) -> None:
        """Stops all work. Another thread may be in mid-step, and then finds failed windows."""
        self._is_closed = True
        self._requested = {}
        self.futures = collections.defaultdict(_closed)
        self.executor.close()

    def _submit(self, key: WindowKey) -> None:
        self._requested.pop(key, None)
        self._ahead[key] = self._window_bytes[key.source]
        if not self._is_closed:
            self.futures[key] = self.executor.submit(self._plan_of(key))

    def _has_failed_early(self, key: WindowKey) -> bool:
        """Whether it failed in the look-ahead. It is made once more, since storage may be back."""
        if self._is_closed or key in self._needed or key not in self.futures:
            return False
        return self.futures[key].done() and self._error(key) is not None

    def _error(self, key: WindowKey) -> BaseException | None:
        future = self.futures[key]
        if future.cancelled():
            future = _closed()
        return future.exception()

    def _stall_message(self, key: WindowKey) -> str:
        doing = f"working on the source {self._settings.sources[key.source].name!r}"
        path = self._metrics.oldest_read()
        if path:
            doing = f"waiting for {path}"
        return (
            f"The reader on host {self._process} has stalled: it is still {doing} after "
            f"data_stall_timeout_s={self.timeout_s:g}. Check the storage, or raise the timeout."
        )

    def _fail(self, key: WindowKey, message: str) -> None:
        self.drop(key)
        self.futures[key] = _failed(message)
        self._needed.add(key)


def wait_for(
    future: Future[T],
    metrics: HostMetrics,
    settings: DataSettings,
    what: str,
    on_wait: Callable[[], None] = lambda: None,
) -> T:
    """Returns its result, unless all reading stalls first. `what` names the work in that error.

    It calls `on_wait` every few seconds meanwhile.
    """
    timeout_s = settings.storage.stall_timeout_s
    work_done = metrics.work_done()
    progressed_at = time.monotonic()
    while concurrent.futures.wait([future], min(timeout_s, POLL_S)).not_done:
        on_wait()
        if work_done != metrics.work_done():
            work_done = metrics.work_done()
            progressed_at = time.monotonic()
        elif time.monotonic() - progressed_at >= timeout_s:
            raise DataError(
                f"Opening {metrics.oldest_read() or what} has made no progress for "
                f"data_stall_timeout_s={timeout_s:g}. Check the storage, or raise the timeout."
            )
    return future.result()


def tell_of_repeats(rows: int) -> None:
    if rows:
        log.warning(
            "Rows that this state had begun with have been corrected since it was saved: see "
            "CHANGELOG.md. The documents of %d delivered rows come again, so that none is "
            "skipped. stats() counts them.",
            rows,
        )


def _failed(message: str) -> Future[Window]:
    future: Future[Window] = Future()
    future.set_exception(DataError(message))
    return future


def _closed() -> Future[Window]:
    return _failed("The iterator was closed.")
