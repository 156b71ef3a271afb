"""The files of one source, opened as they are needed."""

import functools
import resource
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..formats import FORMATS, DataFile, ReadOptions
from ..sources import Listing, SourceLayout
from ..storage import is_remote

T = TypeVar("T")
Item = TypeVar("Item")
_held: weakref.WeakSet[DataFile] = weakref.WeakSet()
_held_lock = threading.Lock()


def _most_open_files() -> int:
    """An ArrayRecord file on GCS takes three descriptors, and the trainer needs some too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(4096, limit // 5) if limit > 0 else 4096


class SourceFiles:
    def __init__(self, listing: Listing, layout: SourceLayout, options: ReadOptions) -> None:
        self.listing, self.layout, self.options = listing, layout, options
        self.file_class = FORMATS[listing.format]
        self.left_out = [i for i, file in enumerate(listing.files) if file.left_out]
        self.remote = any(is_remote(file.path) for file in listing.files)
        self.kept_open: dict[int, DataFile] = {}  # A global shuffle needs every file all the time.
        self._opened: weakref.WeakValueDictionary[int, DataFile] = weakref.WeakValueDictionary()
        self._last_scanned: DataFile | None = (
            None  # held, so that its next part need not fetch its footer again
        )

    @functools.cached_property
    def unfiltered(self) -> "SourceFiles":
        """The same files, read without passing over records that the filters would drop."""
        if not self.options.filters:
            return self
        return SourceFiles(self.listing, self.layout, self.options._replace(filters=()))

    def open(self, file: int, holder: dict[int, DataFile] | None = None) -> DataFile:
        """A file stays open for as long as some bundle holds it."""
        holder = self.kept_open if self.file_class.is_virtual else holder
        with _held_lock:
            opened = self._opened.get(file) or self._opened.setdefault(
                file, self.file_class(self.listing.files[file], self.options)
            )
            if opened.file.sequential_parts:
                self._last_scanned = opened
            if holder is not None and (
                opened in _held or opened.is_virtual or len(_held) < _most_open_files()
            ):
                holder[file] = opened
                _held.add(opened)
            return opened

    def where(self, file: int, number: int) -> str:
        return f"{self.listing.files[file].path}, {self.open(file).where(number)}"

    def gather(self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Keeps requests in flight together where they are slow."""
        return list(
            (self.options.storage.pools.requests.map if self.remote else map)(function, items)
        )
