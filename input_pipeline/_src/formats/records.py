"""Records by column, with where each came from."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base import Ragged

Record = Mapping[str, Any]
"""One record's columns, as a transform or a task sees them."""
Column = list[Any] | Ragged
"""Lists of ids are held in one array."""
STORED = ""
"""The name of the only column of a format that decodes its records later, on another thread."""
_ABSENT = object()  # Files of one source may have different columns.


class BadRecord(NamedTuple):
    """Stands in for a record that cannot be read."""

    problem: str
    misfit: bool = False  # It is readable, but not what the config says. If all are so, the config is to blame.


@dataclass(frozen=True)
class RecordBatch:
    origins: np.ndarray  # [records, 2]: each record's file, and its number in that file
    columns: Mapping[str, Column]

    @classmethod
    def of_file(cls, file: int, numbers: Sequence[int], columns: Mapping[str, Column]) -> "RecordBatch":
        origins = np.full((len(numbers), 2), file, np.int64)
        origins[:, 1] = numbers
        return cls(origins, columns)

    @classmethod
    def concatenate(cls, batches: Sequence["RecordBatch"]) -> "RecordBatch":
        batches = [batch for batch in batches if len(batch)]
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        columns = {name: join_columns([b.columns.get(name, [_ABSENT] * len(b)) for b in batches]) for name in names}
        return cls(np.concatenate([np.empty((0, 2), np.int64), *(batch.origins for batch in batches)]), columns)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def stored(self) -> Any:
        return self.columns.get(STORED, [])

    def take(self, indices: np.ndarray) -> "RecordBatch":
        columns = {
            name: column.take(indices) if isinstance(column, Ragged) else [column[i] for i in indices.tolist()]
            for name, column in self.columns.items()
        }
        return RecordBatch(self.origins[indices], columns)

    def records(self) -> list[Record]:
        rows = zip(*self.columns.values(), strict=True)
        return [{k: v for k, v in zip(self.columns, row, strict=True) if v is not _ABSENT} for row in rows]


def join_columns(parts: Sequence[Column]) -> Column:
    arrays = [part for part in parts if isinstance(part, Ragged)]
    alike = len(arrays) == len(parts) and len({part.values.dtype for part in arrays}) == 1
    return Ragged.concatenate(arrays) if alike else list(itertools.chain.from_iterable(parts))
