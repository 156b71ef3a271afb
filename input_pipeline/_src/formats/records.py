"""Fetched records, held by column, with where each came from."""

import itertools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged

Record = Mapping[str, Any]
"""One record's columns, as a transform or a task sees them."""
Column = list[Any] | Ragged
"""A value for each record. Lists of ids, texts and undecoded lines are each held in one array."""
Numbers = Sequence[int] | np.ndarray
"""Where each record is in its file. The format chooses the unit, and `DataFile.where` words it."""
STORED = ""
"""The name of the only column of a format that fetches its records undecoded."""

MAX_RECORD_BYTES = 32 << 20
"""The limit for a line or a text. Tokenizing one takes many times its size in memory."""
TOO_LARGE = f"is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one line or text"
MAX_BINARY_RECORD_BYTES = 256 << 20
"""The limit for a record that may hold images or ids."""
BINARY_TOO_LARGE = f"is larger than the limit of {MAX_BINARY_RECORD_BYTES >> 20} MiB for one record"

_SIZED_ITEMS = 4  # The size of a list is estimated from so many of its items.


class BadRecord(NamedTuple):
    """Stands in for a record that cannot be read."""

    problem: str  # It reads on from where the record is, as in "is not valid JSON".
    # The record is readable, but not what the config says. If all are so, the config is to blame.
    mismatch: bool = False


class Filtered:
    """Stands in for a record that its data set has filtered out by itself."""


Row = Record | BadRecord | Filtered | None
"""What `DataFile.decode` gives for a record. None stands for a blank one."""


class _Absent:
    """Fills a column for the records of a file that lacks it.

    The class itself is the mark, since it keeps its identity through a pickle.
    """


class TypedList(list):
    """A table's column as Python values, with the Arrow types that its files store it in."""

    def __init__(self, values: Iterable[Any], arrow_types: set[Any]) -> None:
        super().__init__(values)
        self.arrow_types = arrow_types


@dataclass(frozen=True)
class RecordBatch:
    """Records of one source, from any of its files."""

    origins: np.ndarray  # [records, 2]: each record's file, and its number in that file
    columns: Mapping[str, Column]

    @classmethod
    def of_file(cls, file: int, numbers: Numbers, columns: Mapping[str, Column]) -> "RecordBatch":
        """Makes a batch of records that all come from one file."""
        if isinstance(numbers, range):
            numbers = np.arange(numbers.start, numbers.stop)
        origins = np.full((len(numbers), 2), file, np.int64)
        origins[:, 1] = numbers
        return cls(origins, columns)

    @classmethod
    def concatenate(cls, batches: Sequence["RecordBatch"]) -> "RecordBatch":
        """Joins batches, which need not have the same columns."""
        batches = [batch for batch in batches if len(batch)]
        columns = {}
        for name in dict.fromkeys(name for batch in batches for name in batch.columns):
            parts = [batch.columns.get(name, [_Absent] * len(batch)) for batch in batches]
            columns[name] = join_columns(parts)
        no_origins = np.empty((0, 2), np.int64)
        origins = np.concatenate([no_origins, *(batch.origins for batch in batches)])
        return cls(origins, columns)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def stored(self) -> Any:
        """The undecoded records, in a format that fetches them so."""
        return self.columns.get(STORED, [])

    @property
    def nbytes(self) -> int:
        """The memory that it takes. For a column that is a list, this is an estimate."""
        return self.origins.nbytes + sum(map(_size_of, self.columns.values()))

    def take(self, indices: np.ndarray) -> "RecordBatch":
        """Copies some records. The result shares no array with this batch, which can be freed."""
        columns = {name: _take(column, indices) for name, column in self.columns.items()}
        return RecordBatch(self.origins[indices], columns)

    def compact(self) -> "RecordBatch":
        """Returns a copy whose arrays hold nothing but its records."""
        return self.take(np.arange(len(self)))

    def records(self) -> list[Record]:
        """Turns the columns into a dict for each record."""
        names = list(self.columns)
        return [
            {name: value for name, value in zip(names, row, strict=True) if value is not _Absent}
            for row in zip(*self.columns.values(), strict=True)
        ]


def join_columns(parts: Sequence[Column]) -> Column:
    """Joins the parts of a column. It stays one array if they are arrays of one kind."""
    arrays = [part for part in parts if isinstance(part, Ragged)]
    kinds = {(type(array), array.values.dtype) for array in arrays}
    if len(arrays) == len(parts) and len(kinds) == 1:
        if len(arrays) == 1:
            return arrays[0]
        return arrays[0].concatenate(arrays)
    values = itertools.chain.from_iterable(parts)
    arrow_types = [part.arrow_types for part in parts if isinstance(part, TypedList)]
    if arrow_types:
        return TypedList(values, set.union(*arrow_types))
    return list(values)


def slice_column(column: Column, start: int, stop: int) -> Column:
    """Returns the values of some consecutive records."""
    if isinstance(column, Ragged):
        return column.take(slice(start, stop))
    return _like(column, column[start:stop])


def text_or_bytes(value: bytes) -> str | bytes:
    """Decodes UTF-8. Anything else stays bytes, and so spoils only a record that uses it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def _take(column: Column, indices: np.ndarray) -> Column:
    if isinstance(column, Ragged):
        return column.take(indices).compact()
    return _like(column, [column[index] for index in indices.tolist()])


def _like(column: list[Any], values: list[Any]) -> list[Any]:
    """Gives values that come from a column its stored types, if it has any."""
    if isinstance(column, TypedList):
        return TypedList(values, column.arrow_types)
    return values


def _size_of(value: object) -> int:
    """Estimates the bytes of a value and of all that it holds."""
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_size_of, value.values()))
    if isinstance(value, list) and value:
        if type(value[0]) in (bytes, str):
            return sum(map(sys.getsizeof, value))
        sample = value[:: math.ceil(len(value) / _SIZED_ITEMS)]
        return sys.getsizeof(value) + sum(map(_size_of, sample)) * len(value) // len(sample)
    return getattr(value, "nbytes", 0) or sys.getsizeof(value)
