"""Applies a source's filters to a batch of records, and notes what its exclusions go by."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..config import SourceSpec
from ..formats import (
    BadRecord,
    ColumnMismatch,
    DataFile,
    RecordBatch,
    WantedColumns,
    passes,
    scalars_of,
)
from .exclusions import hashes_of


class SelectionMismatch(Exception):
    """A filter or an exclusion does not fit the records. The message goes on from a file's name."""

    def __init__(self, key: str, mismatch: ColumnMismatch) -> None:
        super().__init__(f"does not fit {key}: it {mismatch}")


class Selection(NamedTuple):
    """What a source's filters leave of a batch."""

    records: RecordBatch  # those that pass the filters
    filtered: int  # how many do not
    bad: list[tuple[list[int], BadRecord]]  # the origins of those that cannot be tested, and why
    hashes: np.ndarray  # [records, exclusions]: of each record's value in each exclusion's column


def select(
    batch: RecordBatch,
    spec: SourceSpec,
    format: type[DataFile],
    columns: WantedColumns,
    is_first: bool,
) -> Selection:
    """Filters the records. `is_first` says that they are the first of their source."""
    kept = batch
    bad: list[tuple[list[int], BadRecord]] = []
    if spec.filters and len(batch):
        with _blaming(spec.filters_key):
            verdict = passes(spec.filters, batch, format, columns, is_first)
        bad = [(batch.origins[index].tolist(), record) for index, record in verdict.bad.items()]
        if not verdict.kept.all():
            kept = batch.take(np.flatnonzero(verdict.kept))

    hashes = np.zeros((len(kept), len(spec.exclusions)), np.int64)
    if len(kept):
        for index, exclusion in enumerate(spec.exclusions):
            name = exclusion.column
            with _blaming(exclusion.key):
                scalars = scalars_of(kept, format, columns, {name: str}, is_first)
                hashes[:, index] = hashes_of(scalars.columns[name], name, scalars.are_text)
    filtered = len(batch) - len(kept) - len(bad)
    return Selection(records=kept, filtered=filtered, bad=bad, hashes=hashes)


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Names the config's key in a `ColumnMismatch`."""
    try:
        yield
    except ColumnMismatch as mismatch:
        raise SelectionMismatch(key, mismatch) from None
