"""CSV with a header. A quoted field may hold line breaks, so a file is read from its start."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import IO, Any, ClassVar, NamedTuple

from ..base import DataError
from ..storage import Inflater
from .csv_dialect import (
    BACKSLASH_ESCAPES,
    SET_QUOTING,
    Dialect,
    QuotingGuard,
    aliases_of,
    dialect_of,
    first_lines,
    hinted_delimiter,
    refuse_title,
)
from .data_file import HEAD_BYTES, Block, DataFile, WantedColumns
from .framed import SizedRecord, in_blocks, span_function
from .records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record, RecordBatch, Row
from .text import refuse_other_encodings
from .typed_columns import Scalars

_CHUNK_BYTES = 64 << 10


class _ParsedLines(NamedTuple):
    """A header or a record."""

    fields: list[str]
    lines: list[str]  # as the file has them
    line_number: int  # of the first, from 0

    @property
    def is_blank(self) -> bool:
        return not "".join(self.fields).strip()


class Csv(DataFile):
    """A CSV file. A record is a dict of strings, and its number is that of its first line."""

    endings: ClassVar[tuple[str, ...]] = (".csv",)
    option_names = ("compression", "delimiter", "quoting")
    may_be_empty = True
    has_schema = True
    usual_delimiter = ","

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        inflater = self._inflater()
        blocks = in_blocks(
            self._records(inflater),
            block_bytes,
            span_up_to=span_function(inflater, self.file),
            data_bytes=self.file.data_bytes,
            held=inflater.held,
        )
        return itertools.islice(blocks, skip, None)

    def _records(self, inflater: Inflater) -> Iterator[SizedRecord]:
        """Works out the dialect and the header, and then yields the records."""
        path = self.file.path
        file = io.BufferedReader(inflater, _CHUNK_BYTES)
        head = file.peek()
        refuse_other_encodings(path, head[:HEAD_BYTES], is_head=True)
        top_lines = first_lines(head) or [""]
        dialect = self._dialect(top_lines[0])
        rows = self._parse(file, dialect)

        names = self._header(rows)
        if not names:
            return
        refuse_title(path, names, top_lines[1:], _needed_names(self.options.columns))
        guard = None
        if dialect.delimiter == "\t" and self.file_options.quoting is None:
            guard = QuotingGuard(path)

        for row in rows:
            if guard:
                guard.check(row.lines, len(names), row.line_number + 1)
            item: Row
            if row.fields == names and len(names) > 1:  # Files joined by `cat` repeat their header.
                item = None
            elif len(row.fields) == len(names):
                item = dict(zip(names, row.fields, strict=True))
            elif row.is_blank:
                continue
            else:
                item = _wrong_field_count(row, names, dialect)
            yield SizedRecord(number=row.line_number, item=item, size=sum(map(len, row.lines)))

    def _dialect(self, first_line: str) -> Dialect:
        delimiter = self.file_options.delimiter or hinted_delimiter(first_line)
        if delimiter:
            return Dialect(delimiter)
        return dialect_of(first_line, self.usual_delimiter, _all_names(self.options.columns))

    def _header(self, rows: Iterator[_ParsedLines]) -> list[str]:
        """Takes rows up to the first that holds anything, and returns its names."""
        for row in rows:
            if row.is_blank or hinted_delimiter(row.lines[0]):
                continue
            names = [name for name in row.fields if name]
            if len(set(names)) < len(names):
                raise DataError(
                    f"{self.file.path} has a column name twice in its header, {names[:20]}. "
                    "Rename one."
                )
            return row.fields
        return []

    def _parse(self, file: IO[bytes], dialect: Dialect) -> Iterator[_ParsedLines]:
        """Runs Python's reader, and keeps the lines that it takes for each row."""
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
                    f"{path}: the record on line {line_number + 1} {TOO_LARGE}. "
                    "Split it into several records."
                )
            lines.append(line)
            return line

        # The module has one limit for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        reader = csv.reader(
            iter(read_line, ""),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.skips_spaces,
            quoting=csv.QUOTE_NONE if self.file_options.quoting == "none" else csv.QUOTE_MINIMAL,
            strict=True,
        )
        try:
            for fields in reader:
                yield _ParsedLines(fields=fields, lines=lines, line_number=line_number)
                lines = []
                size = 0
                line_number = reader.line_num
        except csv.Error as error:
            if any('\\"' in line for line in lines):
                raise DataError(
                    f"{path}: the record on line {line_number + 1} {BACKSLASH_ESCAPES}."
                ) from None
            raise DataError(
                f"{path} is truncated or has a stray quote in the record on line {line_number + 1} "
                f'({error}). {SET_QUOTING} Within an enclosed field, each is written as "".'
            ) from None

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        names = _all_names(wanted)
        return [record and _with_aliases(record, names) for record in batch.stored]

    @classmethod
    def as_numbers(cls, value: Any) -> Any:
        """Reads a field as JSON, in which `True` may have a capital."""
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                return json.loads(value.lower())
        return value

    @classmethod
    def scalars(
        cls, batch: RecordBatch, kinds: Mapping[str, type], wanted: WantedColumns
    ) -> Scalars:
        return super().scalars(batch, kinds, wanted)._replace(are_text=True)

    def where(self, number: int) -> str:
        return f"line {number + 1}"


def _needed_names(wanted: WantedColumns) -> tuple[str, ...]:
    return wanted.names or (wanted.bare,)


def _all_names(wanted: WantedColumns) -> tuple[str, ...]:
    return (*_needed_names(wanted), *wanted.extra)


def _with_aliases(record: Record, wanted: tuple[str, ...]) -> Record:
    """Adds the wanted names that the header has in another case."""
    aliases = aliases_of(tuple(record), wanted)
    if not aliases:
        return record
    return {**record, **{name: record[stored] for name, stored in aliases.items()}}


def _wrong_field_count(row: _ParsedLines, names: list[str], dialect: Dialect) -> BadRecord:
    header = dialect.delimiter.join(names)[:60]
    counts = f"has {len(row.fields)} fields, but the header {header!r} has {len(names)}"
    if any(field.endswith("\\") for field in row.fields):
        return BadRecord(f"{counts}. It {BACKSLASH_ESCAPES}")
    return BadRecord(
        f"{counts}. Check the row, and that no title is above the header. "
        f"If {dialect.delimiter!r} does not part the fields, set the source's `delimiter`"
    )
