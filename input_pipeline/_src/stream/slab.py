"""A slab is the rows that one host hands to its devices for a step, as one array of int32 words."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..base import Ragged
from ..rows import Array, Field, RowFormat, Rows

Batch = dict[str, Array]
_SOURCE = Field("source", padding=-1, per="row")
DESTINATION = Field("destination", padding=-1, per="row")  # the row's number in the batch


class BatchRows(NamedTuple):
    """What every host knows of a step's rows."""

    batch: int  # how many the batch has room for
    hosts: np.ndarray  # the reader of each row that is taken
    destinations: np.ndarray  # and its place in the batch


class Slab(NamedTuple):
    rows: np.ndarray  # [rows, words], zeros at first
    slots: np.ndarray  # where each of this host's rows goes in `rows`
    calls: int = 1  # how often every host must call the exchange's program in this step


class TakenRows(NamedTuple):
    """Consecutive rows of one window."""

    rows: Rows
    source: int
    first: int
    stop: int


class SlabLayout:
    """A row holds each field of the row format in turn, then its source and its destination."""

    def __init__(self, row_format: RowFormat, with_source: int = 0) -> None:
        """`with_source` is the number of axes of the column `source`, or 0 if there is none."""
        self.row_format = row_format
        self.loads_late = any(field.late for field in row_format.fields)
        self.words = 0
        self._with_source = with_source
        self._columns: dict[str, slice] = {}  # of each field's words
        for field in (*row_format.fields, _SOURCE, DESTINATION):
            start = self.words
            self.words += row_format.words_of(field)
            self._columns[field.name] = slice(start, self.words)

    def fill(self, slab: Slab, takes: Sequence[TakenRows], destinations: np.ndarray) -> None:
        """Copies this host's rows into an empty slab, but for their late fields."""
        sizes = [take.stop - take.first for take in takes]
        sources = np.array([take.source for take in takes]).repeat(sizes)
        for field, values in ((_SOURCE, sources), (DESTINATION, destinations)):
            slab.rows[slab.slots, self._columns[field.name].start] = field.to_words(values)
        for field in self.row_format.fields:
            if not field.late:
                self._fill_field(slab, field.name, takes, sizes)

    def fill_late(self, slab: Slab, loaded: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Copies the words of the late fields, which `loaded` has for each of this host's rows."""
        for slot, fields in zip(slab.slots.tolist(), loaded, strict=True):
            for name, words in fields.items():
                slab.rows[slot, self._columns[name]] = words

    def _fill_field(
        self, slab: Slab, name: str, takes: Sequence[TakenRows], sizes: list[int]
    ) -> None:
        """Joins the rows and puts them in their slots: once for uint16 rows, once for int32."""
        columns = self._columns[name]
        width = columns.stop - columns.start
        stored = [take.rows.field(name) for take in takes]
        dtypes = [rows.values.dtype for rows in stored]
        for dtype in set(dtypes):
            # Joining memoryviews keeps the GIL, which NumPy would wait for after each row.
            parts: list[memoryview] = []
            padding = np.zeros(width, dtype).data
            has_dtype = [each == dtype for each in dtypes]
            for take, rows in itertools.compress(zip(takes, stored, strict=True), has_dtype):
                parts += _padded_rows(rows, take.first, take.stop, padding)
            words = np.frombuffer(b"".join(parts), dtype).reshape(-1, width)
            slab.rows[slab.slots[np.repeat(has_dtype, sizes)], columns] = words

    def read(self, slab: Array, field: Field) -> Array:
        """Returns one field of all the rows, in its own shape and type."""
        return self.row_format.read(field, slab[:, self._columns[field.name]])

    def columns(self, slab: Array) -> Batch:
        """Returns the batch that these rows make. It runs on the devices."""
        fields = {field.name: self.read(slab, field) for field in self.row_format.fields}
        batch = self.row_format.columns(fields)
        if not self._with_source:
            return batch
        source = self.read(slab, _SOURCE)
        if self._with_source == 2:
            source = source[:, None].repeat(self.row_format.length, axis=1)
        return batch | {"source": source}


def _padded_rows(rows: Ragged, first: int, stop: int, padding: memoryview) -> list[memoryview]:
    """Returns parts that, joined, are these rows with each filled up to the length of `padding`."""
    words = rows.values.data
    start = rows.starts.item(first)
    end = rows.stops.item(stop - 1)
    if end - start == (stop - first) * len(padding):  # All are full.
        return [words[start:end]]
    parts: list[memoryview] = []
    for end in rows.stops[first:stop].tolist():
        parts += [words[start:end], padding[end - start :]]
        start = end
    return parts
