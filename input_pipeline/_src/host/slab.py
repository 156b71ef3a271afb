"""A slab is the rows that one host hands to its devices for one step, as one array of int32 words."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..schedule import Take
from ..tasks import Array, Field, RowFormat
from ..windows import Rows

Batch = dict[str, Array]
_SOURCE = Field("source", (), padding=-1)
DESTINATION = Field("destination", (), padding=-1)  # the row's number in the batch


class SlabSize(NamedTuple):
    """Numbers of rows."""

    batch: int
    fullest: int  # of any reader
    own: int


class SlabLayout:
    """A row holds each field of the row format in turn, then its source and its destination."""

    def __init__(self, row_format: RowFormat, with_source: bool = False) -> None:
        self.row_format, self._with_source = row_format, with_source
        fields = (*row_format.fields, _SOURCE, DESTINATION)
        *starts, self.words = itertools.accumulate((math.prod(field.shape) for field in fields), initial=0)
        self._starts = dict(zip(fields, starts, strict=True))
        self._token_starts = [(field.name, self._starts[field]) for field in row_format.fields]

    def fill(
        self, slab: np.ndarray, takes: Sequence[tuple[Take, Rows]], destinations: np.ndarray, in_place: bool
    ) -> None:
        """Writes the taken rows one after another, or with `in_place` each at its destination."""
        slots = destinations if in_place else np.arange(len(destinations))
        sources = np.array([take.key.source for take, _ in takes]).repeat([take.rows for take, _ in takes])
        slab[slots, self._starts[_SOURCE]] = _SOURCE.to_words(sources)
        slab[slots, self._starts[DESTINATION]] = DESTINATION.to_words(destinations)
        # A memoryview copies without giving up the GIL, which this thread would wait for after every row.
        words, row_starts = slab.reshape(-1).data, iter((slots * self.words).tolist())
        for take, rows in takes:
            fields = [(offset, rows.fields[name].data) for name, offset in self._token_starts]
            for start, stop in itertools.pairwise(rows.offsets[take.first : take.first + take.rows + 1]):
                row_start = next(row_starts)
                for offset, values in fields:
                    words[row_start + offset : row_start + offset + stop - start] = values[start:stop]

    def read(self, slab: Array, field: Field) -> Array:
        start = self._starts[field]
        return field.from_words(slab[:, start : start + math.prod(field.shape)]).reshape(len(slab), *field.shape)

    def columns(self, slab: Array) -> Batch:
        batch = self.row_format.columns({field.name: self.read(slab, field) for field in self.row_format.fields})
        return batch | ({"source": self.read(slab, _SOURCE)} if self._with_source else {})


def slab_sizes(rows: int, readers: int, devices_per_host: int) -> list[int]:
    """Rows for each device, from twice a reader's fair share up to a whole batch."""
    whole = -(-rows // devices_per_host)
    sizes, size = [], 2 * -(-whole // readers)
    while 2 * size <= whole:
        sizes.append(size)
        size *= 4
    return [*sizes, whole]
