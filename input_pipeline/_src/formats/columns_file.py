"""The `.columns` file beside a prepared part. It has a row for each of the part's documents.

The file is a series of tables, each a compressed Arrow stream with a schema of its own: in JSON
Lines, a column's type may change from one record to the next. A footer follows them:

    for each table, and then for the end: its first row and its first byte    (2 x int64)
    the number of tables                                                      (int64)
    the magic                                                                 (8 bytes)
"""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from ..base import DataError
from ..storage import Storage, find_files, is_remote
from .typed_columns import Values

COLUMNS_ENDING = ".columns"

# The names of the columns in a table.
FILE = "file"  # the path of the document's record
RECORD = "record"  # the record's place in that file, as in "line 12"
MARKS = "marks"  # where a pair's prompt and chosen reply end, or where a chat's replies do
KEPT = "kept/"  # before the name of a column of the record
EXTRA = "extra/"  # before the name of an extra column: one number, or one for each token

_MAGIC = b"IPCOLS\0\1"
_TAIL = struct.Struct("<q8s")
_ENTRY = struct.Struct("<qq")
# A column whose values have no type in common is binary, and has this metadata. Each value starts
# with a byte that says how the rest is written.
_OF_SEVERAL_TYPES = {b"values": b"of several types"}
_AS_JSON = b"j"
_AS_BYTES = b"b"


def encode_table(columns: Mapping[str, Values]) -> bytes:
    """Serializes some rows. Each column is an Arrow array, or a list of values of several types."""
    import pyarrow as pa

    fields = []
    arrays = []
    for name, values in columns.items():
        if isinstance(values, list):
            fields.append(pa.field(name, pa.binary(), metadata=_OF_SEVERAL_TYPES))
            arrays.append(pa.array(map(_encode_value, values), pa.binary()))
        else:
            fields.append(pa.field(name, values.type))
            arrays.append(values)
    batch = pa.record_batch(arrays, schema=pa.schema(fields))
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def values_in(table: Any, name: str) -> list[Any]:
    """Returns a column of a table as Python values."""
    values = table.column(name).to_pylist()
    if table.schema.field(name).metadata == _OF_SEVERAL_TYPES:
        return list(map(_decode_value, values))
    return values


def _encode_value(value: object) -> bytes:
    if isinstance(value, bytes):
        return _AS_BYTES + value
    return _AS_JSON + json.dumps(value, default=_as_plain_data).encode()


def _as_plain_data(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value)


def _decode_value(stored: bytes) -> object:
    if stored.startswith(_AS_BYTES):
        return stored[1:]
    return json.loads(stored[1:])


class ColumnsWriter:
    """Writes one table after another, and then the footer."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._rows = 0
        self._entries = bytearray(_ENTRY.pack(0, 0))

    def add(self, table: bytes, rows: int) -> None:
        """Appends a result of `encode_table`."""
        self._file.write(table)
        self._rows += rows
        self._entries += _ENTRY.pack(self._rows, self._file.tell())

    def finish(self) -> None:
        tables = len(self._entries) // _ENTRY.size - 1
        self._file.write(self._entries + _TAIL.pack(tables, _MAGIC))


class ColumnsReader:
    """Fetches the footer at once, and then only the tables that are asked for."""

    def __init__(self, storage: Storage, path: str, rows: int) -> None:
        self._storage = storage
        self._path = path
        entries = self._read_footer()
        self._first_rows = entries[:, 0]
        self._offsets = entries[:, 1]
        if self._first_rows[-1] != rows:
            raise self._damaged(f"has {self._first_rows[-1]:,} rows for {rows:,} documents")

    def tables(self, start: int, stop: int) -> Iterator[Any]:
        """Yields Arrow record batches that together have the rows from `start` to `stop`."""
        first_table = int(self._first_rows.searchsorted(start, "right")) - 1
        end_table = int(self._first_rows.searchsorted(stop, "left"))
        for number in range(first_table, end_table):
            first_row = int(self._first_rows[number])
            yield self._table(number)[max(start - first_row, 0) : stop - first_row]

    def _read_footer(self) -> np.ndarray:
        sizes = list(find_files(self._storage, self._path).values())
        if not sizes:
            raise self._damaged("is missing")
        tail_start = max(sizes[0] - _TAIL.size, 0)
        tail = self._storage.read(self._path, tail_start, sizes[0])
        tables, magic = _TAIL.unpack(tail.ljust(_TAIL.size))
        footer_start = tail_start - (tables + 1) * _ENTRY.size
        if magic != _MAGIC or not 0 <= footer_start < tail_start:
            raise self._damaged("is truncated")
        footer = self._storage.read(self._path, footer_start, tail_start)
        entries = np.frombuffer(footer, "<i8").reshape(-1, 2)
        is_rising = not entries[0].any() and (np.diff(entries, axis=0) > 0).all()
        if not is_rising or entries[-1, 1] != footer_start:
            raise self._damaged("is damaged")
        return entries

    def _table(self, number: int) -> Any:
        import pyarrow as pa

        data = self._bytes(int(self._offsets[number]), int(self._offsets[number + 1]))
        options = pa.ipc.IpcReadOptions(use_threads=False)
        try:
            table = pa.ipc.open_stream(data, options=options).read_next_batch()
            table.validate(full=True)
        except (pa.ArrowException, OSError, StopIteration):
            raise self._damaged("is damaged") from None
        if len(table) != self._first_rows[number + 1] - self._first_rows[number]:
            raise self._damaged("is damaged")
        return table

    def _bytes(self, start: int, stop: int) -> bytes:
        """Reads a table. Several blocks share one, so that of a remote file is cached."""
        storage = self._storage
        if not is_remote(self._path):
            return storage.read(self._path, start, stop)
        [data] = storage.cached(
            (self._path, start), lambda: [storage.read(self._path, start, stop)]
        )
        return data

    def _damaged(self, problem: str) -> DataError:
        return DataError(
            f"{self._path} {problem}. Copy it again, or remove it and run the same "
            "`input-pipeline prepare` command."
        )
