"""A slab is the rows that one host hands to its devices for one step, as one array of int32 words."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..tasks import Array, Field, RowFormat
from ..windows import Rows

Batch = dict[str, Array]
_SOURCE = Field("source", (), padding=-1)
DESTINATION = Field("destination", (), padding=-1)  # the row's number in the batch


class SlabSize(NamedTuple):
    """Numbers of rows."""

    batch: int
    fullest: int  # of any reader


class Slab(NamedTuple):
    rows: np.ndarray  # zeros at first
    slots: np.ndarray  # where each of this host's rows goes in them


class TakenRows(NamedTuple):
    """Consecutive rows of one window."""

    rows: Rows
    source: int
    first: int
    stop: int


class SlabLayout:
    """A row holds each field of the row format in turn, then its source and its destination."""

    def __init__(self, row_format: RowFormat, with_source: int = 0) -> None:
        """`with_source` is the number of axes of the column `source`: 1 for an entry a row, and 2 for one a token."""
        self.row_format, self._with_source = row_format, with_source
        fields = (*row_format.fields, _SOURCE, DESTINATION)
        *starts, self.words = itertools.accumulate((math.prod(field.shape) for field in fields), initial=0)
        self._starts = dict(zip(fields, starts, strict=True))

    def fill(self, empty: Slab, takes: Sequence[TakenRows], destinations: np.ndarray) -> None:
        slab, slots = empty
        sources = np.array([take.source for take in takes]).repeat([take.stop - take.first for take in takes])
        slab[slots, self._starts[_SOURCE]] = _SOURCE.to_words(sources)
        slab[slots, self._starts[DESTINATION]] = DESTINATION.to_words(destinations)
        for field in self.row_format.fields:
            self._fill_field(slab, field, takes, slots.tolist())

    def _fill_field(self, slab: np.ndarray, field: Field, takes: Sequence[TakenRows], slots: list[int]) -> None:
        """A memoryview copies without giving up the GIL, which this thread would wait for after every row."""
        start, size, slot = self._starts[field], math.prod(field.shape), iter(slots)
        narrow = np.zeros((len(slab), size), np.uint16)
        targets = {2: (narrow.reshape(-1).data, size, 0), 4: (slab.reshape(-1).data, self.words, start)}
        widths = set()
        for rows, _, first, stop in takes:
            stored = rows.fields[field.name]
            values, starts, stops = stored.values.data, stored.starts, stored.stops
            target, stride, offset = targets[values.itemsize]
            widths.add(values.itemsize)
            for row in range(first, stop):
                words, at = values[starts.item(row) : stops.item(row)], next(slot) * stride + offset
                target[at : at + len(words)] = words
        if widths == {2}:
            slab[:, start : start + size] = narrow
        elif 2 in widths:
            slab[:, start : start + size] |= narrow

    def read(self, slab: Array, field: Field) -> Array:
        start = self._starts[field]
        return field.from_words(slab[:, start : start + math.prod(field.shape)]).reshape(len(slab), *field.shape)

    def columns(self, slab: Array) -> Batch:
        batch = self.row_format.columns({field.name: self.read(slab, field) for field in self.row_format.fields})
        source = self.read(slab, _SOURCE)
        if self._with_source == 2:
            source = source[:, None].repeat(self.row_format.length, axis=1)
        return batch | ({"source": source} if self._with_source else {})
