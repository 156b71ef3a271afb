"""Plain text with one document a line."""

import codecs
from typing import ClassVar

import numpy as np

from ..base import Blobs, DataError, Ragged
from ..storage import refuse_compressed
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, Block, WantedColumns, text_or_bytes
from .framed import Buffer, FramedFile
from .records import STORED, BadRecord, Column, Numbers, Record, RecordBatch

_COUNT_LINES_BYTES = 16 << 20
HEAD_BYTES = 4096
_LF, _CR = b"\n\r"
_LONGEST_BLANK = 8  # Longer blank lines cannot be many, and are left to `decode`.
_IS_SPACE = np.array([bytes([byte]).isspace() for byte in range(256)])


def refuse_other_encodings(path: str, sample: bytes, first: bool) -> None:
    """Refuses a file that is not UTF-8 text as a whole, which skipping bad records must not hide."""
    wide = first and sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if wide or (b"\0\0\0\0" not in sample and sample.count(0) > len(sample) / 3):
        raise DataError(f"{path} is UTF-16 or UTF-32. Save it as UTF-8.")
    if first:
        refuse_compressed(path, sample)


class TextFile(FramedFile):
    endings: ClassVar[tuple[str, ...]] = (".txt", ".text")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        return buffer.data.find(b"\n", 0, stop - 1) + 1 or stop

    def _split(self, buffer: Buffer, start: int, stop: int) -> tuple[Numbers, Column, int]:
        if start >= stop:
            return [], [], stop
        self._check(buffer.data[:HEAD_BYTES], buffer.offset == 0)
        while (end := buffer.data.find(b"\n", stop - 1, stop + MAX_RECORD_BYTES)) < 0:
            held = len(buffer.data)
            if held >= stop + MAX_RECORD_BYTES:
                at = buffer.offset + buffer.data.rfind(b"\n", 0, stop) + 1
                raise DataError(f"{self.file.path}: the line at byte {at} {TOO_LARGE}. Split it.")
            buffer.reach(min(stop + 4 * (held - stop) + 16384, stop + MAX_RECORD_BYTES))
            if len(buffer.data) == held:
                end = held
                break
        data = np.frombuffer(buffer.data, np.uint8, end - start, start)
        breaks = np.flatnonzero(data == _LF)
        is_one_line = (
            buffer.offset == 0 and not len(breaks) and len(buffer.data.rstrip(b"\n")) == len(data)
        )
        if is_one_line and b"\r" in buffer.data.rstrip():
            raise DataError(
                f"{self.file.path} ends its lines with a lone CR. Save it with LF or CRLF line endings."
            )
        lines = Blobs(data, np.append(0, breaks + 1), np.append(breaks, len(data)))
        return start + lines.starts, lines, min(end + 1, len(buffer.data))

    def _check(self, sample: bytes, first: bool) -> None:
        refuse_other_encodings(self.file.path, sample, first)

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord | None]:
        lines = (item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for item in batch.stored)
        return [cls._parse(line) if line and not line.isspace() else None for line in lines]

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        lines = block.columns[STORED]
        if (
            not isinstance(lines, Blobs)
            or not (blank := (lengths := lines.lengths) <= _LONGEST_BLANK).any()
        ):
            return None
        for i in range(int(lengths[blank].max())):
            blank &= (lengths <= i) | _IS_SPACE[lines.values.take(lines.starts + i, mode="clip")]
        return blank

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> Ragged | None:
        lines = cls._plain_lines(batch)
        return None if lines is None else cls._column(lines, name, ids)

    @staticmethod
    def _plain_lines(batch: RecordBatch) -> Blobs | None:
        """Without their CRs; None if any is very short or too long."""
        lines = batch.stored
        if (
            not isinstance(lines, Blobs)
            or not 1 < lines.lengths.min() <= lines.lengths.max() <= MAX_RECORD_BYTES
        ):
            return None
        return Blobs(
            lines.values, lines.starts, lines.stops - (lines.values[lines.stops - 1] == _CR)
        )

    @staticmethod
    def _column(lines: Blobs, name: str, ids: bool) -> Ragged | None:
        firsts, lasts = lines.values[lines.starts], lines.values[lines.stops - 1]
        unusual = (
            (firsts == codecs.BOM_UTF8[0]) | (lasts == _CR) | (_IS_SPACE[firsts] & _IS_SPACE[lasts])
        )
        return None if ids or name != "text" or unusual.any() else lines.as_texts()

    @staticmethod
    def _parse(line: bytes) -> Record | BadRecord:
        return {"text": text_or_bytes(line)}

    def where(self, number: int) -> str:
        if self.file.sequential_parts:
            return f"line {number + 1}"
        if number > _COUNT_LINES_BYTES:
            return f"the line at byte {number}"
        return "line " + str(self._read(0, number).count(b"\n") + 1)
