"""What a format must offer. Each format is one subclass of `DataFile`, in a module with the format's name."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..base import Ragged
from ..config import TokenFileSettings
from ..storage import Storage
from .records import STORED, BadRecord, Column, Numbers, Record, RecordBatch

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"


class FileInfo(NamedTuple):
    path: str
    size: int
    load: int = 0  # the bytes of it that hold our records
    sequential_parts: int = 0  # how many parts can each be read only from their start; 0 if it can be entered anywhere
    records: int = -1  # -1 if not counted
    first: int = 0  # A slice of a split takes `records` records from here.
    sliced: bool = False
    generation: str = ""  # of an object on GCS
    excluded: bool = False  # It gives no records, and stays only in the layout of a format 1 state that had it.


class Block(NamedTuple):
    """Consecutive records of a file, fetched with one request."""

    numbers: Numbers  # where each record is in its file
    columns: Mapping[str, Column]
    span: int = 0  # from `scan` only: the bytes of the file's load that it stands for
    size: int = 0  # from `scan` only: its bytes once inflated
    held: int = 0  # from `scan` only: about how many bytes it holds until it is asked for the next block
    behind: int = 0  # from `scan` only: how many bytes a new scan would inflate to get this far


class WantedColumns(NamedTuple):
    names: tuple[str, ...] | None  # None: all of them
    bare: str  # what a value is called in a format that has no names
    extra: tuple[str, ...] = ()  # more to read if they are there, which do not count in the size of a block


class ReadOptions(NamedTuple):
    storage: Storage
    columns: WantedColumns
    row_length: int
    token_files: TokenFileSettings
    dataset: Callable[[], Sequence[object]]  # gives the source's grain.MapDataset, if it is one
    format_1: bool = False  # Read as the first release did, to find what one of its states has delivered.


def text_or_bytes(value: bytes) -> str | bytes:
    """Text that is not UTF-8 stays bytes, and so spoils only a record that uses it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


class DataFile:
    """One open file. Several threads may use it at once."""

    endings: ClassVar[tuple[str, ...]] = ()
    bytes_per_token: ClassVar[int] = 2  # a rough figure that sizes blocks, and so shapes the stream
    may_be_empty: ClassVar[bool] = False  # whether a file of no bytes is well formed
    ids_only: ClassVar[bool] = False
    filters_itself: ClassVar[bool] = False  # whether a record that decodes to None was filtered out, and not blank
    adds_nulls: ClassVar[bool] = False  # whether every nested object gets the keys of all the others, as nulls

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        self.file, self.options = file, options
        if file.generation:  # Another host may have listed it.
            options.storage.generations[file.path] = file.generation
        self._lock = threading.Lock()
        self._index: Any = None

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        """Fills in `load` and `sequential_parts`. Unless the source has `few` files, it avoids requests."""
        return file._replace(load=file.size, sequential_parts=int(not issubclass(cls, IndexedFile)))

    def count(self) -> int | None:
        """The number of records, if an index gives it."""
        return None

    def block(self, index: int, blocks: int) -> Block:
        """One of `blocks` near-equal parts of a file that can be entered anywhere."""
        raise NotImplementedError

    def scan(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        """The blocks of one of `parts` parts of a sequential file, less the first `skip`."""
        raise NotImplementedError

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> Sequence[Record | BadRecord | None]:
        """Each record's columns, or None for a blank. A record that lacks a wanted column comes with all it has."""
        return batch.records()

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | None:
        """A short cut past `decode`: the ids or the `Texts` of every record. None if any needs a closer look."""
        return None

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        """Marks records that `decode` would find blank, so that millions of them need not be held. None if none is."""
        return None

    def head(self) -> str:
        """How the file begins, for a fingerprint."""
        return self._read(0, 4096).hex()

    def where(self, number: int) -> str:
        return f"record {number}"

    @property
    def index(self) -> Any:
        """What `_open` returns, fetched once."""
        with self._lock:
            if self._index is None:
                self._index = self._open()
            return self._index

    def _open(self) -> Any:
        raise NotImplementedError

    def _read(self, start: int, stop: int) -> bytes:
        return self.options.storage.read(self.file.path, start, min(stop, self.file.size))


class IndexedFile(DataFile):
    """A format that knows where each record is."""

    def count(self) -> int:
        raise NotImplementedError

    def records(self, start: int, stop: int) -> Column:
        raise NotImplementedError

    def block(self, index: int, blocks: int) -> Block:
        total = self.file.records if self.file.sliced else self.count()
        start, stop = (self.file.first + total * i // blocks for i in (index, index + 1))
        return Block(range(start, stop), {STORED: self.records(start, stop) if stop > start else []})


class TokenFile(IndexedFile):
    """A format whose records are bare arrays of ids."""

    ids_only = True

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record]:
        return [{wanted.bare: ids} for ids in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged:
        return Ragged.of(batch.stored)
