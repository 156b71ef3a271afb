"""Plain text with one document a line."""

import codecs
import itertools
from typing import ClassVar

from ..base import DataError
from ..storage import refuse_compressed
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, ReadOptions, text_or_bytes
from .framed import Buffer, FramedFile
from .records import BadRecord, Record, RecordBatch

_COUNT_LINES_BYTES = 16 << 20
HEAD_BYTES = 4096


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

    def _split(self, buffer: Buffer, start: int, stop: int) -> tuple[list[int], list[bytes | BadRecord], int]:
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
        lines = buffer.data[start:end].split(b"\n")
        if buffer.offset == 0 and lines == [buffer.data.rstrip(b"\n")] and b"\r" in lines[0].rstrip():
            raise DataError(f"{self.file.path} ends its lines with a lone CR. Save it with LF or CRLF line endings.")
        offsets = list(itertools.accumulate((len(line) + 1 for line in lines[:-1]), initial=start))
        return offsets, list(lines), min(end + 1, len(buffer.data))

    def _check(self, sample: bytes, first: bool) -> None:
        refuse_other_encodings(self.file.path, sample, first)

    @classmethod
    def decode(cls, batch: RecordBatch, options: ReadOptions) -> list[Record | BadRecord | None]:
        lines = (item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for item in batch.stored)
        return [cls._parse(line) if line and not line.isspace() else None for line in lines]

    @staticmethod
    def _parse(line: bytes) -> Record | BadRecord:
        return {"text": text_or_bytes(line)}

    def where(self, number: int) -> str:
        if self.file.sequential_parts:
            return f"line {number + 1}"
        if number > _COUNT_LINES_BYTES:
            return f"the line at byte {number}"
        return "line " + str(self._read(0, number).count(b"\n") + 1)
