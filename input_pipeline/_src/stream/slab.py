"""A slab is the rows that one host hands to its devices for one step, as one array of int32 words."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..base import ConfigError
from ..rows import Array, Field, RowFormat, Rows, array_of

Batch = dict[str, Array]
_SOURCE = Field("source", padding=-1, per="row")
DESTINATION = Field("destination", padding=-1, per="row")  # the row's number in the batch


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
        self.loads_late = any(field.late for field in row_format.fields)
        fields = (*row_format.fields, _SOURCE, DESTINATION)
        *starts, self.words = itertools.accumulate(map(row_format.words_of, fields), initial=0)
        self._starts = dict(zip(fields, starts, strict=True))

    def fill(self, empty: Slab, takes: Sequence[TakenRows], destinations: np.ndarray) -> None:
        slab, slots = empty
        sources = np.array([take.source for take in takes]).repeat(
            [take.stop - take.first for take in takes]
        )
        slab[slots, self._starts[_SOURCE]] = _SOURCE.to_words(sources)
        slab[slots, self._starts[DESTINATION]] = DESTINATION.to_words(destinations)
        for field in self.row_format.fields:
            if not field.late:
                self._fill_field(slab, field, takes, slots.tolist())

    def fill_late(self, row: np.ndarray, loaded: Mapping[str, Array]) -> None:
        for name, value in loaded.items():
            if not (
                field := next(
                    (each for each in self._starts if each.late and each.name == name), None
                )
            ):
                raise ConfigError(
                    f"`load` gave {name!r}, which is not among the task's late fields."
                )
            words = field.to_words(
                np.ascontiguousarray(array_of(value, field, field.shape)).ravel()
            )
            row[self._starts[field] :][: len(words)] = words

    def _fill_field(
        self, slab: np.ndarray, field: Field, takes: Sequence[TakenRows], slots: list[int]
    ) -> None:
        """A memoryview copies without giving up the GIL, which this thread would wait for after every row."""
        start, size, slot = self._starts[field], self.row_format.words_of(field), iter(slots)
        narrow = np.zeros((len(slab), size), np.uint16)
        targets = {
            2: (narrow.reshape(-1).data, size, 0),
            4: (slab.reshape(-1).data, self.words, start),
        }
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
        return self.row_format.read(field, slab[:, start : start + self.row_format.words_of(field)])

    def columns(self, slab: Array) -> Batch:
        batch = self.row_format.columns(
            {field.name: self.read(slab, field) for field in self.row_format.fields}
        )
        source = self.read(slab, _SOURCE)
        if self._with_source == 2:
            source = source[:, None].repeat(self.row_format.length, axis=1)
        return batch | ({"source": source} if self._with_source else {})
