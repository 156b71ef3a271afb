"""Gives an index to a file that can be read only from its start, by copying its records to disk.

The copy holds the blocks that the format's `scan` gives, each pickled. So the format decodes them
as ever, and they keep their numbers in the file. The pickle of an `_Index` follows them, and then
eight bytes that say where that starts.

A copy is only a cache. Any process makes it again if it is missing or damaged.
"""

import contextlib
import errno
import importlib.metadata
import os
import pickle
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c
import numpy as np

from ..base import DataError, Ragged, Texts, log, offsets_of, order, redact
from ..storage import scratch
from .data_file import Block, DataFile, FileInfo, IndexedFile, ReadOptions, RecordPlace
from .records import RecordBatch, slice_column
from .subsets import WHOLE, Ranges

WAYS_AROUND = (
    "Convert it with `input-pipeline prepare`, or set data_shuffle=stream if its records are "
    "shuffled already."
)
_PART_BYTES = 128 << 10  # once inflated
_BYTES_PER_ID = 4
_POSITION_BYTES = 8
_CHECK_ROOM_EVERY_BYTES = 256 << 20
_TELL_EVERY_S = 10


class _Index(NamedTuple):
    """Finds the parts of a copy. The first two arrays have an entry for its end too."""

    first_records: np.ndarray
    offsets: np.ndarray
    checksums: list[int]
    inflated_bytes: int
    has_blanks: bool
    begun_at: float  # the time at which the file was read


class _Damaged(Exception):
    """The copy is not as it was written, or may be older than the file."""


def open_file(file_class: type[DataFile], file: FileInfo, options: ReadOptions) -> DataFile:
    """Opens a file of a listing, or its copy if it is unpacked."""
    if file.packed:
        return UnpackedFile(file, options, file_class)
    return file_class(file, options)


class UnpackedFile(IndexedFile):
    """The copy of `file.packed`. It has all the records of the file's slice, held out or not."""

    def __init__(self, file: FileInfo, options: ReadOptions, file_class: type[DataFile]) -> None:
        super().__init__(file, options)
        assert file.packed
        whole_slice = file.packed
        if whole_slice.subset:
            subset = whole_slice.subset._replace(holdout=0, is_held_out=False)
            is_whole_file = subset.stop - subset.start == WHOLE
            whole_slice = whole_slice._replace(subset=None if is_whole_file else subset)
        # Filters may change at a resume, so the copy must not pass over what they drop.
        self._original = file_class(whole_slice, options._replace(filters=()))

    @property
    def inflated_bytes(self) -> int:
        return self.index.inflated_bytes

    @property
    def has_blanks(self) -> bool:
        return self.index.has_blanks

    def count(self) -> int:
        return int(self.index.first_records[-1])

    def count_kept(self) -> int:
        return sum(stop - start for start, stop in self._own_ranges())

    def head(self) -> str:
        return self._original.head()

    def where(self, number: int) -> str:
        return self._original.where(number)

    def origin(self, number: int) -> RecordPlace:
        return self._original.origin(number)

    def _own_ranges(self) -> Ranges:
        subset = self.file.subset
        if subset:  # The copy has only the slice.
            subset = subset._replace(start=0, stop=WHOLE)
        return self._ranges_of(subset, self.count())

    def _block(self, start: int, stop: int) -> Block:
        try:
            return self._load(start, stop)
        except FileNotFoundError:
            pass
        except _Damaged:
            self._path().unlink(missing_ok=True)
        self._index = self._open()
        return self._load(start, stop)

    def _load(self, start: int, stop: int) -> Block:
        """Reads some records from the copy."""
        index: _Index = self.index
        first_part = int(index.first_records.searchsorted(start, "right")) - 1
        stop_part = int(index.first_records.searchsorted(stop, "left"))
        batches = []
        with self.options.storage.metrics.stage("read"), open(self._path(), "rb") as file:
            file.seek(index.offsets[first_part])
            for part in range(first_part, stop_part):
                pickled = file.read(index.offsets[part + 1] - index.offsets[part])
                if google_crc32c.value(pickled) != index.checksums[part]:
                    raise _Damaged
                batches.append(pickle.loads(pickled))
        batch = RecordBatch.concatenate(batches)
        low = start - int(index.first_records[first_part])
        high = low + stop - start
        columns = {name: slice_column(each, low, high) for name, each in batch.columns.items()}
        return Block(numbers=batch.origins[low:high, 1], columns=columns)

    def _path(self) -> Path:
        """Names the copy by all that decides its content."""
        original = self._original
        file = original.file
        name = order.fingerprint(
            _VERSION,
            type(original).__name__,
            [file.path, file.size, self.file.version, file.file_options],
            [file.subset and file.subset[:2], file.sliced and [file.first, file.records]],
            original.has_schema and self.options.columns,  # The others keep whole records.
        )
        return scratch.scratch_folder(self.options.storage.scratch_dir) / f"{name}.records"

    def _open(self) -> _Index:
        """Returns the copy's index, and first makes the copy if there is none."""
        path = self._path()
        with contextlib.suppress(FileNotFoundError, _Damaged):
            return self._fresh_index(path)
        try:
            # Waiting for another process counts as a read, so that a worker is not taken for hung.
            with self.options.storage.metrics.reading(self.file.path), scratch.writing_alone(path):
                with contextlib.suppress(FileNotFoundError, _Damaged):
                    return self._fresh_index(path)
                scratch.remove_unused_copies(path.parent)
                return self._write_copy(path)
        except OSError as error:
            raise DataError(
                redact(
                    f"Cannot unpack {self.file.path} into {path.parent}: {error.strerror}. Set "
                    f"data_scratch_dir to a disk with more room. {WAYS_AROUND}"
                )
            ) from error

    def _fresh_index(self, path: Path) -> _Index:
        index = _read_index(path)
        if index.begun_at < self.file.copied_since:
            raise _Damaged
        return index

    def _write_copy(self, path: Path) -> _Index:
        """The draft has a fixed name, so one that a killed run has left is written over."""
        draft = path.with_suffix(".draft")
        try:
            with open(draft, "wb") as file:
                index = self._write_parts(file, path.parent)
                pickled = pickle.dumps(tuple(index))
                file.write(google_crc32c.Checksum(pickled).digest() + pickled)
                file.write(int(index.offsets[-1]).to_bytes(_POSITION_BYTES))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return index

    def _write_parts(self, file: BinaryIO, folder: Path) -> _Index:
        begun_at = max(time.time(), self.file.copied_since)  # Another host's clock may be ahead.
        counts = []
        sizes = []
        checksums = []
        inflated_bytes = 0
        has_blanks = False
        room_checked_at = 0
        for block in self._scanned_blocks():
            batch = RecordBatch.of_file(0, block.numbers, block.columns).compact()
            pickled = pickle.dumps(batch, protocol=5)
            file.write(pickled)
            counts.append(len(batch))
            sizes.append(len(pickled))
            checksums.append(google_crc32c.value(pickled))
            inflated_bytes += self._inflated_bytes_of(block.size, batch)
            blanks = self._original.blanks(block)
            has_blanks = has_blanks or (blanks is not None and bool(blanks.any()))
            if file.tell() > room_checked_at + _CHECK_ROOM_EVERY_BYTES:
                room_checked_at = file.tell()
                if scratch.is_nearly_full(folder):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return _Index(
            first_records=offsets_of(np.array(counts, np.int64)),
            offsets=offsets_of(np.array(sizes, np.int64)),
            checksums=checksums,
            inflated_bytes=inflated_bytes,
            has_blanks=has_blanks,
            begun_at=begun_at,
        )

    def _scanned_blocks(self) -> Iterator[Block]:
        """Yields the original's blocks, and tells of the progress if that takes long."""
        storage = self.options.storage
        original = type(self._original)(self._original.file, self._original.options)
        original.read_ahead()
        span = 0
        told_at = time.monotonic()
        for block in original.scan_subset(0, 1, _PART_BYTES, None, 0):
            if storage.closed.is_set():
                raise DataError("The iterator was closed.")
            if len(block.numbers):
                yield block
            span += block.span
            if time.monotonic() > told_at + _TELL_EVERY_S:
                told_at = time.monotonic()
                percent = min(99, 100 * span // original.file.data_bytes)
                log.warning("Unpacking %s, to shuffle it: %d%%", redact(self.file.path), percent)

    def _inflated_bytes_of(self, stored_size: int, batch: RecordBatch) -> int:
        """A column with a dictionary may be far larger than its file says."""
        names = self.options.columns.names or batch.columns
        columns = [batch.columns.get(name) for name in names if name]
        texts = sum(len(each.values) for each in columns if isinstance(each, Texts))
        ids = sum(len(each.values) for each in columns if type(each) is Ragged)
        return max(stored_size, texts + _BYTES_PER_ID * ids)


def _read_index(path: Path) -> _Index:
    """Reads a copy's index, and marks the copy as in use."""
    os.utime(path)
    with open(path, "rb") as file:
        end = file.seek(0, os.SEEK_END) - _POSITION_BYTES
        file.seek(max(end, 0))
        start = int.from_bytes(file.read())
        if start > end:
            raise _Damaged
        file.seek(start)
        checksum = file.read(4)
        pickled = file.read(max(end - file.tell(), 0))
    if not pickled or google_crc32c.Checksum(pickled).digest() != checksum:
        raise _Damaged
    return _Index(*pickle.loads(pickled))


_VERSION = importlib.metadata.version("input-pipeline")  # Another may cut or pickle in other ways.
