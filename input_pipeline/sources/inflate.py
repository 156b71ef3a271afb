"""gzip and zstd streams of any number of members, in bounded memory."""

import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from input_pipeline.errors import DataError

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"BZh91AY&SY": "bzip2",
    b"PK\3\4": "zip",
}
_REQUEST_BYTES = 1 << 20
_FEED_BYTES = 32 << 10
_MOST_BYTES = 1 << 20


def compression_of(path: str) -> str | None:
    name = path.lower().rpartition("/")[2]
    return next((kind for ending, kind in COMPRESSIONS.items() if name.endswith(ending) or f"{ending}-" in name), None)


def refuse_compressed(path: str, head: bytes) -> None:
    """For the first bytes of what should be records."""
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            raise DataError(
                f"{path} is compressed: it holds {kind} data. Use gzip or zstd, and end its name in .gz or .zst."
            )


def _decompressor(kind: str) -> Any:
    if kind == "gzip":
        return zlib.decompressobj(wbits=31)
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


class Inflater:
    """Reads a file from its start, inflating it if its name says that it is compressed."""

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._path, self._size, self._read = path, size, read
        self._fed = self._produced = 0
        kind = compression_of(path)
        self._chunks = self._inflate(kind) if kind else self._feeds()

    def read(self, least: int) -> bytes:
        """At least `least` bytes, or all that are left."""
        parts, target = [], self._produced + least
        while self._produced < target and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            self._produced += len(chunk)
        return b"".join(parts)

    def stored(self, inflated: int) -> int:
        """About how many bytes of the file the first `inflated` bytes came from."""
        return inflated * self._fed // max(self._produced, 1)

    def _feeds(self) -> Iterator[bytes]:
        for start in range(0, self._size, _REQUEST_BYTES):
            data = self._read(start, start + _REQUEST_BYTES)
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
                    member = _decompressor(kind)
                try:
                    chunk = member.decompress(data, _MOST_BYTES)
                except Exception as error:
                    raise DataError(
                        f"{self._path} is damaged or not {kind}, near byte {self._fed:,} ({error}). Copy it again."
                    ) from error
                yield chunk
                if member.eof:
                    data, member = member.unused_data, None
                elif not (data := getattr(member, "unconsumed_tail", b"")) and len(chunk) < _MOST_BYTES:
                    break
        if member is not None:
            raise DataError(f"{self._path} ends in the middle of its {kind} stream. It is truncated: copy it again.")
