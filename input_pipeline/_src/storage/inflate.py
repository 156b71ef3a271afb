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
from .paths import file_name, is_remote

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
_STATE_BYTES: dict[str | None, int] = {
    "zstd": 3 << 20,
    "xz": 9 << 20,
    "bzip2": 4 << 20,
    "lz4": 1 << 20,
}  # at default levels
_REQUEST_BYTES = 1 << 20
_FEED_BYTES = 32 << 10
_MOST_BYTES = 1 << 20


def compression_of(path: str) -> str | None:
    """The compression that a file's name says it has."""
    name = file_name(path)
    return next(
        (
            kind
            for ending, kind in _ENDINGS.items()
            if name.endswith(ending) or f"{ending}-" in name
        ),
        None,
    )


def without_compression(path: str) -> str:
    """The name that a file would have once it is unpacked."""
    stem, ending = os.path.splitext(path)
    return stem if ending.lower() in _ENDINGS else path


def refuse_compressed(path: str, head: bytes, may_be: bool = True) -> None:
    """For the first bytes of what should be records. `may_be` says whether the format is read when compressed."""
    for magic, kind in _MAGIC.items():
        if re.match(magic, head):
            ending = next((ending for ending in _ENDINGS if _ENDINGS[ending] == kind), None)
            fix = "Unpack it"
            if may_be and ending and not compression_of(path):
                fix = f"End its name in {ending}, or set the source's compression to {kind}"
            raise DataError(f"{path} is compressed: it holds {kind} data. {fix}.")


class Inflater(io.RawIOBase):
    """Reads a file from its start, and inflates it if it has a `compression`.

    `gzip.open` and PyArrow's streams do not say how much of the file they have used, which the stream depends on.
    """

    def __init__(
        self, path: str, size: int, read: Callable[[int, int], bytes], compression: str | None
    ) -> None:
        self._path, self._size, self._read = path, size, read
        self._fed = self._produced = 0
        self._spare = b""  # what `readinto` had no room for
        self._request_bytes = _REQUEST_BYTES if is_remote(path) else _REQUEST_BYTES // 8
        self.held = self._request_bytes + _STATE_BYTES.get(
            compression, 0
        )  # about how much memory it takes
        self._chunks = self._inflate(compression) if compression else self._feeds()

    def at_least(self, size: int) -> bytes:
        """At least `size` bytes, or all that are left."""
        parts, target = [], self._produced + size
        while self._produced < target and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            self._produced += len(chunk)
        return b"".join(parts)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._spare or self.at_least(len(buffer))
        size = min(len(data), len(buffer))
        buffer[:size], self._spare = data[:size], data[size:]
        return size

    def stored(self, inflated: int) -> int:
        """About how many bytes of the file the first `inflated` bytes came from."""
        return inflated * self._fed // max(self._produced, 1)

    def _feeds(self) -> Iterator[bytes]:
        for start in range(0, self._size, self._request_bytes):
            data = self._read(start, start + self._request_bytes)
            for at in range(0, len(data), _FEED_BYTES):
                self._fed = start + min(at + _FEED_BYTES, len(data))
                yield data[at : at + _FEED_BYTES]

    def _inflate(self, kind: str) -> Iterator[bytes]:
        member = None
        for data in self._feeds():
            while True:
                if member is None:
                    if not (data := data.lstrip(b"\0")):  # Tape tools pad with zeros.
                        break
                    member = _DECOMPRESSORS[kind]()
                    if (
                        kind == "zstd" and len(data) > 5 and not data[4] & 0x20
                    ):  # The frame names its window's size.
                        self.held = max(
                            self.held,
                            self._request_bytes + min(1024 << (data[5] >> 3), 16 * self._size),
                        )
                try:
                    chunk = member.decompress(data, _MOST_BYTES)
                except Exception as error:
                    raise DataError(
                        f"{self._path} is damaged or not {kind}, near byte {self._fed:,} ({error}). "
                        "Copy it again, or set the source's compression to what it is."
                    ) from error
                yield chunk
                if member.eof:
                    data, member = member.unused_data or b"", None
                    continue
                data = getattr(
                    member, "unconsumed_tail", b""
                )  # zlib's way to say that it has more; the others' next
                if not data and getattr(member, "needs_input", True) and len(chunk) < _MOST_BYTES:
                    break
        if member is not None:
            raise DataError(
                f"{self._path} ends in the middle of its {kind} stream. It is truncated: copy it again."
            )
