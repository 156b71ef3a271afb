"""Opens the files of one source as they are needed."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..formats import FORMATS, DataFile, ReadOptions, open_file
from ..sources import Layout
from ..storage import is_remote

T = TypeVar("T")
Item = TypeVar("Item")
_MOST_OPEN_FILES = 4096  # Each holds its header or its index.
_held: weakref.WeakSet[DataFile] = weakref.WeakSet()  # by all the sources of this process
_lock = threading.Lock()


class SourceFiles:
    """A layout's files, by their indices. A file stays open for as long as something holds it."""

    def __init__(self, layout: Layout, options: ReadOptions) -> None:
        self.layout = layout
        self.listing = layout.listing
        self.options = options
        self.file_class = FORMATS[self.listing.format]
        self.kept_open: dict[int, DataFile] = {}  # A global shuffle needs every file all the time.
        self._is_remote = any(is_remote(file.path) for file in self.listing.files)
        self._opened = weakref.WeakValueDictionary[int, DataFile]()
        self._last_scanned: DataFile | None = None

    @property
    def is_slow(self) -> bool:
        """Whether each read has to wait, so that many should be under way at once."""
        first = self.listing.files[0]
        if first.packed:  # Its copy is on the scratch disk.
            return False
        return self._is_remote or self.options.storage.is_slow(first.path)

    @functools.cached_property
    def unfiltered(self) -> "SourceFiles":
        """The same files, read without passing over records that the filters would drop."""
        if not self.options.filters:
            return self
        return SourceFiles(self.layout, self.options._replace(filters=()))

    def open(self, index: int, holder: dict[int, DataFile] | None = None) -> DataFile:
        """Returns the open file, and puts it in `holder` unless too many are held."""
        with _lock:
            opened = self._opened.get(index)
            if opened is None:
                opened = open_file(self.file_class, self.listing.files[index], self.options)
                self._opened[index] = opened
            if opened.file.sequential_parts:
                self._last_scanned = opened  # so that its next part need not fetch its footer
            if opened.is_virtual:  # It is costly to open, and takes no descriptor.
                self.kept_open[index] = opened
            elif holder is not None and (opened in _held or len(_held) < _MOST_OPEN_FILES):
                holder[index] = opened
                _held.add(opened)
            return opened

    def where(self, index: int, record: int) -> str:
        """Names a record for a message."""
        return f"{self.listing.files[index].path}, {self.open(index).where(record)}"

    def read_each(self, read: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Calls `read` for each item: all at once if the files are slow, and else in turn."""
        if self.is_slow:
            return self.options.storage.pools.requests.map(read, items)
        return [read(item) for item in items]
