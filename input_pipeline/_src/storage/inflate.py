"""Compressed streams of any number of members, in bounded memory."""

import bz2
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import lz4.frame

from ..base import DataError
from .paths import file_name

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "zlib": zlib.decompressobj,
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "xz": lzma.LZMADecompressor,
    "bzip2": bz2.BZ2Decompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
}
_ENDINGS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".xz": "xz",
    ".lzma": "xz",
    ".bz2": "bzip2",
    ".lz4": "lz4",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".deflate": "zlib",
}
_MAGIC = {  # only for saying why a file cannot be read
    rb"\x1f\x8b\x08": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\xfd7zXZ\x00": "xz",
    rb"BZh[1-9]1AY&SY": "bzip2",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"PK\x03\x04": "zip",
}
# The memory of a decompressor, for data that was written at the default level.
_STATE_BYTES: dict[str | None, int] = {
    "zstd": 3 << 20,
    "xz": 9 << 20,
    "bzip2": 4 << 20,
    "lz4": 1 << 20,
}
_REQUEST_BYTES = 1 << 20
_FEED_BYTES = 32 << 10  # A decompressor gets so much at a time.
_MOST_BYTES = 1 << 20  # It gives up to so much at a time.


def compression_of(path: str) -> str | None:
    """Returns the compression that a file's name says it has, also before a shard's number."""
    name = file_name(path)
    for ending, kind in _ENDINGS.items():
        if name.endswith(ending) or f"{ending}-" in name:
            return kind
    return None


def without_compression(path: str) -> str:
    """Returns the name that a file would have once it is unpacked."""
    stem, ending = os.path.splitext(path)
    if ending.lower() in _ENDINGS:
        return stem
    return path


def refuse_compressed(path: str, head: bytes, may_be: bool = True) -> None:
    """Refuses a file whose first bytes should be records, but are compressed data.

    `may_be` says whether its format can be read when compressed.
    """
    kind = next((kind for magic, kind in _MAGIC.items() if re.match(magic, head)), None)
    if kind is None:
        return
    endings = [ending for ending in _ENDINGS if _ENDINGS[ending] == kind]
    fix = "Unpack it"
    if may_be and endings and not compression_of(path):
        fix = f"End its name in {endings[0]}, or set the source's compression to {kind}"
    raise DataError(f"{path} is compressed: it holds {kind} data. {fix}.")


class Inflater(io.RawIOBase):
    """Reads a file from its start, and inflates it if it has a `compression`.

    `gzip.open` and PyArrow's streams do not say how much of the file they have used, and the spans
    of blocks depend on that.
    """

    def __init__(
        self,
        path: str,
        size: int,
        read: Callable[[int, int], bytes],
        compression: str | None,
        is_slow: bool = False,
    ) -> None:
        self._path = path
        self._size = size
        self._read = read
        self._request_bytes = _REQUEST_BYTES if is_slow else _REQUEST_BYTES // 8
        self._fed = 0  # bytes of the file
        self._produced = 0  # inflated bytes
        self._spare = memoryview(b"")  # what `readinto` had no room for
        self._chunks = self._inflate(compression) if compression else self._feeds()
        self.held = self._request_bytes + _STATE_BYTES.get(compression, 0)
        """About how much memory it takes."""

    def at_least(self, size: int) -> bytes:
        """Returns the next `size` bytes and perhaps some more, or all that are left."""
        target = self._produced + size
        chunks = []
        while self._produced < target:
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            chunks.append(chunk)
            self._produced += len(chunk)
        return b"".join(chunks)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._spare or memoryview(self.at_least(len(buffer)))
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        self._spare = data[size:]
        return size

    def stored(self, inflated: int) -> int:
        """Estimates how many bytes of the file the first `inflated` bytes came from."""
        return inflated * self._fed // max(self._produced, 1)

    def _feeds(self) -> Iterator[bytes]:
        """Yields the file in small pieces, whose size does not depend on that of a request."""
        for start in range(0, self._size, self._request_bytes):
            data = self._read(start, start + self._request_bytes)
            for offset in range(0, len(data), _FEED_BYTES):
                feed = data[offset : offset + _FEED_BYTES]
                self._fed = start + offset + len(feed)
                yield feed

    def _inflate(self, kind: str) -> Iterator[bytes]:
        """Yields the inflated bytes of one member after another."""
        member = None  # the decompressor of the member that has begun
        for data in self._feeds():
            while True:
                if member is None:
                    data = data.lstrip(b"\0")  # Tape tools pad with zeros.
                    if not data:
                        break
                    member = self._begin_member(kind, data)
                chunk = self._decompress(member, kind, data)
                yield chunk
                if member.eof:
                    data = member.unused_data or b""
                    member = None
                    continue
                # zlib hands back the input that it has not used. The others keep it.
                data = getattr(member, "unconsumed_tail", b"")
                needs_input = getattr(member, "needs_input", True)
                if not data and needs_input and len(chunk) < _MOST_BYTES:
                    break
        if member is not None:
            raise DataError(
                f"{self._path} ends in the middle of its {kind} stream. "
                "It is truncated: copy it again."
            )

    def _begin_member(self, kind: str, head: bytes) -> Any:
        """Makes a decompressor, and notes the memory that a zstd frame's header asks for."""
        names_its_window = kind == "zstd" and len(head) > 5 and not head[4] & 0x20
        if names_its_window:
            window_bytes = min(1024 << (head[5] >> 3), 16 * self._size)
            self.held = max(self.held, self._request_bytes + window_bytes)
        return _DECOMPRESSORS[kind]()

    def _decompress(self, member: Any, kind: str, data: bytes) -> bytes:
        try:
            return member.decompress(data, _MOST_BYTES)
        except Exception as error:
            raise DataError(
                f"{self._path} is damaged or not {kind}, near byte {self._fed:,} ({error}). "
                "Copy it again, or set the source's compression to what it is."
            ) from error
