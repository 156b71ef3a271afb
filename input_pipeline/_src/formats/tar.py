"""WebDataset: a tar file in which neighbours with one name, up to its first dot, are one record."""

import codecs
import contextlib
import io
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from ..base import DataError, Json
from ..storage import Inflater
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, Block, DataFile, WantedColumns, text_or_bytes
from .framed import in_blocks, share_of_load
from .records import BadRecord, Record, RecordBatch

_IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff")
# These are a sample's `image` only if it has none of the above. Then one that cannot be decoded is
# refused, and not taken for no image.
_RARER_IMAGES = ("avif", "jfif", "jpe", "heic", "heif", "jxl", "jp2", "ppm", "pgm", "pbm", "svg")
_BUFFER_BYTES = 1 << 20
_TAIL_BYTES = 2 << 20
_SORT_IT = "Make the archive again with `tar --sort=name`."


class _Header(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Header":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.TarError(error) from None


class _Member(NamedTuple):
    key: str  # its path, up to the first dot of its name
    ending: str
    data: bytes


class _Sample(NamedTuple):
    key: str
    files: dict[str, bytes]  # by ending
    size: int


class Tar(DataFile):
    endings = (".tar",)
    option_names = ("compression",)
    omits_nulls = True

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        inflater = self._inflater()
        stored = share_of_load(inflater, self.file)
        blocks = in_blocks(
            self._records(inflater), block_bytes, stored, self.file.data_bytes, 4 * _BUFFER_BYTES
        )
        return itertools.islice(blocks, skip, None)

    def _records(self, inflater: Inflater) -> Iterator[tuple[int, object, int]]:
        for number, sample in enumerate(self._samples(inflater)):
            if number == 0 and self._may_be_sorted_by_ending(sample):
                for _ in self._samples(
                    self._inflater()
                ):  # This raises before any fragment is delivered.
                    pass
            yield number, {"__key__": sample.key, **sample.files}, sample.size

    def _may_be_sorted_by_ending(self, first: _Sample) -> bool:
        """Whether the archive starts with lone files of one kind, and ends with files of another.

        `tar cf a.tar *.txt *.jpg` writes such an archive. Its first fragments would pass for whole
        samples until the second kind is reached.
        """
        if len(first.files) > 1:
            return False
        if (
            self.file.compression
        ):  # Its end cannot be read alone, so only a small one is looked through.
            return self.file.size <= _TAIL_BYTES
        start = max(self.file.size - _TAIL_BYTES, 0) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        tail = self._read(start, self.file.size)
        for at in range(0, len(tail), tarfile.BLOCKSIZE):
            with contextlib.suppress(tarfile.HeaderError):  # Most blocks hold data.
                header = tarfile.TarInfo.frombuf(
                    tail[at : at + tarfile.BLOCKSIZE], "utf-8", "replace"
                )
                key, ending = _split_name(header.name)
                if header.isfile() and key and ending not in first.files:
                    return True
        return False

    def _samples(self, inflater: Inflater) -> Iterator[_Sample]:
        """Joins neighbours with one key, and refuses an archive in which a sample's files lie apart."""
        path = self.file.path
        earlier_endings: dict[
            int, tuple[str, ...]
        ] = {}  # by the hash of a key, which takes less room
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        for key, members in itertools.groupby(
            self._members(inflater), key=lambda member: member.key
        ):
            files: dict[str, bytes] = {}
            size = 0
            for member in members:
                if member.ending in files:
                    raise DataError(
                        f"{path} holds {key}.{member.ending} twice. Make the archive with only one."
                    )
                files[member.ending] = member.data
                size += tarfile.BLOCKSIZE + len(member.data)
                if size > MAX_RECORD_BYTES:
                    raise DataError(f"{path}: {key} {TOO_LARGE}. Remove it.")
            # A key that comes again with the same kinds of files is another sample.
            earlier = earlier_endings.get(hash(key))
            if earlier and files.keys().isdisjoint(earlier):
                raise DataError(
                    f"{path}: {key}.{earlier[0]} and {key}.{next(iter(files))} are one sample, "
                    f"but are not neighbours. {_SORT_IT}"
                )
            endings = tuple(files)
            earlier_endings[hash(key)] = shared.setdefault(endings, endings)
            yield _Sample(key, files, size)

    def _members(self, inflater: Inflater) -> Iterator[_Member]:
        file = io.BufferedReader(inflater, _BUFFER_BYTES)
        try:
            with tarfile.open(fileobj=file, mode="r|", tarinfo=_Header) as archive:
                for header in iter(archive.next, None):
                    archive.members.clear()  # type: ignore[attr-defined]
                    key, ending = _split_name(header.name)
                    if header.isdir() or not key:
                        continue
                    if header.size > MAX_RECORD_BYTES or not header.isfile():
                        problem = TOO_LARGE if header.isfile() else "is a link"
                        raise DataError(
                            f"{self.file.path}: {header.name} {problem}. Make the archive without it."
                        )
                    yield _Member(key, ending, archive.extractfile(header).read())  # type: ignore[union-attr]
                for rest in iter(lambda: archive.fileobj.read(_BUFFER_BYTES), b""):  # type: ignore[union-attr]
                    if rest.strip(b"\0"):
                        raise tarfile.TarError("more follows the mark of its end")
        except tarfile.TarError as error:
            raise DataError(
                f"{self.file.path} is truncated, damaged or not a tar file ({error}). Copy it again."
            ) from None

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Record | BadRecord]:
        return list(map(_decode, batch.stored))


def _split_name(path: str) -> tuple[str, str]:
    """A member's key and its ending. A hidden file, such as macOS adds, has the key ""."""
    folder, _, name = path.rpartition("/")
    stem, _, ending = name.partition(".")
    if not stem:
        return "", ""
    return f"{folder}/{stem}".lstrip("/"), ending.lower()


def _decode(stored: dict[str, Json]) -> Record | BadRecord:
    """Makes a column of each ending and of each key of the `json`, and adds `text` and `image`."""
    record = dict(stored)
    for name in stored.keys() & {"txt", "text", "cls"}:
        record[name] = text_or_bytes(stored[name].removeprefix(codecs.BOM_UTF8))
    with contextlib.suppress(KeyError, ValueError):
        record["cls"] = int(record["cls"])

    added = {}
    if "json" in stored:
        try:
            record["json"] = json.loads(stored["json"])
        except (ValueError, RecursionError):
            return BadRecord("has a .json file that is not JSON")
        if isinstance(record["json"], dict):
            added.update(record["json"])
    if "txt" in record:
        added["text"] = record["txt"]
    images = _files_of_kind(stored, _IMAGES) or _files_of_kind(stored, _RARER_IMAGES)
    if images:
        added["image"] = images if len(images) > 1 else images[0]
    return added | record


def _files_of_kind(stored: dict[str, Json], kinds: tuple[str, ...]) -> list[bytes]:
    return [data for ending, data in stored.items() if ending.rpartition(".")[2] in kinds]
