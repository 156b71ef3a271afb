"""Applies a source's filters to a batch of records, and notes what its exclusions go by."""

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
    filtered = 0
    bad: list[tuple[list[int], BadRecord]] = []
    if spec.filters and len(batch):
        try:
            verdict = passes(spec.filters, batch, format, columns, is_first)
        except ColumnMismatch as mismatch:
            raise SelectionMismatch(spec.filters_key, mismatch) from None
        bad = [(batch.origins[index].tolist(), record) for index, record in verdict.bad.items()]
        kept = np.flatnonzero(verdict.kept)
        filtered = len(batch) - len(kept) - len(bad)
        if len(kept) < len(batch):
            batch = batch.take(kept)
    hashes = np.zeros((len(batch), len(spec.exclusions)), np.int64)
    for index, exclusion in enumerate(spec.exclusions if len(batch) else ()):
        name = exclusion.column
        try:
            scalars = scalars_of(batch, format, columns, {name: str}, is_first)
            hashes[:, index] = hashes_of(scalars.columns[name], name, format.holds_only_text)
        except ColumnMismatch as mismatch:
            raise SelectionMismatch(exclusion.key, mismatch) from None
    return Selection(records=batch, filtered=filtered, bad=bad, hashes=hashes)
