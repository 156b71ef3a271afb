"""Megatron's indexed data sets: token ids in `x.bin`, and where each sequence is in `x.idx`."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..base import DataError, Ragged, offsets_of
from ..storage import find_files, is_remote, refuse_compressed, refuse_lfs_pointer
from .data_file import MAX_RECORD_BYTES, TOO_LARGE, TokenFile
from .records import BadRecord, Column

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct(
    "<9sQBQQ"
)  # magic, version, type of the ids, sequences, document boundaries
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_PAGE_BYTES = 256 << 10
EMPTY_INDEX_BYTES = _HEADER.size + 8


def index_path(path: str) -> str:
    return path[:-4] + (".IDX" if path.endswith(".BIN") else ".idx")


def make_index(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    """The `.idx` file for documents of one sequence each."""
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == dtype)
    offsets = offsets_of(lengths)[:-1] * dtype.itemsize
    arrays = (
        lengths.astype("<i4"),
        offsets.astype("<i8"),
        np.arange(len(lengths) + 1, dtype="<i8"),
    )
    return _HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1) + b"".join(
        a.tobytes() for a in arrays
    )


class _Index(NamedTuple):
    dtype: np.dtype
    sequences: int
    documents: int
    read: Callable[[int, int], bytes]  # An index may be gigabytes long, so it is never held.

    def array(self, offset: int, dtype: str, start: int, stop: int) -> np.ndarray:
        low, high = (_HEADER.size + offset + i * np.dtype(dtype).itemsize for i in (start, stop))
        return np.frombuffer(self.read(low, high), dtype).astype(np.int64)

    def extents(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and the end byte of some sequences."""
        offsets = self.array(4 * self.sequences, "<i8", start, stop)
        return offsets, offsets + self.array(0, "<i4", start, stop) * self.dtype.itemsize


class Megatron(TokenFile):
    endings = (".bin",)

    def _damaged(self, problem: str) -> DataError:
        return DataError(
            f"{index_path(self.file.path)} {problem}. Copy the .bin and the .idx file again."
        )

    def _open(self) -> _Index:
        storage, path = self.options.storage, index_path(self.file.path)
        size = next(iter(find_files(storage, path).values()), None)
        if size is None:
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise DataError(
                f"{path} is missing. If the tokens have no index, set grain_file_type=npy and token_dtype."
            )

        def page(number: int) -> bytes:
            extent = number * _PAGE_BYTES, min(size, (number + 1) * _PAGE_BYTES)
            return storage.cached((path, number), lambda: [storage.read(path, *extent)])[0]

        def read(low: int, high: int) -> bytes:
            """The kernel keeps a local file's pages. Those of a remote one share the cache of all files."""
            if not is_remote(path):
                return storage.read(path, low, min(high, size))
            pages = range(low // _PAGE_BYTES, -(-high // _PAGE_BYTES))
            return b"".join(
                page(i)[max(low - i * _PAGE_BYTES, 0) : high - i * _PAGE_BYTES] for i in pages
            )

        head = read(0, 256)
        magic, version, code, sequences, boundaries = _HEADER.unpack_from(head.ljust(_HEADER.size))
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            refuse_lfs_pointer(path, head)
            raise self._damaged("is not a Megatron index of integers")
        if size < _HEADER.size + 12 * sequences + 8 * boundaries:
            raise self._damaged("is truncated")
        index = _Index(np.dtype(_DTYPES[code]), sequences, max(boundaries - 1, 0), read)
        if (
            sequences
            and (end := int(index.extents(sequences - 1, sequences)[1][0])) != self.file.size
        ):
            refuse_compressed(self.file.path, self._read(0, 16), may_be=False)
            raise self._damaged(
                f"covers {end:,} bytes, but its .bin file has {self.file.size:,}: one is truncated"
            )
        return index

    def count(self) -> int:
        return (
            self.index.documents
            if self.options.token_files.mmap_split_sentences
            else self.index.sequences
        )

    def edges(self, start: int, stop: int) -> np.ndarray:
        """The byte at which each of these records starts, and then that at which the last one ends."""
        index: _Index = self.index
        bounds = np.arange(start, stop + 1)
        if self.options.token_files.mmap_split_sentences:
            bounds = index.array(12 * index.sequences, "<i8", start, stop + 1)
            whole = (start > 0 or bounds[0] == 0) and (
                stop < index.documents or bounds[-1] == index.sequences
            )
            if (
                not whole
                or bounds[0] < 0
                or bounds[-1] > index.sequences
                or (np.diff(bounds) < 0).any()
            ):
                raise self._damaged(f"is damaged in documents {start} to {stop}")
        first, last = int(bounds[0]), int(bounds[-1])
        if first == last:
            return np.full(
                len(bounds),
                index.extents(first, first + 1)[0][0]
                if first < index.sequences
                else self.file.size,
            )
        # One sequence more, so that a gap at the seam between two blocks is seen too.
        offsets, ends = index.extents(first, min(last + 1, index.sequences))
        inside = offsets[0] >= 0 and ends[-1] <= self.file.size and (first > 0 or offsets[0] == 0)
        if not inside or (ends < offsets).any() or (offsets[1:] != ends[:-1]).any():
            raise self._damaged(f"is damaged in sequences {first} to {last}")
        return np.append(offsets, ends[-1])[bounds - first]

    def records(self, start: int, stop: int) -> Column:
        edges, index = self.edges(start, stop), self.index
        if np.diff(edges).max(initial=0) > MAX_RECORD_BYTES:
            if stop - start == 1:
                return [BadRecord(TOO_LARGE)]
            return [
                *self.records(start, (start + stop) // 2),
                *self.records((start + stop) // 2, stop),
            ]
        ids = np.frombuffer(self._read(int(edges[0]), int(edges[-1])), index.dtype)
        return Ragged.cut(ids, (edges - edges[0]) // index.dtype.itemsize)
