"""Cuts a source's files into slices, and deals the slices to the bundles of each epoch.

It needs only the files' sizes, so every host works out the same layout without reading.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import Shuffle
from ..formats import FORMATS
from .listing import Listing

_COMPRESSED_BYTES_PER_TOKEN = 2
INFLATED_BYTES_PER_TOKEN = 4
_MANY_SOURCES = 100


@dataclass(frozen=True)
class LayoutSizes:
    """The sizes that shape the stream. A state saves its own, so that these defaults may change."""

    block_tokens: int = 1 << 16
    window_blocks: int = 6  # the fewest blocks in a window, and the number of slices in a bundle
    window_rows: int = 192  # at least, up to `window_tokens`
    window_tokens: int = 1 << 22
    slices: int = 4096  # at most, unless they would be larger than `slice_bytes`
    slice_bytes: int = 64 << 20
    strata: int = 48  # equal parts of the source, which the open bundles cover evenly
    sequential_streams: int = 4  # slices in a bundle of sequential files
    buffer_windows: int = 24  # in the shuffle buffers of a sequential source
    least_buffer_windows: int = 3  # in the shuffle buffer of each bundle
    open_bundles: int = 16  # at least; large batches get one for every four rows
    # The first window of an epoch of indexed files is so many times smaller than the others.
    first_window_divisor: int = 1

    def for_mixture(self, sources: int) -> "LayoutSizes":
        """Returns the sizes for a mixture of so many sources.

        The first batch of a large mixture needs a window for nearly every row. So those windows
        and their shuffle buffers are made small.
        """
        if sources <= _MANY_SOURCES:
            return self
        return dataclasses.replace(self, first_window_divisor=6, least_buffer_windows=1)

    @property
    def least_rows(self) -> int:
        """The fewest rows that a window should have. With fewer, its last row wastes too much."""
        return self.window_rows // 6


class FileSlice(NamedTuple):
    """One of `parts` near-equal runs of consecutive blocks in a file."""

    file: int
    part: int
    parts: int


class Layout:
    """How the files of a listing make bundles and windows.

    A file is cut into blocks, and consecutive blocks make a slice. A bundle is a few slices from
    all over the source, and gives one window after another.

    Attributes:
      sequential: Whether any file can be read only from its start.
      records: How many the source has, or 0 if they are not counted.
      span: The size of an epoch, in the unit in which windows tell their progress. That is
        records under a global shuffle, and otherwise bytes.
      blocks: How many blocks each file has.
      bundles: How many an epoch has.
      bundle_windows: How many windows a bundle gives, on average.
      buffer_windows: How many windows a sequential bundle reads and shuffles together.
    """

    def __init__(
        self, listing: Listing, row_length: int, shuffle: Shuffle, sizes: LayoutSizes
    ) -> None:
        self.listing = listing
        self.row_length = row_length
        self.shuffle = shuffle
        self.sizes = sizes
        self.sequential = any(file.sequential_parts for file in listing.files)

        record_counts = listing.record_counts(row_length)
        self.first_records = np.cumsum([0, *record_counts])
        self.records = 0
        if min(record_counts) >= 0:
            self.records = sum(record_counts)

        wanted_tokens = min(sizes.window_rows * row_length, sizes.window_tokens)
        self.window_blocks = max(sizes.window_blocks, wanted_tokens // sizes.block_tokens)
        self.window_rows = max(1, self.window_blocks * sizes.block_tokens // row_length)
        self.inflated_block_bytes = INFLATED_BYTES_PER_TOKEN * sizes.block_tokens
        block_bytes = sizes.block_tokens * self._stored_bytes_per_token()
        self.window_bytes = self.window_blocks * block_bytes

        file_bytes = np.array([file.data_bytes for file in listing.files], np.int64)
        self.data_bytes = int(file_bytes.sum())
        self.span = self.data_bytes
        if shuffle == "global":
            self.span = self.records
        self.blocks = np.maximum(1, _divide_to_nearest(file_bytes, block_bytes))

        self._slices_per_file = self._count_slices(file_bytes)
        self._slice_ends = np.cumsum(self._slices_per_file)
        self.slices = int(self._slice_ends[-1])

        windows = max(1, self.data_bytes // self.window_bytes)
        self.bundles = min(windows, self._most_bundles())
        self.bundle_windows = max(1, round(windows / self.bundles))
        self.buffer_windows = 1
        if shuffle:
            self.buffer_windows = max(
                sizes.least_buffer_windows, sizes.buffer_windows // self.bundles
            )

    def slices_of(self, bundle: int, epoch_seed: int) -> list[FileSlice]:
        """Returns a bundle's slices. Consecutive bundles together cover the source evenly."""
        start = self.slices * bundle // self.bundles
        stop = self.slices * (bundle + 1) // self.bundles
        if self.shuffle:
            numbers = _slice_order(self.slices, self.sizes.strata, epoch_seed)[start:stop]
        else:
            numbers = np.arange(start, stop)
        files = np.searchsorted(self._slice_ends, numbers, side="right")
        parts = self._slices_per_file[files]
        first_of_file = self._slice_ends[files] - parts
        part = numbers - first_of_file
        return list(map(FileSlice, files.tolist(), part.tolist(), parts.tolist()))

    def slices_in(self, file: int) -> int:
        return int(self._slices_per_file[file])

    def bundle_of(self, file_slice: FileSlice, epoch_seed: int) -> int:
        """Returns the bundle that has a slice in an epoch."""
        number = int(self._slice_ends[file_slice.file]) - file_slice.parts + file_slice.part
        place = number
        if self.shuffle:
            numbers = _slice_order(self.slices, self.sizes.strata, epoch_seed)
            place = np.flatnonzero(numbers == number).item()
        return order.part_of(place, self.slices, self.bundles)

    def blocks_of(self, file_slice: FileSlice) -> range:
        """Returns the numbers of a slice's blocks in its file."""
        blocks = int(self.blocks[file_slice.file])
        start = blocks * file_slice.part // file_slice.parts
        stop = blocks * (file_slice.part + 1) // file_slice.parts
        return range(start, stop)

    def _stored_bytes_per_token(self) -> int:
        is_compressed = self.sequential and not any(file.sliced for file in self.listing.files)
        if is_compressed:
            return _COMPRESSED_BYTES_PER_TOKEN
        return FORMATS[self.listing.format].bytes_per_token

    def _count_slices(self, file_bytes: np.ndarray) -> np.ndarray:
        """For each file. There are no more than the places at which it can be entered."""
        sequential_parts = np.array([file.sequential_parts for file in self.listing.files])
        entries = np.where(sequential_parts, sequential_parts, self.blocks)
        wanted = _divide_to_nearest(file_bytes, max(self._slice_bytes(), 1))
        return np.clip(wanted, 1, entries)

    def _slice_bytes(self) -> int:
        sizes = self.sizes
        if self.shuffle is None:
            return self.window_bytes
        if self.sequential:
            wanted = min(self.data_bytes // (sizes.slices // 16), 4 * sizes.slice_bytes)
            return max(self.window_bytes // 2, wanted)
        # Opening a file costs as much as a block, so a file is not cut finer than mixing needs.
        quarter_of_a_file = self.data_bytes // len(self.listing.files) // 4
        coarsest_that_mixes = min(quarter_of_a_file, self.data_bytes // 512)
        return min(max(self.data_bytes // sizes.slices, coarsest_that_mixes), sizes.slice_bytes)

    def _most_bundles(self) -> int:
        if self.shuffle == "global":
            return self.records
        if self.shuffle is None:
            return self.slices
        if self.sequential:
            enough_to_open = min(self.slices, self.sizes.open_bundles)
            return max(self.slices // self.sizes.sequential_streams, enough_to_open)
        return max(1, self.slices // self.sizes.window_blocks)


def _divide_to_nearest(numbers: np.ndarray, divisor: int) -> np.ndarray:
    return (numbers + divisor // 2) // divisor


@functools.lru_cache(maxsize=256)
def _slice_order(slices: int, strata: int, epoch_seed: int) -> np.ndarray:
    return order.stratified(slices, strata, epoch_seed)
