"""Records by column, with where each came from."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged

Record = Mapping[str, Any]
"""One record's columns, as a transform or a task sees them."""
Column = list[Any] | Ragged
"""Lists of ids, texts and undecoded lines are each held in one array."""
Numbers = Sequence[int] | np.ndarray
STORED = ""
"""The name of the only column of a format that decodes its records later, on another thread."""
_SIZED_ITEMS = 4


class _Absent:
    """Files of one source may have different columns. The class itself is the mark, since it survives a pickle."""


class BadRecord(NamedTuple):
    """Stands in for a record that cannot be read."""

    problem: str
    mismatch: bool = False  # It is readable, but not what the config says. If all are so, the config is to blame.


@dataclass(frozen=True)
class RecordBatch:
    origins: np.ndarray  # [records, 2]: each record's file, and its number in that file
    columns: Mapping[str, Column]

    @classmethod
    def of_file(cls, file: int, numbers: Numbers, columns: Mapping[str, Column]) -> "RecordBatch":
        origins = np.full((len(numbers), 2), file, np.int64)
        origins[:, 1] = (
            np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        )
        return cls(origins, columns)

    @classmethod
    def concatenate(cls, batches: Sequence["RecordBatch"]) -> "RecordBatch":
        batches = [batch for batch in batches if len(batch)]
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        columns = {
            name: join_columns([b.columns.get(name, [_Absent] * len(b)) for b in batches])
            for name in names
        }
        return cls(
            np.concatenate([np.empty((0, 2), np.int64), *(batch.origins for batch in batches)]),
            columns,
        )

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def stored(self) -> Any:
        return self.columns.get(STORED, [])

    @property
    def nbytes(self) -> int:
        """Roughly, where a column is a list."""
        sizes = (
            each.nbytes if isinstance(each, Ragged) else _size_of(each)
            for each in self.columns.values()
        )
        return self.origins.nbytes + sum(sizes)

    def take(self, indices: np.ndarray) -> "RecordBatch":
        """It shares no array with this batch, which can therefore be freed."""
        columns = {
            name: column.take(indices).compact()
            if isinstance(column, Ragged)
            else [column[i] for i in indices.tolist()]
            for name, column in self.columns.items()
        }
        return RecordBatch(self.origins[indices], columns)

    def records(self) -> list[Record]:
        rows = zip(*self.columns.values(), strict=True)
        return [
            {k: v for k, v in zip(self.columns, row, strict=True) if v is not _Absent}
            for row in rows
        ]


def join_columns(parts: Sequence[Column]) -> Column:
    arrays = [part for part in parts if isinstance(part, Ragged)]
    alike = (
        len(arrays) == len(parts) and len({(type(part), part.values.dtype) for part in arrays}) == 1
    )
    if alike:
        return arrays[0].concatenate(arrays) if arrays[1:] else arrays[0]
    return list(itertools.chain.from_iterable(parts))


def _size_of(value: object) -> int:
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_size_of, value.values()))
    if isinstance(value, list) and value:
        if type(value[0]) in (bytes, str):
            return sum(map(sys.getsizeof, value))
        sample = value[:: -(-len(value) // _SIZED_ITEMS)]
        return sys.getsizeof(value) + sum(map(_size_of, sample)) * len(value) // len(sample)
    return getattr(value, "nbytes", 0) or sys.getsizeof(value)
