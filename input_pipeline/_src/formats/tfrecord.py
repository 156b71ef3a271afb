"""TFRecord files of `tf.train.Example`. A header's checksum is what lets us enter a file in the middle."""

import struct

import google_crc32c

from ..base import DataError
from ..storage import refuse_compressed
from .data_file import MAX_RECORD_BYTES, TOO_LARGE
from .example import ExampleFile
from .framed import Buffer, FramedFile
from .records import BadRecord

_HEADER = struct.Struct("<QI")
_ZLIB_HEADS = (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length_at(buffer: Buffer, at: int) -> int | None:
    """The length in the header at `at`, or None if no sound header is there."""
    if not buffer.reach(at + _HEADER.size):
        return None
    length, checksum = _HEADER.unpack_from(buffer.data, at)
    return length if _checksum(buffer.data[at : at + 8]) == checksum else None


def _next_header(buffer: Buffer, at: int, stop: int) -> int:
    buffer.reach(stop + _HEADER.size)
    # The upper half of any length that we accept is zero.
    while (at := buffer.data.find(b"\0\0\0\0", at + 4, stop + 7) - 4) >= 0:
        if _length_at(buffer, at) is not None:
            return at
        at += 1
    return stop


class TFRecord(ExampleFile, FramedFile):
    endings = (".tfrecord", ".tfrecords", ".tfrec")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        return _next_header(buffer, 1, stop)

    def _split(
        self, buffer: Buffer, start: int, stop: int
    ) -> tuple[list[int], list[bytes | BadRecord], int]:
        offsets: list[int] = []
        items: list[bytes | BadRecord] = []
        at = start
        while start < stop and buffer.reach(at + 1):
            length = _length_at(buffer, at)
            if length is not None and length > MAX_RECORD_BYTES:
                raise DataError(
                    f"{self.file.path}: the record at byte {buffer.offset + at} {TOO_LARGE}."
                )
            if length is not None and at >= stop:
                break
            offsets.append(at)
            if length is None:
                # The next block enters at a sound header, so a damaged one just past our end is ours to report.
                items.append(self._bad_header(buffer, at))
                if at >= stop and not self.file.sequential_parts:
                    return offsets, items, at
                at = self._recover(buffer, at, stop)
                if at == stop and not self.file.sequential_parts:
                    break
                continue
            end = at + _HEADER.size + length
            if not buffer.reach(end + 4):
                raise self._truncated(buffer, at)
            data = buffer.data[at + _HEADER.size : end]
            sound = _checksum(data) == int.from_bytes(buffer.data[end : end + 4], "little")
            items.append(data if sound else BadRecord("is damaged: its checksum is wrong"))
            at = end + 4
        if not self.file.sequential_parts and at > stop and _next_header(buffer, stop, at) != at:
            raise DataError(
                f"{self.file.path}: the record at byte {buffer.offset + offsets[-1]} holds TFRecord data itself, so "
                "the file cannot be entered in the middle. Compress it with gzip, and it will be read from its start."
            )
        return offsets, items, at

    def _recover(self, buffer: Buffer, at: int, stop: int) -> int:
        """Where reading goes on after a damaged header."""
        if not self.file.sequential_parts:
            return _next_header(buffer, at + 1, stop)
        for reach in (1 << 16, 1 << 20, 1 << 24):
            if (found := _next_header(buffer, at + 1, at + reach)) < at + reach or len(
                buffer.data
            ) < at + reach:
                return min(found, len(buffer.data))
        raise DataError(
            f"{self.file.path} has no sound record in the 16 MiB after byte {buffer.offset + at}."
        )

    def _bad_header(self, buffer: Buffer, at: int) -> BadRecord:
        if len(buffer.data) < at + _HEADER.size:
            raise self._truncated(buffer, at)
        if buffer.offset + at == 0:
            refuse_compressed(self.file.path, buffer.data)
            if buffer.data.startswith(_ZLIB_HEADS):
                raise DataError(
                    f"{self.file.path} is compressed: it holds ZLIB data. "
                    "End its name in .zlib, or set the source's compression to zlib."
                )
        return BadRecord("has a damaged header, or the file is not TFRecord")

    def _truncated(self, buffer: Buffer, at: int) -> DataError:
        return DataError(
            f"{self.file.path} is truncated in the record at byte {buffer.offset + at}. Copy it again."
        )
