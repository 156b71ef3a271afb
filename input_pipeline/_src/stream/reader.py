"""One host's share of the windows: it has them made, waits for them, and says what went wrong with them."""

import collections
import concurrent.futures
import functools
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from ..base import DataError, HostMetrics, log
from ..config import DataSettings
from ..windows import BundleKey, PlainKey, Window, WindowKey, WindowSummary
from ..workers import WindowExecutor, WindowPlan
from .transport import POLL_S

T = TypeVar("T")


@dataclass(eq=False)
class Reader:
    """A host that does not read has one too, which is never asked for a window."""

    executor: WindowExecutor
    _plan: Callable[[WindowKey], WindowPlan]
    _settings: DataSettings
    _process: int  # this host's number in JAX
    _metrics: HostMetrics

    def __post_init__(self) -> None:
        self.timeout_s, self._work_seen = self._settings.storage.stall_timeout_s, 0.0
        self.futures: dict[PlainKey, Future[Window]] = {}
        self._queued: dict[WindowKey, None] = {}  # They wait for room in the budget, soonest first.
        self._ahead: dict[
            PlainKey, int
        ] = {}  # the bytes, at first guessed, of windows that no step has taken from
        self._in_use: dict[PlainKey, int] = {}
        self._guesses = [maker.window_bytes for maker in self.executor.makers]

    def request(self, key: WindowKey) -> None:
        """The work starts at `start`."""
        self._queued[key] = None

    def start(self, needed: Iterable[WindowKey] = ()) -> None:
        """Starts on the windows that are `needed` now, and on as many others as the budget has room for."""
        for key in filter(self._queued.__contains__, needed):
            self._submit(key)
        if self._queued:
            room = self.executor.resources.memory.room_for_windows(
                self, sum(self._in_use.values()), sum(self._ahead.values())
            )
            for key in list(self._queued):
                if (room := room - self._guesses[key.source]) < 0 and self._ahead:
                    break
                self._submit(key)

    def _submit(self, key: WindowKey) -> None:
        del self._queued[key]
        self._ahead[key] = self._guesses[key.source]
        self.futures[key] = self.executor.submit(self._plan(key))

    def drop(self, key: WindowKey) -> None:
        for table in (self._queued, self._ahead, self._in_use):
            table.pop(key, None)
        if future := self.futures.pop(key, None):
            future.cancel()

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        self.executor.keep_bundles(kept)

    def window(self, key: PlainKey) -> Window:
        if key in self._ahead:
            self._in_use[key] = self._ahead.pop(key)
        return self.futures[key].result()

    def summary(self, key: WindowKey) -> WindowSummary | None:
        """None until the window has been made."""
        if key in self._queued or not self.futures[key].done():
            return None
        if self.error(key):
            return WindowSummary(failed=1)
        window = self.futures[key].result()
        if key in self._ahead:
            self._ahead[key] = size = window.nbytes
            self._guesses[key.source] = (3 * self._guesses[key.source] + size) // 4
        return window.summary

    def error(self, key: WindowKey) -> BaseException | None:
        return (_closed() if self.futures[key].cancelled() else self.futures[key]).exception()

    def explain(self, key: WindowKey) -> BaseException:
        """Why the schedule cannot go past a window."""
        advice = "Mend the data, or set max_bad_records to skip such records."
        if limit := self._settings.schedule.max_bad_records:
            advice = f"That is more than max_bad_records={limit} allows, or leaves no record."
        return self.error(key) or DataError(
            f"{self.executor.maker_of(key).problems(self.window(key))[0]} {advice}"
        )

    def wait(self, keys: list[WindowKey], idle_since: float) -> float:
        """Waits for a few seconds at most, and fails the windows after a stall. Returns when work last got on."""
        seconds = max(0, min(POLL_S, idle_since + self.timeout_s - time.perf_counter()))
        late = concurrent.futures.wait([self.futures[key] for key in keys], seconds).not_done
        if self._work_seen != (work := self._metrics.work_done()) or len(late) < len(keys):
            self._work_seen = work
            return time.perf_counter()
        for key in keys if time.perf_counter() >= idle_since + self.timeout_s else ():
            path, name = self._metrics.oldest_read(), self._settings.sources[key.source].name
            doing = f"waiting for {path}" if path else f"working on the source {name!r}"
            self._fail(
                key,
                f"The reader on host {self._process} has stalled: it is still {doing} after "
                f"data_stall_timeout_s={self.timeout_s:g}. Check the storage, or raise the timeout.",
            )
        return idle_since

    def fail_if_no_rows(self, key: WindowKey, since: float) -> None:
        """Fails a window if its source has given only empty ones for too long."""
        if time.perf_counter() - since > self.timeout_s:
            source = self._settings.sources[key.source]
            filters = [type(each).__name__ for each in source.transforms if hasattr(each, "filter")]
            filters += [source.filters_key] * bool(source.filters)
            cause = (
                f"the filter {' or '.join(filters)} drops them"
                if filters
                else "they are empty, bad or filtered out"
            )
            self._fail(
                key,
                f"The source {source.name!r} has given no row for data_stall_timeout_s={self.timeout_s:g}. Its "
                f"records are being read, but {cause}. Mend the filter or the data, or raise the timeout.",
            )

    def close(self) -> None:
        self.executor.close()
        self._queued = {}
        futures, self.futures = (
            self.futures,
            collections.defaultdict(_closed),
        )  # Another thread may be in mid-step.
        for future in list(futures.values()):
            future.cancel()

    def _fail(self, key: WindowKey, message: str) -> None:
        self.drop(key)
        self.futures[key] = _failed(message)


def wait_for(future: Future[T], metrics: HostMetrics, settings: DataSettings, what: str) -> T:
    """Returns its result, unless all reading stalls first. `what` names the work in that error."""
    timeout_s = settings.storage.stall_timeout_s
    work_done = metrics.work_done()
    while concurrent.futures.wait([future], timeout_s).not_done:
        if work_done == metrics.work_done():
            raise DataError(
                f"Opening {metrics.oldest_read() or what} has made no progress for "
                f"data_stall_timeout_s={timeout_s:g}. Check the storage, or raise the timeout."
            )
        work_done = metrics.work_done()
    return future.result()


def tell_of_repeats(rows: int) -> None:
    if rows:
        log.warning(
            "Rows that this state had begun with have been corrected since it was saved: see CHANGELOG.md. "
            "The documents of %d delivered rows come again, so that none is skipped. stats() counts them.",
            rows,
        )


def _failed(message: str) -> Future[Window]:
    future: Future[Window] = Future()
    future.set_exception(DataError(message))
    return future


_closed = functools.partial(_failed, "The iterator was closed.")
