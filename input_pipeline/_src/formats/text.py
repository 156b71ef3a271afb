"""Plain text with one document a line."""

import codecs
import functools
from typing import ClassVar

import numpy as np

from ..base import Blobs, DataError
from ..storage import refuse_compressed
from .data_file import HEAD_BYTES, Block, WantedColumns
from .framed import Buffer, FramedFile, Frames
from .records import MAX_RECORD_BYTES, STORED, TOO_LARGE, RecordBatch, Row, text_or_bytes
from .typed_columns import TypedColumn

_COUNT_LINES_BYTES = 16 << 20  # Past this, a message gives a line's offset and not its number.
_LF = ord("\n")
_CR = ord("\r")
_LONGEST_BLANK = 8  # Longer blank lines cannot be many, and are left to `decode`.
_IS_SPACE = np.array([bytes([byte]).isspace() for byte in range(256)])


def refuse_other_encodings(path: str, sample: bytes, is_head: bool) -> None:
    """Refuses a file that is not UTF-8 text as a whole, which skipping bad records must not hide.

    `is_head` says that the sample is the start of the file.
    """
    has_wide_mark = is_head and sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    has_wide_letters = b"\0\0\0\0" not in sample and sample.count(0) > len(sample) / 3
    if has_wide_mark or has_wide_letters:
        raise DataError(f"{path} is UTF-16 or UTF-32. Save it as UTF-8.")
    if is_head:
        refuse_compressed(path, sample)


class TextFile(FramedFile):
    """A file of lines. Each is a record with the one column `text`."""

    endings: ClassVar[tuple[str, ...]] = (".txt", ".text")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        line_break = buffer.data.find(b"\n", 0, stop - 1)
        if line_break < 0:
            return stop
        return line_break + 1

    def _split(self, buffer: Buffer, start: int, stop: int) -> Frames:
        if start >= stop:
            return Frames(offsets=[], items=[], end=stop)
        is_head = buffer.offset == 0
        self._check(buffer.data[:HEAD_BYTES], is_head)
        end = self._end_of_last_line(buffer, stop)
        data = np.frombuffer(buffer.data, np.uint8, end - start, start)
        breaks = np.flatnonzero(data == _LF)
        is_one_line = is_head and not len(breaks) and len(buffer.data.rstrip(b"\n")) == len(data)
        if is_one_line and b"\r" in buffer.data.rstrip():
            raise DataError(
                f"{self.file.path} ends its lines with a lone CR. "
                "Save it with LF or CRLF line endings."
            )
        lines = Blobs(data, starts=np.append(0, breaks + 1), stops=np.append(breaks, len(data)))
        return Frames(offsets=start + lines.starts, items=lines, end=min(end + 1, len(buffer.data)))

    def _end_of_last_line(self, buffer: Buffer, stop: int) -> int:
        """Fetches the rest of the line that holds the byte before `stop`, and returns its end."""
        limit = stop + MAX_RECORD_BYTES
        while True:
            end = buffer.data.find(b"\n", stop - 1, limit)
            if end >= 0:
                return end
            held = len(buffer.data)
            if held >= limit:
                offset = buffer.offset + buffer.data.rfind(b"\n", 0, stop) + 1
                raise DataError(
                    f"{self.file.path}: the line at byte {offset} {TOO_LARGE}. "
                    "Split it into several records."
                )
            buffer.reach(min(stop + 4 * (held - stop) + 16384, limit))
            if len(buffer.data) == held:  # The file ends without a line break.
                return held

    def _check(self, sample: bytes, is_head: bool) -> None:
        """Refuses a file by the first bytes of a block."""
        refuse_other_encodings(self.file.path, sample, is_head)

    @classmethod
    def blanks(cls, block: Block) -> np.ndarray | None:
        lines = block.columns[STORED]
        if not isinstance(lines, Blobs):
            return None
        lengths = lines.lengths
        is_blank = lengths <= _LONGEST_BLANK
        if not is_blank.any():
            return None
        for position in range(int(lengths[is_blank].max())):
            is_space = _IS_SPACE[lines.values.take(lines.starts + position, mode="clip")]
            is_blank &= is_space | (position >= lengths)
        return is_blank

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        rows: list[Row] = []
        for item in batch.stored:
            line = item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r")
            if not line or line.isspace():
                rows.append(None)
            else:
                rows.append(cls._parse(line))
        return rows

    @staticmethod
    def _parse(line: bytes) -> Row:
        """Decodes a line that is not blank."""
        return {"text": text_or_bytes(line)}

    @classmethod
    def column(cls, batch: RecordBatch, name: str, ids: bool) -> TypedColumn:
        if ids or name != "text":
            return TypedColumn.all_irregular(len(batch))
        lines = lines_of(batch)
        first = first_bytes(lines)
        last = last_bytes(lines)
        may_be_blank = _IS_SPACE[first] & _IS_SPACE[last]
        needs_trimming = (first == codecs.BOM_UTF8[0]) | (last == _CR)
        is_plain = ~(may_be_blank | needs_trimming)
        return TypedColumn.of_texts(lines.take(is_plain)).among(is_plain)

    def where(self, number: int) -> str:
        if self.file.sequential_parts:
            return f"line {number + 1}"
        if number > _COUNT_LINES_BYTES:
            return f"the line at byte {number}"
        lines_before = self._line_breaks.searchsorted(number)
        return f"line {lines_before + 1}"

    @functools.cached_property
    def _line_breaks(self) -> np.ndarray:
        """Where the first lines end. `prepare` asks for the number of each."""
        head = np.frombuffer(self._read(0, _COUNT_LINES_BYTES), np.uint8)
        return np.flatnonzero(head == _LF)


def lines_of(batch: RecordBatch) -> Blobs:
    """Returns the lines of a batch, each without the CR of a CRLF."""
    lines = batch.stored
    if not isinstance(lines, Blobs):
        lines = Blobs.join(lines)
    stops = np.where(last_bytes(lines) == _CR, lines.stops - 1, lines.stops)
    return Blobs(lines.values, lines.starts, stops)


def first_bytes(lines: Blobs) -> np.ndarray:
    """Returns the first byte of each line, or LF for an empty one."""
    return _bytes_at(lines, lines.starts)


def last_bytes(lines: Blobs) -> np.ndarray:
    """Returns the last byte of each line, or LF for an empty one."""
    return _bytes_at(lines, lines.stops - 1)


def _bytes_at(lines: Blobs, offsets: np.ndarray) -> np.ndarray:
    if not len(lines.values):
        return np.full(len(lines), _LF, np.uint8)
    return np.where(lines.lengths > 0, lines.values.take(offsets, mode="clip"), _LF)
