"""JSON Lines, and `.json` files that hold one document."""

import itertools
import json
from collections.abc import Iterator, Mapping

import numpy as np

from ..base import DataError
from ..storage import file_name
from . import json_document
from .data_file import HEAD_BYTES, Block, FileInfo, ReadOptions, WantedColumns
from .framed import SizedRecord, in_blocks
from .json_columns import parse_lines
from .json_document import AS_LINES
from .records import BadRecord, RecordBatch, Row
from .tables import typed_column, values_of
from .text import TextFile, lines_of
from .typed_columns import Scalars, TypedColumn, as_array, as_list

_ONE_A_LINE = "JSON Lines has one whole object on each line"


class _IsDocument(Exception):
    """Raised before the first block of a file that turns out not to be JSON Lines."""


class JsonLines(TextFile):
    """A file with one JSON object on each line. A document's records are turned into such lines."""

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

    def _check(self, sample: bytes, is_head: bool) -> None:
        super()._check(sample, is_head)
        if not is_head:
            return
        if self.file_options.field is not None:
            raise _IsDocument
        if _may_be_document(self.file) and json_document.is_document(sample):
            raise _IsDocument
        if json_document.is_array(sample):
            raise DataError(
                f"{self.file.path} holds a JSON array. End its name in .json. {AS_LINES}."
            )

    def _document_blocks(self, block_bytes: int) -> Iterator[Block]:
        """Yields the records of a document. They are numbered from -1 downwards, for `where`."""
        lines = json_document.read_as_lines(
            self._inflater(), self.file_options.field, self.file.path
        )
        total = len(lines.values)
        data_bytes = self.file.data_bytes
        records = (
            SizedRecord(number=-1 - index, item=lines[index], size=int(size))
            for index, size in enumerate(lines.lengths)
        )
        return in_blocks(
            records,
            block_bytes,
            span_up_to=lambda size: size * data_bytes // total,
            data_bytes=data_bytes,
            held=total,
        )

    def where(self, number: int) -> str:
        if number < 0:
            return f"element {-number} of its array"
        return super().where(number)

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        rows = super().decode(batch, wanted)
        if not wanted.names:
            return rows
        return [_unless_nested(row, wanted.names[0]) for row in rows]

    @staticmethod
    def _parse(line: bytes) -> Row:
        try:
            record = json.loads(line.decode())
        except UnicodeDecodeError:
            return BadRecord("is not UTF-8")
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            return BadRecord(f"is not valid JSON ({problem}). {_ONE_A_LINE}")
        except (ValueError, RecursionError) as error:
            return BadRecord(f"is not valid JSON ({error}). {_ONE_A_LINE}")
        if not isinstance(record, dict):
            return BadRecord(f"is not a JSON object. {AS_LINES}")
        return record

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        import pyarrow as pa

        lines = lines_of(batch)
        if ids and b"attention_mask" in lines.values.tobytes():  # The ids may have padding.
            return TypedColumn.all_irregular(len(batch))
        arrow_type = pa.list_(pa.int64()) if ids else pa.string()
        parsed = parse_lines(lines, {name: arrow_type})
        if not parsed.columns:
            return TypedColumn.all_irregular(len(batch))
        return typed_column(values_of(parsed.columns[name]), ids).among(parsed.is_parsed)

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        import pyarrow as pa

        types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
        parsed = parse_lines(lines_of(batch), {name: types[kind] for name, kind in kinds.items()})
        # A column of nulls may be missing, or lie in a nested object.
        has_only_nulls = any(each.null_count == len(each) for each in parsed.columns.values())
        if has_only_nulls or not parsed.columns:
            return super().scalars(batch, kinds, wanted)
        is_unread = np.zeros(len(batch), bool)
        if parsed.is_parsed.all():
            return Scalars(columns=parsed.columns, is_unread=is_unread)

        others = np.flatnonzero(~parsed.is_parsed)
        rest = super().scalars(batch.take(others), kinds, wanted)
        is_unread[others] = rest.is_unread
        in_order = np.argsort(np.concatenate([np.flatnonzero(parsed.is_parsed), others])).tolist()
        columns = {}
        for name in kinds:
            values = as_list(parsed.columns[name]) + as_list(rest.columns[name])
            columns[name] = as_array([values[index] for index in in_order])
        return Scalars(columns=columns, is_unread=is_unread)


def _may_be_document(file: FileInfo) -> bool:
    endings = file_name(file.path).split(".")[1:]
    return "json" in endings


def _unless_nested(row: Row, column: str) -> Row:
    """Names the `field` to set, in the place of a record that only wraps those with the column."""
    if not isinstance(row, dict) or column in row:
        return row
    field = json_document.field_with_records(row, column)
    if field is None:
        return row
    return BadRecord(
        f"has no column {column!r}, but the objects in its {field!r} do. "
        f"Set the source's `field` to {field}",
        mismatch=True,
    )
