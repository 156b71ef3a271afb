"""What a format must offer. Each format is a subclass of `DataFile`, in a module of its name."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..base import Json, Ragged
from ..config import FileOptions, Filters, TokenFileSettings
from ..storage import Inflater, ReadAhead, Storage, compression_of
from .records import STORED, Column, Numbers, Record, RecordBatch, Row, join_columns, slice_column
from .subsets import WHOLE, Ranges, Subset, between, total_size
from .typed_columns import Scalars, TypedColumn

HEAD_BYTES = 4096
"""So much of a file's start is looked at to tell what it is."""
_MOST_STRATA = 8  # A file's held-out share is spread over up to so many places.
_LEAST_STRATUM_BYTES = 2048
_SUBSET_BLOCK_BYTES = 256 << 10


class FileInfo(NamedTuple):
    """What a source's listing knows of one file. It is all that is needed to open the file."""

    path: str
    size: int
    data_bytes: int = 0  # the bytes of it that hold the source's records
    # How many parts can each be read only from their start; 0 if it can be entered anywhere.
    sequential_parts: int = 0
    records: int = -1  # -1 if not counted
    first: int = 0
    sliced: bool = False  # whether a TFDS split takes only `records` records, from `first` on
    generation: str = ""  # of an object on GCS
    # Why it is not data. Such a file gives no records, but a state may have it in its layout.
    left_out: str = ""
    subset: Subset | None = None  # of what `first` and `records` leave
    # The records in its subset, or the tokens that it gives if it is a flat array; else -1.
    kept: int = -1
    details: Json = None  # what its format needs to know, and the file does not say
    crc32c: str = ""  # of an object on GCS, as its listing gives it
    file_options: FileOptions | None = None  # from its source's keys and its card, if they set any
    # If it is read from an unpacked copy: its description as a sequential file, and what tells
    # this version of it from others. The other fields then describe the copy.
    packed: "FileInfo | None" = None
    version: str = ""
    copied_since: float = 0  # If there is no version, a copy from before this time is replaced.

    @property
    def compression(self) -> str | None:
        """The compression that the source's key names, or else the file's name."""
        if not self.file_options or not self.file_options.compression:
            return compression_of(self.path)
        if self.file_options.compression == "none":
            return None
        return self.file_options.compression


class Block(NamedTuple):
    """Consecutive records of a file, fetched with one request. Only `scan` fills in the sizes."""

    numbers: Numbers
    columns: Mapping[str, Column]
    span: int = 0  # how many of the file's `data_bytes` it stands for
    size: int = 0  # its bytes once inflated
    held: int = 0  # about how many bytes the scan holds until it is asked for the next block
    behind: int = 0  # how many bytes a new scan would inflate to get this far

    def part(self, start: int, stop: int) -> "Block":
        """Returns the records from `start` to `stop`, with their share of the sizes."""
        columns = {name: slice_column(each, start, stop) for name, each in self.columns.items()}
        return self._replace(
            numbers=self.numbers[start:stop],
            columns=columns,
            span=self.span * (stop - start) // len(self.numbers),
            size=self.size * (stop - start) // len(self.numbers),
        )


class RecordPlace(NamedTuple):
    """Where a person finds a record."""

    path: str
    record: str  # as in "line 12"


class WantedColumns(NamedTuple):
    """The columns that a source reads."""

    names: tuple[str, ...] | None  # None: all of them
    bare: str  # what a value is called in a format that has no names
    # More to read if they are there. They do not count in the size of a block.
    extra: tuple[str, ...] = ()


class ReadOptions(NamedTuple):
    """What all the files of a source are read with."""

    storage: Storage
    columns: WantedColumns
    row_length: int
    token_files: TokenFileSettings
    dataset: Callable[[], Sequence[object]]  # gives the source's grain.MapDataset, if it is one
    filters: Filters = ()  # A format may pass over records that it knows to fail them.
    # The listing checks these, and gives them to each file.
    file_options: FileOptions = FileOptions()


class DataFile:
    """One open file. Several threads may use it at once.

    A format fetches records in blocks: by `block` if the file can be entered anywhere, or else by
    `scan`. Its class methods then turn a batch of fetched records into values, in two ways:

    - **Rows.** `decode` gives a dict for each record. Chats and transforms need that.
    - **Typed columns.** `column` and `scalars` give whole arrays, and a mask of the records that
      have no value there. They must agree with `decode`, and a format overrides them for speed.
    """

    endings: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()  # those of the `FileOptions` that it reads
    bytes_per_token: ClassVar[int] = 2  # a rough figure that sizes blocks, and so shapes the stream
    may_be_empty: ClassVar[bool] = False
    """Whether a file of no bytes is well formed."""
    is_virtual: ClassVar[bool] = False
    """Whether its path is only a name, and it is costly to open."""
    ids_only: ClassVar[bool] = False
    """Whether its records are bare arrays of ids."""
    has_schema: ClassVar[bool] = False
    """Whether a file names its columns once, so that what one record lacks all of them lack."""
    adds_nulls: ClassVar[bool] = False
    """Whether every nested object gets the keys of all the others, as nulls."""
    omits_nulls: ClassVar[bool] = False
    """Whether a record leaves out a column that it has no value for."""
    skips_filtered: ClassVar[bool] = False
    """Whether its `blanks` are records that the filters would drop, and not empty ones."""

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        self.file = file
        self.options = options
        self.file_options = file.file_options or FileOptions()
        if file.generation:  # Another host or process may have listed it.
            options.storage.generations[file.path] = file.generation
        self._lock = threading.Lock()
        self._index: Any = None
        self._read_ahead: ReadAhead | None = None

    # Listing

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        """Fills in `data_bytes` and `sequential_parts`.

        It should make no request unless the source has `few` files.
        """
        return file._replace(data_bytes=file.size, sequential_parts=1)

    def count(self) -> int | None:
        """Returns the number of records, if an index gives it."""
        return None

    def count_kept(self) -> int:
        """Returns the value for `FileInfo.kept`, once `FileInfo.records` is known."""
        return -1

    def head(self) -> str:
        """Returns how the file begins, for a fingerprint."""
        return self._read(0, HEAD_BYTES).hex()

    def where(self, number: int) -> str:
        """Words a record's number for a message."""
        return f"record {number}"

    def origin(self, number: int) -> RecordPlace:
        """Says where a record came from. That is here, unless this file was made from others."""
        return RecordPlace(path=self.file.path, record=self.where(number))

    # Fetching from a file that can be entered anywhere

    def block(self, index: int, blocks: int) -> Block:
        """Fetches one of `blocks` near-equal parts of what the source reads here."""
        own = self._own_ranges()
        total = total_size(own)
        ranges = between(own, total * index // blocks, total * (index + 1) // blocks)
        parts = [self._block(start, stop) for start, stop in ranges]
        parts = [part for part in parts if len(part.numbers)]
        if not parts:
            return Block((), {STORED: []})
        if len(parts) == 1:
            return parts[0]
        numbers = np.concatenate([part.numbers for part in parts])
        columns = {
            name: join_columns([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        return Block(numbers, columns)

    def _own_ranges(self) -> Ranges:
        """Returns what the source reads here, in the units of `_block`."""
        raise NotImplementedError

    def _block(self, start: int, stop: int) -> Block:
        """Fetches the records that start in a range of units."""
        raise NotImplementedError

    def _subset_ranges(self, units: int, entries: Sequence[int] | None = None) -> Ranges:
        """Returns the ranges of the file's subset, if the whole file has so many units."""
        return self._ranges_of(self.file.subset, units, entries)

    def _ranges_of(
        self, subset: Subset | None, units: int, entries: Sequence[int] | None = None
    ) -> Ranges:
        if subset is None:
            return [(0, units)]
        strata = min(_MOST_STRATA, 1 + self.file.size // _LEAST_STRATUM_BYTES, 1 + units // 2)
        return subset.ranges(units, strata, entries)

    # Fetching from a file that can be read only from its start

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        """Yields the blocks of one of `parts` parts of the file, less the first `skip`.

        With a `seed`, a format may shuffle what it can reach directly, such as row groups.
        """
        raise NotImplementedError

    def read_ahead(self) -> None:
        """Announces that one thread will scan the whole file as fast as it can."""
        if self._is_slow:
            self._read_ahead = ReadAhead(self.options.storage, self.file.path, self._scanned())

    def _scanned(self) -> Ranges:
        """Returns the bytes that a scan of the whole file reads."""
        return [(0, self.file.size)]

    def scan_subset(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        """Does what `scan` does, for the records in the file's subset."""
        if self.file.subset is None:
            return self.scan(part, parts, block_bytes, seed, skip)
        return itertools.islice(self._subset_blocks(self.file.subset), skip, None)

    def _subset_blocks(self, subset: Subset) -> Iterator[Block]:
        """Scans the whole file, and cuts the subset out of its blocks.

        A record's position is its share of the stored bytes. That is estimated within a block, so
        these blocks have a size that no setting changes.
        """
        ranges = subset.ranges(WHOLE, entries=[0])
        if not ranges:
            return
        _, end = ranges[-1]
        whole = type(self)(self.file._replace(data_bytes=WHOLE), self.options)
        whole._read_ahead = self._read_ahead
        position = 0  # where the block starts, as a share of the file
        for block in whole.scan(0, 1, _SUBSET_BLOCK_BYTES, None, 0):
            for low, high in ranges:
                start = max(_record_at(low - position, block, subset), 0)
                stop = len(block.numbers)
                if high < WHOLE:
                    stop = min(stop, _record_at(high - position, block, subset))
                if start < stop:
                    cut = block.part(start, stop)
                    yield cut._replace(span=cut.span * self.file.data_bytes // subset.size(WHOLE))
            position += block.span
            if end < WHOLE and position >= end:
                return

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        """Marks records that can be dropped as soon as they are fetched, or returns None.

        Millions of blank lines then need not be held. It may leave any of them to `decode`.
        """
        return None

    # Rows

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> Sequence[Row]:
        """Returns each record's columns, a `BadRecord`, or None for a blank record.

        A record that lacks a wanted column comes with all that it has, so that an error can list
        them.
        """
        return batch.records()

    @classmethod
    def as_numbers(cls, value: Any) -> Any:
        """Converts a value of a row to the number, or list of numbers, that it stands for."""
        return value

    # Typed columns

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        """Returns the ids in a column, or else its texts."""
        return TypedColumn.all_irregular(len(batch))

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        """Returns some columns of single values. `kinds` has each one's name and likely type."""
        return Scalars.of_rows(cls.decode(batch, wanted), kinds)

    # For subclasses

    @property
    def index(self) -> Any:
        """What `_open` returns, fetched once."""
        with self._lock:
            if self._index is None:
                self._index = self._open()
            return self._index

    def _open(self) -> Any:
        """Fetches what is needed before any record, such as a header or a footer."""
        raise NotImplementedError

    def _read(self, start: int, stop: int) -> bytes:
        """Fetches a range of bytes, which is cut short at the end of the file."""
        stop = min(stop, self.file.size)
        if self._read_ahead:
            return self._read_ahead.read(start, stop)
        return self.options.storage.read(self.file.path, start, stop)

    def _inflater(self) -> Inflater:
        """Opens the file as a stream of its uncompressed bytes."""
        file = self.file
        return Inflater(file.path, file.size, self._read, file.compression, self._is_slow)

    @property
    def _is_slow(self) -> bool:
        """Whether each read has to wait, so that few large ones are better than many small ones."""
        return self.options.storage.is_slow(self.file.path)


def _record_at(offset: int, block: Block, subset: Subset) -> int:
    """Returns the index of the record at an offset into a block's span. It may lie outside."""
    span = max(block.span, 1)
    rounding = subset.rounding_offset * span // WHOLE
    return (len(block.numbers) * offset + rounding) // span


class IndexedFile(DataFile):
    """A format that knows where each record is."""

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        return file._replace(data_bytes=file.size, sequential_parts=0)

    def count(self) -> int:
        raise NotImplementedError

    def records(self, start: int, stop: int) -> Column:
        """Fetches the records from `start` to `stop`, undecoded."""
        raise NotImplementedError

    def count_kept(self) -> int:
        if self.file.subset is None:
            return -1
        return self.file.subset.size(self.file.records)

    def number_of(self, nth: int) -> int:
        """Returns the number in the file of the `nth` record that the source reads here."""
        if self.file.subset is None:
            return self.file.first + nth
        number, _ = between(self._own_ranges(), nth, nth + 1)[0]
        return number

    def _own_ranges(self) -> Ranges:
        records = self.file.records if self.file.sliced else self.count()
        first = self.file.first
        return [(first + start, first + stop) for start, stop in self._subset_ranges(records)]

    def _block(self, start: int, stop: int) -> Block:
        return Block(range(start, stop), {STORED: self.records(start, stop)})


class TokenFile(IndexedFile):
    """A format whose records are bare arrays of ids."""

    ids_only = True

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record]:
        return [{wanted.bare: ids} for ids in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        return TypedColumn.all_regular(Ragged.of(batch.stored))
