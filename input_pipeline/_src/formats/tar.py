"""WebDataset: a tar file in which neighbours with one name, up to its first dot, are one record."""

import codecs
import contextlib
import io
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..base import DataError, Json
from ..storage import Inflater
from .data_file import Block, DataFile, WantedColumns
from .framed import SizedRecord, in_blocks, span_function
from .records import (
    BINARY_TOO_LARGE,
    MAX_BINARY_RECORD_BYTES,
    BadRecord,
    RecordBatch,
    Row,
    text_or_bytes,
)

_IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff")
# These are a sample's `image` only if it has none of the above. Then one that cannot be decoded is
# refused, and not taken for no image.
_RARER_IMAGES = ("avif", "jfif", "jpe", "heic", "heif", "jxl", "jp2", "ppm", "pgm", "pbm", "svg")
_BUFFER_BYTES = 1 << 20
_TAIL_BYTES = 2 << 20
_SORT_IT = "Make the archive again with `tar --sort=name`."


class _Header(tarfile.TarInfo):
    """A header that raises if it is damaged or missing. `tarfile` would take that for the end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Header":
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.TarError(error) from None


class _Name(NamedTuple):
    """The two parts of a path in an archive."""

    key: str  # up to the first dot of its last part; "" for a hidden file, such as macOS adds
    ending: str


class _Member(NamedTuple):
    """One file of an archive."""

    key: str
    ending: str
    data: bytes


class _Sample(NamedTuple):
    """The files that make one record."""

    key: str
    files: dict[str, bytes]  # by ending
    size: int


class Tar(DataFile):
    """An archive of samples, which is read from its start."""

    endings = (".tar",)
    option_names = ("compression",)
    omits_nulls = True

    def scan(
        self, part: int, parts: int, block_bytes: int, seed: int | None, skip: int
    ) -> Iterator[Block]:
        inflater = self._inflater()
        blocks = in_blocks(
            self._records(inflater),
            block_bytes,
            span_up_to=span_function(inflater, self.file),
            data_bytes=self.file.data_bytes,
            held=4 * _BUFFER_BYTES,
        )
        return itertools.islice(blocks, skip, None)

    def _records(self, inflater: Inflater) -> Iterator[SizedRecord]:
        for number, sample in enumerate(self._samples(inflater)):
            if number == 0 and self._may_be_sorted_by_ending(sample):
                self._check_whole_archive()
            item = {"__key__": sample.key, **sample.files}
            yield SizedRecord(number=number, item=item, size=sample.size)

    def _check_whole_archive(self) -> None:
        """Reads all the samples, so that a fault is raised before any fragment is delivered."""
        for _ in self._samples(self._inflater()):
            pass

    def _may_be_sorted_by_ending(self, first: _Sample) -> bool:
        """Tells whether the archive starts with lone files of one kind, and ends with another.

        `tar cf a.tar *.txt *.jpg` writes such an archive. Its first fragments would pass for whole
        samples until the second kind is reached.
        """
        if len(first.files) > 1:
            return False
        if self.file.compression:  # Its end cannot be read alone, so only a small one is checked.
            return self.file.size <= _TAIL_BYTES
        start = max(self.file.size - _TAIL_BYTES, 0) // tarfile.BLOCKSIZE * tarfile.BLOCKSIZE
        tail = self._read(start, self.file.size)
        for at in range(0, len(tail), tarfile.BLOCKSIZE):
            with contextlib.suppress(tarfile.HeaderError):  # Most blocks hold data.
                block = tail[at : at + tarfile.BLOCKSIZE]
                header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
                name = _split_name(header.name)
                if header.isfile() and name.key and name.ending not in first.files:
                    return True
        return False

    def _samples(self, inflater: Inflater) -> Iterator[_Sample]:
        """Joins neighbours with one key, and refuses a sample whose files lie apart."""
        # To save memory, keys are held as hashes, and equal tuples of endings are held once.
        endings_by_key: dict[int, tuple[str, ...]] = {}
        distinct_endings: dict[tuple[str, ...], tuple[str, ...]] = {}
        for key, members in itertools.groupby(self._members(inflater), lambda each: each.key):
            sample = self._sample_of(key, members)
            endings = tuple(sample.files)
            # A key that comes again with the same kinds of files is another sample.
            earlier = endings_by_key.get(hash(key))
            if earlier and set(endings).isdisjoint(earlier):
                raise DataError(
                    f"{self.file.path}: {key}.{earlier[0]} and {key}.{endings[0]} are one sample, "
                    f"but are not neighbours. {_SORT_IT}"
                )
            endings_by_key[hash(key)] = distinct_endings.setdefault(endings, endings)
            yield sample

    def _sample_of(self, key: str, members: Iterator[_Member]) -> _Sample:
        path = self.file.path
        files: dict[str, bytes] = {}
        size = 0
        for member in members:
            if member.ending in files:
                raise DataError(
                    f"{path} holds {key}.{member.ending} twice. Make the archive with only one."
                )
            files[member.ending] = member.data
            size += tarfile.BLOCKSIZE + len(member.data)
            if size > MAX_BINARY_RECORD_BYTES:
                raise DataError(f"{path}: {key} {BINARY_TOO_LARGE}. Remove it.")
        return _Sample(key=key, files=files, size=size)

    def _members(self, inflater: Inflater) -> Iterator[_Member]:
        """Yields the files of the archive, without folders and hidden files."""
        file = io.BufferedReader(inflater, _BUFFER_BYTES)
        archive: Any
        try:
            with tarfile.open(fileobj=file, mode="r|", tarinfo=_Header) as archive:
                for header in iter(archive.next, None):
                    archive.members.clear()  # It would keep every header.
                    name = _split_name(header.name)
                    if header.isdir() or not name.key:
                        continue
                    self._check_member(header)
                    data = archive.extractfile(header).read()
                    yield _Member(key=name.key, ending=name.ending, data=data)
                for rest in iter(lambda: archive.fileobj.read(_BUFFER_BYTES), b""):
                    if rest.strip(b"\0"):
                        raise tarfile.TarError("more follows the mark of its end")
        except tarfile.TarError as error:
            raise DataError(
                f"{self.file.path} is truncated, damaged or not a tar file ({error}). "
                "Copy it again."
            ) from None

    def _check_member(self, header: tarfile.TarInfo) -> None:
        if not header.isfile():
            problem = "is a link"
        elif header.size > MAX_BINARY_RECORD_BYTES:
            problem = BINARY_TOO_LARGE
        else:
            return
        raise DataError(f"{self.file.path}: {header.name} {problem}. Make the archive without it.")

    @classmethod
    def decode(cls, batch: RecordBatch, wanted: WantedColumns) -> list[Row]:
        return list(map(_decode, batch.stored))


def _split_name(path: str) -> _Name:
    """Splits a member's path.

    >>> _split_name("a/07.Left.JPG")
    _Name(key='a/07', ending='left.jpg')
    """
    folder, _, name = path.rpartition("/")
    stem, _, ending = name.partition(".")
    if not stem:
        return _Name(key="", ending="")
    return _Name(key=f"{folder}/{stem}".lstrip("/"), ending=ending.lower())


def _decode(stored: dict[str, Json]) -> Row:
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
    if len(images) == 1:
        added["image"] = images[0]
    elif images:
        added["image"] = images
    return added | record


def _files_of_kind(stored: dict[str, Json], kinds: tuple[str, ...]) -> list[bytes]:
    return [data for ending, data in stored.items() if ending.rpartition(".")[2] in kinds]
