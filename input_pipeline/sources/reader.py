"""What a format must offer. Each format is one subclass of `Reader`, and one line in `formats.READERS`."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from input_pipeline.ragged import Ragged
from input_pipeline.sources.storage import Storage

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"


class File(NamedTuple):
    path: str
    size: int
    load: int = 0  # the bytes of it that hold our records
    streams: int = 0  # 0 if it can be entered anywhere; else the parts that can each be read from their start
    records: int = -1  # -1 if not counted
    first: int = 0  # a slice of a split takes `records` records from here
    sliced: bool = False
    generation: str = ""  # of an object on GCS
    muted: bool = False  # it gives no records, and stays only in the layout of a format 1 state that had it


class Bad(NamedTuple):
    """Stands in for a record that cannot be read."""

    problem: str
    misfit: bool = False  # readable, but not what the config says: the config is to blame if all records are so


class Block(NamedTuple):
    numbers: Sequence[int]  # where each record is in its file
    items: Sequence[Any]  # undecoded records
    span: int = 0  # streams only: the bytes of the file's load that it stands for
    size: int = 0  # streams only: its bytes once inflated


@dataclass(frozen=True)
class Options:
    storage: Storage
    columns: tuple[str, ...] | None  # None: all of them
    bare_column: str  # what a value is called in a format that has no names
    row_length: int
    token_dtype: str = ""
    split_sentences: bool = False
    dataset: Any = None
    masks: tuple[str, ...] = ()  # more columns to read if they are there, which do not count in the size of a block
    format_1: bool = False  # read as the first release did, to find what one of its states has delivered


def text_or_bytes(value: bytes) -> str | bytes:
    """Text that is not UTF-8 stays bytes, and so spoils only a record that uses it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


class Reader:
    """One open file. Several threads may use it at once."""

    endings: ClassVar[tuple[str, ...]] = ()
    bytes_per_token: ClassVar[int] = 2  # a rough figure that sizes blocks, and so shapes the stream
    may_be_empty: ClassVar[bool] = False  # whether a file of no bytes is well formed
    ids_only: ClassVar[bool] = False
    adds_nulls: ClassVar[bool] = False  # whether every nested object gets the keys of all the others, as nulls

    def __init__(self, file: File, options: Options) -> None:
        self.file, self.options = file, options
        if file.generation:  # Another host may have listed it.
            options.storage.generations[file.path] = file.generation
        self._lock = threading.Lock()
        self._index: Any = None

    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        """Fills in `load` and `streams`. Unless the source has `few` files, it makes a request only if it must."""
        return file._replace(load=file.size)

    def count(self) -> int | None:
        """The number of records, if an index gives it."""
        return None

    def block(self, index: int, blocks: int) -> Block:
        """One of `blocks` near-equal parts of a file that can be entered anywhere."""
        raise NotImplementedError

    def stream(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        """The blocks of one of `parts` parts of a file that has streams, less the first `skip`."""
        raise NotImplementedError

    @classmethod
    def decode(cls, items: list[Any], options: Options) -> list[dict[str, Any] | Bad | None]:
        """Each item's columns, or None for a blank. A record that lacks a wanted column comes with all that it has."""
        return items

    @classmethod
    def column(cls, items: list[Any], name: str, ids: bool) -> Ragged | list[str] | None:
        """A short cut past `decode`: the ids or the text of every item. None if any needs a closer look."""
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


class Indexed(Reader):
    """A format that knows where each record is."""

    def count(self) -> int:
        raise NotImplementedError

    def records(self, start: int, stop: int) -> Sequence[Any]:
        raise NotImplementedError

    def block(self, index: int, blocks: int) -> Block:
        total = self.file.records if self.file.sliced else self.count()
        start, stop = (self.file.first + total * i // blocks for i in (index, index + 1))
        return Block(range(start, stop), self.records(start, stop) if stop > start else [])


class TokenFile(Indexed):
    """A format whose records are bare arrays of ids."""

    ids_only = True

    @classmethod
    def decode(cls, items: list[Any], options: Options) -> list[Any]:
        return [{options.bare_column: ids} for ids in items]

    @classmethod
    def column(cls, items: list[Any], name: str, ids: bool) -> Ragged | None:
        return Ragged.of(items)
