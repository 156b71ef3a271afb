"""CSV with a header. A quoted field may hold line breaks, so a file can be read only from its start."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import ClassVar

from ..base import DataError
from ..storage import Inflater
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, Block, DataFile, WantedColumns
from .framed import in_blocks, share_of_load
from .records import BadRecord, Record, RecordBatch
from .text import refuse_other_encodings

_CHUNK_BYTES = 64 << 10


class Csv(DataFile):
    endings: ClassVar[tuple[str, ...]] = (".csv",)
    may_be_empty = True
    holds_only_text = True
    delimiter = ","

    def scan(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        inflater = Inflater(self.file.path, self.file.size, self._read)
        stored = share_of_load(inflater, self.file)
        blocks = in_blocks(self._records(inflater), block_bytes, stored, self.file.load, inflater.held)
        return itertools.islice(blocks, skip, None)

    def _records(self, inflater: Inflater) -> Iterator[tuple[int, object, int]]:
        path, size = self.file.path, 0

        def lines() -> Iterator[str]:
            nonlocal size
            file = io.BufferedReader(inflater, _CHUNK_BYTES)
            refuse_other_encodings(path, file.peek()[:4096], first=True)
            # Bytes that are not UTF-8 are kept, so that they spoil only their record.
            text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
            while line := text.readline(MAX_RECORD_BYTES):
                if (size := size + len(line)) >= MAX_RECORD_BYTES:
                    raise DataError(f"{path}: the record on line {line_number + 1} {TOO_LARGE}. Split it.")
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # The module has one for the process.
        rows, line_number, names = csv.reader(lines(), delimiter=self.delimiter, strict=True), 0, list[str]()
        try:
            for row in rows:
                if row and not names:
                    names = row
                    if len(set(filter(None, names))) < sum(map(bool, names)):
                        raise DataError(f"{path} has a column name twice in its header, {names[:20]}. Rename one.")
                elif len(row) == len(names) > 0:
                    yield line_number, dict(zip(names, row, strict=True)), size
                elif "".join(row).strip():
                    header = self.delimiter.join(names)[:60]
                    problem = (
                        f"has {len(row)} fields, but the header {header!r} has {len(names)}. The header must be "
                        f"the first line, and {self.delimiter!r} the separator. Check those and the quotes"
                    )
                    yield line_number, BadRecord(problem), size
                line_number, size = rows.line_num, 0
        except csv.Error as error:
            raise DataError(
                f"{path} is truncated or has a stray quote in the record on line {line_number + 1} ({error}). "
                'Put a field that has quotes in quotes, and write each of its own as "".'
            ) from None

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record]:
        return list(batch.stored)

    def where(self, number: int) -> str:
        return f"line {number + 1}"
