"""JSON Lines, and `.json` files that are parsed whole."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base import Blobs, DataError, Ragged, is_utf8, offsets_of
from ..storage import file_name
from . import json_document
from .data_file import MAX_RECORD_BYTES, Block, FileInfo, ReadOptions, WantedColumns
from .framed import in_blocks
from .records import BadRecord, Record, RecordBatch
from .tables import values_of, whole_column
from .text import HEAD_BYTES, TextFile

_MOST_BRACKETS, _MOST_PARSED_BYTES = 200, 64 << 20
_AS_LINES = "JSON Lines has one object on each line; `jq -c '.[]'` converts an array"


class _IsDocument(Exception):
    """Raised before the first block of a file that is to be parsed whole."""


def _may_be_document(file: FileInfo) -> bool:
    return "json" in file_name(file.path).split(".")[1:]


class JsonLines(TextFile):
    endings = (".jsonl", ".json", ".ndjson")
    option_names = ("compression", "field")

    @classmethod
    def describe(cls, file: FileInfo, options: ReadOptions, few: bool) -> FileInfo:
        file = super().describe(file, options, few)
        if file.sequential_parts:
            return file
        opened = cls(file, options)
        if opened.file_options.field is not None:
            return file._replace(sequential_parts=1)
        if _may_be_document(file) and json_document.is_document(opened._read(0, HEAD_BYTES)):
            return file._replace(sequential_parts=1)
        return file

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        try:
            yield from super().scan(part, parts, block_bytes, seed, skip)
        except _IsDocument:
            yield from itertools.islice(self._document_blocks(block_bytes), skip, None)

    def _document_blocks(self, block_bytes: int) -> Iterator[Block]:
        path = self.file.path
        data = self._inflater().at_least(MAX_RECORD_BYTES + 1)
        if len(data) > MAX_RECORD_BYTES:
            kind = "array" if json_document.is_array(data[:HEAD_BYTES]) else "object"
            limit = f"larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
            raise DataError(f"{path} holds a JSON {kind} that is {limit}. {_AS_LINES}.")
        # As lines, the elements take little memory and go the way of all others.
        elements = json_document.records_of(data, self.file_options.field, path)
        lines = [json.dumps(element).encode() for element in elements]
        total = sum(map(len, lines))
        load = self.file.data_bytes
        records = ((-1 - i, line, len(line)) for i, line in enumerate(lines))
        return in_blocks(records, block_bytes, lambda size: size * load // total, load, total)

    def where(self, number: int) -> str:
        """An array's elements are numbered from -1 downwards."""
        return f"element {-number} of its array" if number < 0 else super().where(number)

    def _check(self, sample: bytes, first: bool) -> None:
        super()._check(sample, first)
        if not first:
            return
        if self.file_options.field is not None:
            raise _IsDocument
        if _may_be_document(self.file) and json_document.is_document(sample):
            raise _IsDocument
        if json_document.is_array(sample):
            raise DataError(
                f"{self.file.path} holds a JSON array. End its name in .json. {_AS_LINES}."
            )

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord | None]:
        records = super().decode(batch, wanted)
        if not wanted.names:
            return records
        return [_unless_nested(record, wanted.names[0]) for record in records]

    @staticmethod
    def _column(lines: Blobs, name: str, ids: bool) -> Ragged | None:
        import pyarrow as pa

        if ids and b"attention_mask" in lines.values.tobytes():
            return None
        table = _table(lines, {name: pa.list_(pa.int64()) if ids else pa.string()})
        return None if table is None else whole_column(values_of(table[name].chunk(0)), ids)

    @classmethod
    def scalars(cls, batch: RecordBatch, kinds: Mapping[str, type]) -> dict[str, Any] | None:
        import pyarrow as pa

        types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
        lines = cls._plain_lines(batch)
        table = (
            None
            if lines is None
            else _table(lines, {name: types[kind] for name, kind in kinds.items()})
        )
        if table is None or any(column.null_count == len(table) for column in table.columns):
            return None
        return {name: table[name].chunk(0) for name in kinds}

    @staticmethod
    def _parse(line: bytes) -> Record | BadRecord:
        try:
            record = json.loads(line.decode())
        except UnicodeDecodeError:
            return BadRecord("is not UTF-8")
        except (ValueError, RecursionError) as error:
            return BadRecord(f"is not valid JSON ({getattr(error, 'msg', error)}). {_AS_LINES}")
        return (
            record if isinstance(record, dict) else BadRecord(f"is not a JSON object. {_AS_LINES}")
        )


def _unless_nested(record: Record | BadRecord | None, column: str) -> Record | BadRecord | None:
    """Names the `field` to set, in the place of a record that only wraps those with the column."""
    if not isinstance(record, dict) or column in record:
        return record
    field = json_document.field_with_records(record, column)
    if field is None:
        return record
    return BadRecord(
        f"has no column {column!r}, but the objects in its {field!r} do. Set the source's `field` to {field}",
        mismatch=True,
    )


def _table(lines: Blobs, types: Mapping[str, Any]) -> Any:
    """PyArrow takes no notice of line ends, but lines that each look whole give one row each or too many."""
    import pyarrow as pa
    import pyarrow.json

    if (lines.values[lines.starts] != ord("{")).any() or (
        lines.values[lines.stops - 1] != ord("}")
    ).any():
        return None
    data = lines.compact(after=[ord("\n")]).values
    # Its parser recurses without a limit, and does not check UTF-8 in the columns that it passes over.
    opened = np.flatnonzero(data | 0x20 == ord("{")).searchsorted(
        offsets_of(lines.lengths + 1)
    )  # { or [
    is_deep = np.diff(opened) > _MOST_BRACKETS
    if len(data) > _MOST_PARSED_BYTES or not is_utf8(data):
        return None
    if any(isinstance(JsonLines._parse(line), BadRecord) for line in lines.take(is_deep)):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(types), unexpected_field_behavior="ignore"
            ),
        )
    except pa.ArrowException:
        return None
    return table if len(table) == len(lines) else None
