"""What a format must offer. Each format is one subclass of `DataFile`, in a module with the format's name."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..base import Json, Ragged
from ..config import FileOptions, Filters, TokenFileSettings
from ..storage import Inflater, Storage, compression_of
from .records import STORED, BadRecord, Column, Numbers, Record, RecordBatch, join_columns
from .subsets import WHOLE, Stretches, Subset, between

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
_MOST_STRETCHES, _LEAST_STRATUM_BYTES = (
    8,
    2048,
)  # A file's held-out part is spread over so many places.
_SUBSET_BLOCK_BYTES = 256 << 10


class FileInfo(NamedTuple):
    path: str
    size: int
    data_bytes: int = 0  # the bytes of it that hold our records
    sequential_parts: int = (
        0  # how many parts can each be read only from their start; 0 if it can be entered anywhere
    )
    records: int = -1  # -1 if not counted
    first: int = 0  # A slice of a split takes `records` records from here.
    sliced: bool = False
    generation: str = ""  # of an object on GCS
    left_out: str = (
        ""  # why it is not data. It gives no records, but a state may have it in its layout.
    )
    subset: Subset | None = None  # of what `first` and `records` leave
    kept: int = (
        -1
    )  # with a portion, its records if they are counted; of a flat array, always its tokens
    details: Json = None  # what its format needs to know, and the file does not say
    crc32c: str = ""  # of an object on GCS, as its listing gives it
    file_options: FileOptions | None = None  # from its source's keys and its card, if they set any

    @property
    def compression(self) -> str | None:
        """What the source's key says, or else the file's name."""
        given = self.file_options.compression if self.file_options else None
        if given == "none":
            return None
        return given or compression_of(self.path)


class Block(NamedTuple):
    """Consecutive records of a file, fetched with one request."""

    numbers: Numbers  # where each record is in its file
    columns: Mapping[str, Column]
    span: int = 0  # from `scan` only: the bytes of the file's load that it stands for
    size: int = 0  # from `scan` only: its bytes once inflated
    held: int = (
        0  # from `scan` only: about how many bytes it holds until it is asked for the next block
    )
    behind: int = 0  # from `scan` only: how many bytes a new scan would inflate to get this far

    def part(self, start: int, stop: int) -> "Block":
        columns = {
            name: column.take(slice(start, stop))
            if isinstance(column, Ragged)
            else column[start:stop]
            for name, column in self.columns.items()
        }
        span, size = (
            total * (stop - start) // len(self.numbers) for total in (self.span, self.size)
        )
        return self._replace(
            numbers=self.numbers[start:stop], columns=columns, span=span, size=size
        )


class WantedColumns(NamedTuple):
    names: tuple[str, ...] | None  # None: all of them
    bare: str  # what a value is called in a format that has no names
    extra: tuple[
        str, ...
    ] = ()  # more to read if they are there, which do not count in the size of a block


class ReadOptions(NamedTuple):
    storage: Storage
    columns: WantedColumns
    row_length: int
    token_files: TokenFileSettings
    dataset: Callable[[], Sequence[object]]  # gives the source's grain.MapDataset, if it is one
    filters: Filters = ()  # A format may pass over records that it knows to fail them.
    file_options: FileOptions = (
        FileOptions()
    )  # The listing checks these, and gives them to each file.


def text_or_bytes(value: bytes) -> str | bytes:
    """Text that is not UTF-8 stays bytes, and so spoils only a record that uses it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


class DataFile:
    """One open file. Several threads may use it at once."""

    endings: ClassVar[tuple[str, ...]] = ()
    option_names: ClassVar[tuple[str, ...]] = ()  # those of the `FileOptions` that it reads
    bytes_per_token: ClassVar[int] = 2  # a rough figure that sizes blocks, and so shapes the stream
    may_be_empty: ClassVar[bool] = False  # whether a file of no bytes is well formed
    ids_only: ClassVar[bool] = False
    is_virtual: ClassVar[bool] = False  # whether its path is only a name, and it is costly to open
    filters_itself: ClassVar[bool] = (
        False  # whether a record that decodes to None was filtered out, and not blank
    )
    adds_nulls: ClassVar[bool] = (
        False  # whether every nested object gets the keys of all the others, as nulls
    )

    skips_filtered: ClassVar[bool] = (
        False  # whether its `blanks` are records that the filters would drop
    )
    holds_only_text: ClassVar[bool] = False  # whether numbers and booleans are written as strings
    holds_only_lists: ClassVar[bool] = False  # whether a number is written as a list of one
    omits_nulls: ClassVar[bool] = (
        False  # whether a record leaves out a column that it has no value for
    )

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        self.file = file
        self.options = options
        self.file_options = file.file_options or FileOptions()
        if file.generation:  # Another host may have listed it.
            options.storage.generations[file.path] = file.generation
        self._lock = threading.Lock()
        self._index: Any = None

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        """Fills in `load` and `sequential_parts`. Unless the source has `few` files, it avoids requests."""
        return file._replace(
            data_bytes=file.size, sequential_parts=int(not issubclass(cls, IndexedFile))
        )

    def count(self) -> int | None:
        """The number of records, if an index gives it."""
        return None

    def count_kept(self) -> int:
        """For `FileInfo.kept`, once `records` is known."""
        return -1

    def block(self, index: int, blocks: int) -> Block:
        """One of `blocks` near-equal parts of a file that can be entered anywhere."""
        stretches = self._own_stretches()
        total = sum(stop - start for start, stop in stretches)
        parts = list(
            itertools.starmap(
                self._block, between(stretches, *(total * i // blocks for i in (index, index + 1)))
            )
        )
        if len(parts := [part for part in parts if len(part.numbers)]) < 2:
            return parts[0] if parts else Block((), {STORED: []})
        numbers = np.concatenate([part.numbers for part in parts])
        return Block(numbers, {STORED: join_columns([part.columns[STORED] for part in parts])})

    def _own_stretches(self) -> Stretches:
        """In the units of `_block`."""
        raise NotImplementedError

    def _block(self, start: int, stop: int) -> Block:
        raise NotImplementedError

    def _stretches(self, units: int, entries: Sequence[int] | None = None) -> Stretches:
        spread = min(_MOST_STRETCHES, 1 + self.file.size // _LEAST_STRATUM_BYTES, 1 + units // 2)
        return (
            self.file.subset.stretches(units, spread, entries) if self.file.subset else [(0, units)]
        )

    def scan_subset(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        """As `scan`, for the records in the file's portion."""
        if self.file.subset is None:
            return self.scan(part, parts, block_bytes, seed, skip)
        return itertools.islice(self._cut_scan(self.file.subset), skip, None)

    def _cut_scan(self, subset: Subset) -> Iterator[Block]:
        """A record's place is a share of the stored bytes, taken from blocks whose size no setting changes."""
        whole = type(self)(self.file._replace(data_bytes=WHOLE), self.options)
        stretches, covered = subset.stretches(WHOLE, entries=[0]), 0
        for block in whole.scan(0, 1, _SUBSET_BLOCK_BYTES, None, 0) if stretches else ():
            count, span = len(block.numbers), max(block.span, 1)
            for stretch in stretches:
                start, stop = (
                    (count * (at - covered) + subset.rounding_offset * span // WHOLE) // span
                    for at in stretch
                )
                start, stop = max(start, 0), count if stretch[1] == WHOLE else min(stop, count)
                if start < stop:
                    cut = block.part(start, stop)
                    yield cut._replace(span=cut.span * self.file.data_bytes // subset.size(WHOLE))
            if (covered := covered + block.span) >= stretches[-1][1] < WHOLE:
                return

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        """The blocks of one of `parts` parts of a sequential file, less the first `skip`."""
        raise NotImplementedError

    @classmethod
    def decode(
        cls, batch: RecordBatch, wanted: WantedColumns
    ) -> Sequence[Record | BadRecord | None]:
        """Each record's columns, or None for a blank. A record that lacks a wanted column comes with all it has."""
        return batch.records()

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | None:
        """A short cut past `decode`: the ids or the `Texts` of every record. None if any needs a closer look."""
        return None

    @classmethod
    def scalars(cls, batch: RecordBatch, kinds: Mapping[str, type]) -> dict[str, Any] | None:
        """A short cut past `decode`: columns of these kinds, as lists or Arrow arrays. None if any needs a look."""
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

    def _inflater(self) -> Inflater:
        return Inflater(self.file.path, self.file.size, self._read, self.file.compression)


class IndexedFile(DataFile):
    """A format that knows where each record is."""

    def count(self) -> int:
        raise NotImplementedError

    def records(self, start: int, stop: int) -> Column:
        raise NotImplementedError

    def count_kept(self) -> int:
        return self.file.subset.size(self.file.records) if self.file.subset else -1

    def number_of(self, nth: int) -> int:
        """Of the `nth` record that the source reads here."""
        return (
            between(self._own_stretches(), nth, nth + 1)[0][0]
            if self.file.subset
            else self.file.first + nth
        )

    def _own_stretches(self) -> Stretches:
        stretches = self._stretches(self.file.records if self.file.sliced else self.count())
        return [(self.file.first + start, self.file.first + stop) for start, stop in stretches]

    def _block(self, start: int, stop: int) -> Block:
        return Block(range(start, stop), {STORED: self.records(start, stop)})


class TokenFile(IndexedFile):
    """A format whose records are bare arrays of ids."""

    ids_only = True

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record]:
        return [{wanted.bare: ids} for ids in batch.stored]

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged:
        return Ragged.of(batch.stored)
