"""TFRecord files of `tf.train.Example`.

A record is its length, a checksum of that, its bytes, and a checksum of those. The first checksum
is what lets us enter a file in the middle.
"""

import struct

import google_crc32c

from ..base import DataError
from ..storage import refuse_compressed
from .example import ExampleFile
from .framed import Buffer, FramedFile, Frames
from .records import BINARY_TOO_LARGE, MAX_BINARY_RECORD_BYTES, BadRecord

_HEADER = struct.Struct("<QI")
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_ZLIB_HEADS = (b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")
_WRONG_CHECKSUM = BadRecord("is damaged: its checksum is wrong")


class TFRecord(ExampleFile, FramedFile):
    """A TFRecord file. Damage that leaves the next header sound spoils only one record."""

    endings = (".tfrecord", ".tfrecords", ".tfrec")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        return _next_header(buffer, 1, stop)

    def _split(self, buffer: Buffer, start: int, stop: int) -> Frames:
        is_entered_anywhere = not self.file.sequential_parts
        offsets: list[int] = []
        items: list[bytes | BadRecord] = []
        at = start
        while start < stop and buffer.reach(at + 1):
            length = _length_at(buffer, at)
            if length is None:
                # The next block enters at a sound header, so this one is ours even past `stop`.
                offsets.append(at)
                items.append(self._bad_header(buffer, at))
                if is_entered_anywhere and at >= stop:
                    return Frames(offsets=offsets, items=items, end=at)
                at = self._recover(buffer, at, stop)
                if is_entered_anywhere and at == stop:
                    break
                continue
            if length > MAX_BINARY_RECORD_BYTES:
                raise DataError(
                    f"{self.file.path}: the record at byte {buffer.offset + at} {BINARY_TOO_LARGE}."
                )
            if at >= stop:
                break
            offsets.append(at)
            items.append(self._contents(buffer, at, length))
            at += _HEADER.size + length + _CHECKSUM_BYTES
        if is_entered_anywhere and at > stop and _next_header(buffer, stop, at) != at:
            raise DataError(
                f"{self.file.path}: the record at byte {buffer.offset + offsets[-1]} holds "
                "TFRecord data itself, so the file cannot be entered in the middle. "
                "Compress it with gzip, and it will be read from its start."
            )
        return Frames(offsets=offsets, items=items, end=at)

    def _contents(self, buffer: Buffer, at: int, length: int) -> bytes | BadRecord:
        """Returns the bytes of the record whose header is at `at`, if its checksum is right."""
        start = at + _HEADER.size
        stop = start + length
        if not buffer.reach(stop + _CHECKSUM_BYTES):
            raise self._truncated(buffer, at)
        data = buffer.data[start:stop]
        if _checksum(data) != int.from_bytes(buffer.data[stop : stop + _CHECKSUM_BYTES], "little"):
            return _WRONG_CHECKSUM
        return data

    def _recover(self, buffer: Buffer, at: int, stop: int) -> int:
        """Finds where reading goes on after a damaged header."""
        if not self.file.sequential_parts:
            return _next_header(buffer, at + 1, stop)
        for distance in (1 << 16, 1 << 20, 1 << 24):
            limit = at + distance
            found = _next_header(buffer, at + 1, limit)
            has_ended = len(buffer.data) < limit
            if found < limit or has_ended:
                return min(found, len(buffer.data))
        raise DataError(
            f"{self.file.path} has no sound record in the 16 MiB after byte {buffer.offset + at}."
        )

    def _bad_header(self, buffer: Buffer, at: int) -> BadRecord:
        """Explains a header whose checksum is wrong. Raises if the whole file is to blame."""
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
            f"{self.file.path} is truncated in the record at byte {buffer.offset + at}. "
            "Copy it again."
        )


def _checksum(data: bytes) -> int:
    """Computes TFRecord's masked CRC32C."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length_at(buffer: Buffer, at: int) -> int | None:
    """Returns the length in the header at `at`, or None if no sound header is there."""
    if not buffer.reach(at + _HEADER.size):
        return None
    length, checksum = _HEADER.unpack_from(buffer.data, at)
    if _checksum(buffer.data[at : at + _LENGTH_BYTES]) != checksum:
        return None
    return length


def _next_header(buffer: Buffer, start: int, stop: int) -> int:
    """Finds the first sound header from `start` on. Returns `stop` if none is before it."""
    buffer.reach(stop + _HEADER.size)
    while True:
        # The upper half of any length that we accept is zero.
        upper_half = buffer.data.find(b"\0\0\0\0", start + 4, stop + _LENGTH_BYTES - 1)
        if upper_half < 0:
            return stop
        candidate = upper_half - 4
        if _length_at(buffer, candidate) is not None:
            return candidate
        start = candidate + 1
