"""Turns a chunk of records into the bytes that a part stores. It reads no file."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..base import ConfigError, Ragged, offsets_of, redact
from ..formats import (
    EXTRA,
    FILE,
    KEPT,
    MARKS,
    RECORD,
    ColumnMismatch,
    RecordBatch,
    Values,
    WantedColumns,
    encode_table,
    scalars_of,
)
from ..rows import Documents
from ..sources import Counts
from ..windows import EncodedWindow, Fetched, WindowMaker
from .reading import Chunk

_RECORDS_PER_FILE = 2**42  # more than any record's number, so that an origin fits one integer


class EncodedChunk(NamedTuple):
    tokens: bytes  # for the .bin file
    lengths: bytes  # of each document, as int32
    table: bytes  # for the .columns file; empty if there is no document
    counts: Counts
    blames_the_keys: bool  # whether no record fits the config
    span: int  # as in `Chunk`


@dataclass(frozen=True)
class ChunkEncoder:
    """Encodes the chunks of one source. The same records always give the same bytes."""

    maker: WindowMaker  # It selects, transforms and tokenizes, as it does in training.
    seed: int  # of random transforms
    dtype: np.dtype  # of the stored ids
    has_masks: bool
    kept_kinds: Mapping[str, type]  # the columns to keep, each with its likely type
    wanted: WantedColumns  # the source's columns, with those to keep

    def encode(self, chunk: Chunk) -> EncodedChunk:
        encoded = self.maker.encode(Fetched(chunk.records, span=0, blanks=chunk.blanks), self.seed)
        excluded_ids = self._excluded_ids(encoded)
        document_ids = _record_ids(encoded.origins)
        is_excluded = np.isin(document_ids, excluded_ids)
        kept = np.flatnonzero(~is_excluded)
        documents = encoded.documents.take(kept)
        lengths = documents.tokens.lengths

        table = b""
        if len(kept):
            table = self._table(documents, chunk, _indices_in(chunk.records, document_ids[kept]))
        summary = encoded.summary
        counts = dataclasses.replace(
            Counts.of_documents(lengths, self.dtype.itemsize),
            filtered=summary.filtered,
            excluded=len(np.unique(document_ids[is_excluded])),
            empty=summary.empty,
            without_loss=summary.without_loss,
            bad=summary.bad,
            problems=tuple(self.maker.problems(encoded)),
        )
        return EncodedChunk(
            tokens=self._stored_ids(documents).tobytes(),
            lengths=lengths.astype("<i4").tobytes(),
            table=table,
            counts=counts,
            blames_the_keys=encoded.bad.are_mismatches,
            span=chunk.span,
        )

    def _excluded_ids(self, encoded: EncodedWindow) -> np.ndarray:
        """Returns the `_record_ids` of the records that an exclusion lists."""
        hashes = encoded.hashes[:, 2:]
        is_listed = np.zeros(len(hashes), bool)
        for index, values in enumerate(self.maker.source.excluded):
            is_listed |= values.contains(hashes[:, index])
        return _record_ids(encoded.hashes[is_listed])

    def _stored_ids(self, documents: Documents) -> np.ndarray:
        """A token that carries no loss is stored as its complement, `-1 - id`."""
        ids = documents.tokens.compact().values.astype(self.dtype, copy=False)
        if self.has_masks:
            return np.where(documents.learnt.compact().values, ids, -1 - ids)
        return ids

    def _table(self, documents: Documents, chunk: Chunk, indices: np.ndarray) -> bytes:
        """Makes a row for each document. `indices` are those of their records in the chunk."""
        import pyarrow as pa

        files, file_of_each = np.unique(chunk.records.origins[indices, 0], return_inverse=True)
        paths = [redact(self._path_of(file)) for file in files.tolist()]
        columns: dict[str, Values] = {
            FILE: pa.DictionaryArray.from_arrays(file_of_each.astype(np.int32), paths),
            RECORD: pa.array([chunk.places[index] for index in indices.tolist()], pa.string()),
        }
        if MARKS in documents.attached:
            columns[MARKS] = _as_lists(documents.attached[MARKS], np.int64)
        for name, dtype in self.maker.task.inputs.settings.extra_columns.items():
            columns[EXTRA + name] = _as_lists(_shortened(documents.fields[name]), np.dtype(dtype))
        if self.kept_kinds:
            kept = self._kept_columns(chunk.records.take(indices))
            columns |= {KEPT + name: kept[name] for name in self.kept_kinds}
        return encode_table(columns)

    def _kept_columns(self, records: RecordBatch) -> dict[str, Values]:
        """Takes the values that a filter would see in these records."""
        file_class = self.maker.task.inputs.file_class
        try:
            scalars = scalars_of(records, file_class, self.wanted, self.kept_kinds, is_first=False)
        except ColumnMismatch as mismatch:
            path = self._path_of(records.origins[0, 0])
            raise ConfigError(f"{path} does not fit --keep-columns: it {mismatch}") from None
        return scalars.columns

    def _path_of(self, file: int) -> str:
        return self.maker.source.listing.files[file].path


def _record_ids(origins: np.ndarray) -> np.ndarray:
    """Turns each origin's file and number into one integer."""
    return origins[:, 0] * _RECORDS_PER_FILE + origins[:, 1]


def _indices_in(records: RecordBatch, ids: np.ndarray) -> np.ndarray:
    """Finds the records that have these `_record_ids`."""
    all_ids = _record_ids(records.origins)
    by_id = np.argsort(all_ids)
    return by_id[all_ids.searchsorted(ids, sorter=by_id)]


def _shortened(arrays: Ragged) -> Ragged:
    """Cuts each array whose numbers are all the same to its first.

    >>> arrays = Ragged.cut(np.array([7, 7, 7, 8]), np.array([0, 2, 4]))
    >>> [each.tolist() for each in _shortened(arrays)]
    [[7], [7, 8]]
    """
    arrays = arrays.compact()
    firsts = arrays.values[arrays.starts].repeat(arrays.lengths)
    varies = arrays.any(arrays.values != firsts)
    return Ragged(arrays.values, arrays.starts, np.where(varies, arrays.stops, arrays.starts + 1))


def _as_lists(arrays: Ragged, dtype: Any) -> Any:
    import pyarrow as pa

    values = arrays.compact().values.astype(dtype, copy=False)
    return pa.LargeListArray.from_arrays(offsets_of(arrays.lengths), values)
