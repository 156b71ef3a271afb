"""WebDataset: a tar file in which neighbours with one name, up to its first dot, are one record."""

import contextlib
import io
import itertools
import json
import tarfile
from collections.abc import Iterator

from ..base import DataError, Json
from ..storage import Inflater
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, Block, DataFile, WantedColumns, text_or_bytes
from .framed import in_blocks, share_of_load
from .records import BadRecord, Record, RecordBatch

_IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff")
_BUFFER_BYTES = 1 << 20


class _Member(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Member":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.TarError(error) from None


class Tar(DataFile):
    endings = (".tar",)
    omits_nulls = True

    def scan(self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int) -> Iterator[Block]:
        inflater = Inflater(self.file.path, self.file.size, self._read)
        records = self._records(io.BufferedReader(inflater, _BUFFER_BYTES))
        blocks = in_blocks(records, block_bytes, share_of_load(inflater, self.file), self.file.load, 4 * _BUFFER_BYTES)
        return itertools.islice(blocks, skip, None)

    def _records(self, file: io.BufferedReader) -> Iterator[tuple[int, object, int]]:
        groups = itertools.groupby(self._members(file), key=lambda member: member[0])
        for number, (key, members) in enumerate(groups):
            record, size = dict[str, Json](__key__=key), 0
            for _, ending, data in members:
                record[ending], size = data, size + tarfile.BLOCKSIZE + len(data)
                if size > MAX_RECORD_BYTES:
                    raise DataError(f"{self.file.path}: {key} {TOO_LARGE}. Remove it.")
            yield number, record, size

    def _members(self, file: io.BufferedReader) -> Iterator[tuple[str, str, bytes]]:
        try:
            with tarfile.open(fileobj=file, mode="r|", tarinfo=_Member) as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    folder, _, name = member.name.rpartition("/")
                    stem, _, ending = name.partition(".")
                    if member.isdir() or not stem:  # macOS adds hidden files.
                        continue
                    if member.size > MAX_RECORD_BYTES or not member.isfile():
                        problem = TOO_LARGE if member.isfile() else "is a link"
                        raise DataError(f"{self.file.path}: {member.name} {problem}. Make the archive without it.")
                    yield f"{folder}/{stem}".lstrip("/"), ending.lower(), archive.extractfile(member).read()  # type: ignore[union-attr]
                while rest := archive.fileobj.read(_BUFFER_BYTES):  # type: ignore[union-attr]
                    if rest.strip(b"\0"):
                        raise tarfile.TarError("more follows the mark of its end")
        except tarfile.TarError as error:
            raise DataError(
                f"{self.file.path} is truncated, damaged or not a tar file ({error}). Copy it again."
            ) from None

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord]:
        return list(map(_decode, batch.stored))


def _decode(stored: dict[str, Json]) -> Record | BadRecord:
    """Each ending is a column. So is each key of its `json`, with `text` for its `txt`, and `image` for its images."""
    record = dict(stored)
    for name in stored.keys() & {"txt", "text", "cls"}:
        record[name] = text_or_bytes(stored[name].removeprefix(b"\xef\xbb\xbf"))
    with contextlib.suppress(KeyError, ValueError):
        record["cls"] = int(record["cls"])
    try:
        record |= {"json": json.loads(stored["json"])} if "json" in stored else {}
    except (ValueError, RecursionError):
        return BadRecord("has a .json file that is not JSON")
    names = {"text": record["txt"]} if "txt" in record else {}
    if images := [data for ending, data in stored.items() if ending.rpartition(".")[2] in _IMAGES]:
        names["image"] = images if images[1:] else images[0]
    return (record["json"] if isinstance(record.get("json"), dict) else {}) | names | record
