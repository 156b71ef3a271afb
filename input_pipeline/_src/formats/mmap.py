"""Megatron's indexed data sets: token ids in `x.bin`, and where each sequence is in `x.idx`.

After its header, an index has three arrays: each sequence's length in ids (int32), each sequence's
offset in bytes (int64), and the first sequence of each document (int64).
"""

import io
import shutil
import struct
from typing import BinaryIO, ClassVar, NamedTuple

import numpy as np

from ..base import DataError, Ragged, offsets_of
from ..storage import Storage, find_files, is_remote, refuse_compressed, refuse_lfs_pointer
from .data_file import TokenFile
from .records import BINARY_TOO_LARGE, MAX_BINARY_RECORD_BYTES, BadRecord, Column

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# The magic, the version, the type of the ids, and the counts of sequences and document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_PAGE_BYTES = 256 << 10
_WRITTEN_TOGETHER = 1 << 16  # entries of an index
EMPTY_INDEX_BYTES = _HEADER.size + 8


def index_path(path: str) -> str:
    """Returns the path of the index that goes with a `.bin` file."""
    if path.endswith(".BIN"):
        return path[:-4] + ".IDX"
    return path[:-4] + ".idx"


def make_index(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    """Makes the `.idx` file for documents of one sequence each."""
    file = io.BytesIO()
    write_index(file, io.BytesIO(lengths.astype("<i4").tobytes()), dtype)
    return file.getvalue()


def write_index(file: BinaryIO, lengths: BinaryIO, dtype: np.dtype) -> None:
    """Writes the `.idx` file for documents of one sequence each, in little memory.

    `lengths` holds each document's number of ids as an int32, and nothing else.
    """
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == dtype)
    documents = lengths.seek(0, io.SEEK_END) // 4
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, documents, documents + 1))

    lengths.seek(0)
    shutil.copyfileobj(lengths, file)

    lengths.seek(0)
    ids_before = 0
    for _ in range(0, documents, _WRITTEN_TOGETHER):
        some_lengths = np.frombuffer(lengths.read(4 * _WRITTEN_TOGETHER), "<i4")
        offsets = ids_before + offsets_of(some_lengths)
        file.write((offsets[:-1] * dtype.itemsize).astype("<i8").tobytes())
        ids_before = int(offsets[-1])

    for start in range(0, documents + 1, _WRITTEN_TOGETHER):
        stop = min(start + _WRITTEN_TOGETHER, documents + 1)
        file.write(np.arange(start, stop, dtype="<i8").tobytes())


class _IndexFile(NamedTuple):
    """The bytes of an index. It may be gigabytes long, so it is never held."""

    storage: Storage
    path: str
    size: int

    def read(self, start: int, stop: int) -> bytes:
        """Reads a range. The kernel caches a local file's pages, and we cache a remote one's."""
        if not is_remote(self.path):
            return self.storage.read(self.path, start, min(stop, self.size))
        page_starts = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        return b"".join(self._page(at)[max(start - at, 0) : stop - at] for at in page_starts)

    def _page(self, start: int) -> bytes:
        stop = min(self.size, start + _PAGE_BYTES)
        [page] = self.storage.cached(
            (self.path, start), lambda: [self.storage.read(self.path, start, stop)]
        )
        return page


class _ByteRanges(NamedTuple):
    """Where some sequences are in the `.bin` file."""

    starts: np.ndarray
    stops: np.ndarray


class _Index(NamedTuple):
    """An index whose header has been read."""

    file: _IndexFile
    dtype: np.dtype
    sequences: int
    documents: int

    def byte_ranges(self, start: int, stop: int) -> _ByteRanges:
        """Reads where the sequences from `start` to `stop` are."""
        offsets = self._entries(4 * self.sequences, "<i8", start, stop)
        lengths = self._entries(0, "<i4", start, stop)
        return _ByteRanges(starts=offsets, stops=offsets + lengths * self.dtype.itemsize)

    def boundaries(self, start: int, stop: int) -> np.ndarray:
        """Reads the first sequence of each document from `start` up to and including `stop`."""
        return self._entries(12 * self.sequences, "<i8", start, stop + 1)

    def _entries(self, array_offset: int, dtype: str, start: int, stop: int) -> np.ndarray:
        base = _HEADER.size + array_offset
        width = np.dtype(dtype).itemsize
        data = self.file.read(base + start * width, base + stop * width)
        return np.frombuffer(data, dtype).astype(np.int64)


class Megatron(TokenFile):
    """A `.bin` file. A record is a sequence, or a document under `mmap_split_sentences`."""

    endings: ClassVar[tuple[str, ...]] = (".bin",)

    def _open(self) -> _Index:
        file = self._find_index()
        head = file.read(0, 256)
        magic, version, code, sequences, boundaries = _HEADER.unpack_from(head.ljust(_HEADER.size))
        if magic != _MAGIC or version != _VERSION or code not in _DTYPES:
            refuse_lfs_pointer(file.path, head)
            raise self._damaged("is not a Megatron index of integers")
        if file.size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise self._damaged("is truncated")
        index = _Index(
            file=file,
            dtype=np.dtype(_DTYPES[code]),
            sequences=sequences,
            documents=max(boundaries - 1, 0),
        )
        if not sequences:
            return index
        end = int(index.byte_ranges(sequences - 1, sequences).stops[0])
        if end != self.file.size:
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise self._damaged(
                f"covers {end:,} bytes, but its .bin file has {self.file.size:,}: one is truncated"
            )
        return index

    def _find_index(self) -> _IndexFile:
        path = index_path(self.file.path)
        sizes = list(find_files(self.options.storage, path).values())
        if not sizes:
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise DataError(
                f"{path} is missing. "
                "If the tokens have no index, set grain_file_type=npy and token_dtype."
            )
        return _IndexFile(storage=self.options.storage, path=path, size=sizes[0])

    def count(self) -> int:
        if self.options.token_files.mmap_split_sentences:
            return self.index.documents
        return self.index.sequences

    def records(self, start: int, stop: int) -> Column:
        edges = self.edges(start, stop)
        if np.diff(edges).max(initial=0) > MAX_BINARY_RECORD_BYTES:
            if stop - start == 1:
                return [BadRecord(BINARY_TOO_LARGE)]
            middle = (start + stop) // 2
            return [*self.records(start, middle), *self.records(middle, stop)]
        dtype = self.index.dtype
        ids = np.frombuffer(self._read(int(edges[0]), int(edges[-1])), dtype)
        return Ragged.cut(ids, (edges - edges[0]) // dtype.itemsize)

    def edges(self, start: int, stop: int) -> np.ndarray:
        """Returns the byte at which each of these records starts, and then where the last ends."""
        index: _Index = self.index
        boundaries = self._first_sequences(start, stop)
        first = int(boundaries[0])
        last = int(boundaries[-1])
        if first == last == index.sequences:
            return np.full(len(boundaries), self.file.size)
        if first == last:
            return np.full(len(boundaries), index.byte_ranges(first, first + 1).starts[0])
        # One sequence more, so that a gap at the seam between two blocks is seen too.
        ranges = index.byte_ranges(first, min(last + 1, index.sequences))
        edges = np.append(ranges.starts, ranges.stops[-1])
        is_inside = edges[0] >= 0 and edges[-1] <= self.file.size
        covers_the_start = first > 0 or edges[0] == 0
        has_no_gaps = (edges[1:] == ranges.stops).all()
        if not (is_inside and covers_the_start and has_no_gaps and _is_sorted(edges)):
            raise self._damaged(f"is damaged in sequences {first} to {last}")
        return edges[boundaries - first]

    def _first_sequences(self, start: int, stop: int) -> np.ndarray:
        """Returns the first sequence of each record from `start` up to and including `stop`."""
        if not self.options.token_files.mmap_split_sentences:
            return np.arange(start, stop + 1)
        index: _Index = self.index
        boundaries = index.boundaries(start, stop)
        is_inside = boundaries[0] >= 0 and boundaries[-1] <= index.sequences
        covers_the_start = start > 0 or boundaries[0] == 0
        covers_the_end = stop < index.documents or boundaries[-1] == index.sequences
        if not (is_inside and covers_the_start and covers_the_end and _is_sorted(boundaries)):
            raise self._damaged(f"is damaged in documents {start} to {stop}")
        return boundaries

    def _damaged(self, problem: str) -> DataError:
        return DataError(
            f"{index_path(self.file.path)} {problem}. Copy the .bin and the .idx file again."
        )


def _is_sorted(values: np.ndarray) -> bool:
    return bool((np.diff(values) >= 0).all())
