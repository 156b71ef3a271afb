"""CSV with a header. A quoted field may hold line breaks, so a file can be read only from its start."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import IO, ClassVar, NamedTuple

from ..base import DataError
from ..storage import Inflater
from .csv_dialect import (
    SET_QUOTING,
    Dialect,
    QuotingGuard,
    aliases_of,
    dialect_of,
    first_lines,
    hinted_delimiter,
    refuse_title,
)
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, Block, DataFile, WantedColumns
from .framed import in_blocks, share_of_load
from .records import BadRecord, Record, RecordBatch
from .text import HEAD_BYTES, refuse_other_encodings

_CHUNK_BYTES = 64 << 10


class _Row(NamedTuple):
    fields: list[str]
    lines: list[str]  # as the file has them
    line_number: int  # of the first, from 0


class Csv(DataFile):
    endings: ClassVar[tuple[str, ...]] = (".csv",)
    option_names = ("compression", "delimiter", "quoting")
    may_be_empty = True
    holds_only_text = True
    usual_delimiter = ","

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        inflater = self._inflater()
        stored = share_of_load(inflater, self.file)
        blocks = in_blocks(
            self._records(inflater), block_bytes, stored, self.file.data_bytes, inflater.held
        )
        return itertools.islice(blocks, skip, None)

    def _records(self, inflater: Inflater) -> Iterator[tuple[int, object, int]]:
        """Each record with its line's number and its size."""
        path = self.file.path
        file = io.BufferedReader(inflater, _CHUNK_BYTES)
        head = file.peek()
        refuse_other_encodings(path, head[:HEAD_BYTES], first=True)
        top_lines = first_lines(head) or [""]
        dialect = self._dialect(top_lines[0])
        rows = self._rows(file, dialect)

        names = self._header(rows)
        if not names:
            return
        refuse_title(path, names, top_lines[1:], _needed_names(self.options.columns))
        guard = None
        if dialect.delimiter == "\t" and self.file_options.quoting is None:
            guard = QuotingGuard(path)

        for fields, lines, line_number in rows:
            size = sum(map(len, lines))
            if guard:
                guard.check(lines, len(names), line_number + 1)
            if (
                fields == names and len(names) > 1
            ):  # Files that were joined with `cat` repeat their header.
                yield line_number, None, size
            elif len(fields) == len(names):
                yield line_number, dict(zip(names, fields, strict=True)), size
            elif "".join(fields).strip():
                yield line_number, _ragged(fields, names, dialect), size

    def _dialect(self, first_line: str) -> Dialect:
        delimiter = self.file_options.delimiter or hinted_delimiter(first_line)
        if delimiter:
            return Dialect(delimiter)
        return dialect_of(first_line, self.usual_delimiter, _all_names(self.options.columns))

    def _header(self, rows: Iterator[_Row]) -> list[str]:
        """Takes rows up to the first that holds anything, and gives its names."""
        for row in rows:
            if not "".join(row.fields).strip() or hinted_delimiter(row.lines[0]):
                continue
            names = [name for name in row.fields if name]
            if len(set(names)) < len(names):
                raise DataError(
                    f"{self.file.path} has a column name twice in its header, {names[:20]}. Rename one."
                )
            return row.fields
        return []

    def _rows(self, file: IO[bytes], dialect: Dialect) -> Iterator[_Row]:
        path = self.file.path
        # Bytes that are not UTF-8 are kept, so that they spoil only their record.
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        lines: list[str] = []  # of the row that is being read
        size = 0
        line_number = 0

        def read_line() -> str:
            nonlocal size
            line = text.readline(MAX_RECORD_BYTES)
            size += len(line)
            if size >= MAX_RECORD_BYTES:
                raise DataError(
                    f"{path}: the record on line {line_number + 1} {TOO_LARGE}. Split it."
                )
            lines.append(line)
            return line

        csv.field_size_limit(
            max(csv.field_size_limit(), MAX_RECORD_BYTES)
        )  # The module has one for the process.
        reader = csv.reader(
            iter(read_line, ""),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.skips_spaces,
            quoting=csv.QUOTE_NONE if self.file_options.quoting == "none" else csv.QUOTE_MINIMAL,
            strict=True,
        )
        try:
            for fields in reader:
                yield _Row(fields, lines, line_number)
                lines = []
                size = 0
                line_number = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{path} is truncated or has a stray quote in the record on line {line_number + 1} ({error}). "
                f'{SET_QUOTING} Within an enclosed field, each is written as "".'
            ) from None

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | None]:
        names = _all_names(wanted)
        return [record and _with_aliases(record, names) for record in batch.stored]

    def where(self, number: int) -> str:
        return f"line {number + 1}"


def _needed_names(wanted: WantedColumns) -> tuple[str, ...]:
    return wanted.names or (wanted.bare,)


def _all_names(wanted: WantedColumns) -> tuple[str, ...]:
    return (*_needed_names(wanted), *wanted.extra)


def _with_aliases(record: Record, wanted: tuple[str, ...]) -> Record:
    aliases = aliases_of(tuple(record), wanted)
    if not aliases:
        return record
    return {**record, **{name: record[stored] for name, stored in aliases.items()}}


def _ragged(fields: list[str], names: list[str], dialect: Dialect) -> BadRecord:
    header = dialect.delimiter.join(names)[:60]
    return BadRecord(
        f"has {len(fields)} fields, but the header {header!r} has {len(names)}. Check the row, and that no title is "
        f"above the header. If {dialect.delimiter!r} does not part the fields, set the source's `delimiter`"
    )
