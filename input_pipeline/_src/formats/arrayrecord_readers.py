"""Keeps the open readers of ArrayRecord's library within the process's limit of descriptors.

A reader of a local file takes one. A reader of an object on GCS takes about four for each call that
it has ever had under way at once, and keeps them until it is closed.
"""

import collections
import contextlib
import resource
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_DESCRIPTORS_PER_REMOTE_CALL = 4
_MOST_DESCRIPTORS = 1 << 15

_changed = threading.Condition(threading.RLock())
# The open readers, with the one that was used longest ago first. Each goes with its file.
_open = collections.OrderedDict[int, "weakref.ref[SharedReader]"]()


class SharedReader:
    """One file's reader, which is opened when needed, and closed when others need the room."""

    def __init__(self, open_reader: Callable[[], Any], is_remote: bool) -> None:
        self._open_reader = open_reader
        self._is_remote = is_remote
        self._reader: Any = None
        self._calls = 0  # under way
        self._descriptors = 0

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Any]:
        """Gives the library's reader for one call. It may wait until there are descriptors."""
        with _changed:
            while not _make_room(self):
                _changed.wait()
            self._descriptors = self._descriptors_with_another_call()
            self._calls += 1
            _open.pop(id(self), None)
            _open[id(self)] = weakref.ref(self)
            reader = self._reader
        try:
            if reader is None:  # Two calls may both open it, so that neither waits for the other.
                reader = self._open_reader()
                self._reader = self._reader or reader
            yield reader
        finally:
            with _changed:
                self._calls -= 1
                _changed.notify_all()

    def _descriptors_with_another_call(self) -> int:
        if not self._is_remote:
            return 1
        return max(self._descriptors, _DESCRIPTORS_PER_REMOTE_CALL * (self._calls + 1))


def _make_room(wanting: SharedReader) -> bool:
    """Closes idle readers until `wanting` may have another call. Returns whether it may."""
    more = wanting._descriptors_with_another_call() - wanting._descriptors
    if not more:
        return True
    readers = []
    for key, reference in list(_open.items()):
        reader = reference()
        if reader is None:
            del _open[key]
        else:
            readers.append(reader)
    excess = sum(each._descriptors for each in readers) + more - _descriptor_budget()
    for reader in readers:
        if excess > 0 and not reader._calls and reader is not wanting:
            excess -= reader._descriptors
            reader._reader = None
            reader._descriptors = 0
            del _open[id(reader)]
    return excess <= 0 or not any(each._calls for each in readers)


def _descriptor_budget() -> int:
    """Half of the limit. The other half is for gcsfs's connections and for the trainer."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _MOST_DESCRIPTORS
    return min(limit // 2, _MOST_DESCRIPTORS)
