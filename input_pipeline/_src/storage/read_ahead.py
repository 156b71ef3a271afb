"""Reads parts of a slow file in large pages, several at a time, for one pass through it."""

import bisect
import collections
from collections.abc import Sequence
from concurrent.futures import Future

from .storage import Storage

_PAGE_BYTES = 4 << 20
_PAGES_AHEAD = 6
_KEPT_PAGES = 24  # A table's columns are read side by side, from several places.


class ReadAhead:
    """One thread calls `read`, mostly for the bytes that follow those it had last.

    `ranges` are the parts of the file that it will read, in order.
    """

    def __init__(self, storage: Storage, path: str, ranges: Sequence[tuple[int, int]]) -> None:
        self._storage = storage
        self._path = path
        self._pages = [
            (page_start, min(page_start + _PAGE_BYTES, stop))
            for start, stop in ranges
            for page_start in range(start, stop, _PAGE_BYTES)
        ]
        # By their numbers, with the one that was wanted longest ago first.
        self._fetched = collections.OrderedDict[int, Future[bytes]]()

    def read(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            number = bisect.bisect_right(self._pages, start, key=lambda page: page[1])
            if number == len(self._pages) or start < self._pages[number][0]:
                parts.append(self._storage.read(self._path, start, stop))  # It is in no page.
                break
            page = self._fetch(number)
            for later in range(number + 1, min(number + 1 + _PAGES_AHEAD, len(self._pages))):
                self._fetch(later)
            page_start, page_stop = self._pages[number]
            parts.append(page.result()[start - page_start : stop - page_start])
            start = page_stop
        return b"".join(parts)

    def _fetch(self, number: int) -> Future[bytes]:
        """Starts to fetch a page, unless that has been done."""
        page = self._fetched.pop(number, None)
        if page is None:
            storage = self._storage
            page = storage.pools.ranges.submit(storage.read, self._path, *self._pages[number])
        self._fetched[number] = page
        if len(self._fetched) > _KEPT_PAGES:
            self._fetched.popitem(last=False)
        return page
