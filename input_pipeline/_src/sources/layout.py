"""Cuts a listing into slices, and deals them to the bundles of each epoch. It needs only the files' sizes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import Shuffle
from ..formats import FORMATS
from .listing import Listing


@dataclass(frozen=True)
class LayoutSizes:
    """The sizes that shape the stream. A saved state carries its own, so that these defaults may change."""

    block_tokens: int = 1 << 16
    window_blocks: int = 6  # the fewest blocks in a window, and the number of slices in a bundle
    window_rows: int = 192  # at least, up to `window_tokens`
    window_tokens: int = 1 << 22
    slices: int = 4096  # at most, unless they would be larger than `slice_bytes`
    slice_bytes: int = 64 << 20
    strata: int = 48
    sequential_streams: int = 4
    buffer_windows: int = 24  # shared by a sequential source's open bundles; each gets at least 3
    open_bundles: int = 16  # at least; large batches get one for every four rows

    @property
    def least_rows(self) -> int:
        """With fewer in a window, its last row wastes too much."""
        return self.window_rows // 6


class FileSlice(NamedTuple):
    file: int
    part: int
    parts: int


class SourceLayout:
    """A file is cut into slices of consecutive blocks. A bundle is some slices, and gives one window after another."""

    def __init__(
        self, listing: Listing, row_length: int, shuffle: Shuffle, layout_sizes: LayoutSizes
    ) -> None:
        files, g = listing.files, layout_sizes
        self.layout_sizes, self.shuffle = layout_sizes, shuffle
        self.sequential = any(file.sequential_parts for file in files)
        counts = listing.record_counts(row_length)
        self.records = sum(counts) if min(counts) >= 0 else 0
        rows_tokens = min(g.window_rows * row_length, g.window_tokens)
        self.window_blocks = max(g.window_blocks, rows_tokens // g.block_tokens)
        self.window_rows = max(1, self.window_blocks * g.block_tokens // row_length)
        self.inflated_block_bytes = 4 * g.block_tokens
        compressed = self.sequential and not any(file.sliced for file in files)
        block_bytes = g.block_tokens * (
            2 if compressed else FORMATS[listing.format].bytes_per_token
        )
        self.window_bytes = window_bytes = self.window_blocks * block_bytes

        loads = np.array([file.data_bytes for file in files], np.int64)
        parts = np.array([file.sequential_parts for file in files], np.int64)
        self.data_bytes = self.span = total = int(loads.sum())
        self.blocks = np.maximum(1, (loads + block_bytes // 2) // block_bytes)
        windows = max(1, total // window_bytes)
        if shuffle is None:
            slice_bytes = window_bytes
        elif self.sequential:
            slice_bytes = max(window_bytes // 2, min(total // (g.slices // 16), 4 * g.slice_bytes))
        else:
            # Opening a file costs as much as a block, so a file is not cut finer than mixing needs.
            slice_bytes = min(
                max(total // g.slices, min(total // len(files) // 4, total // 512)), g.slice_bytes
            )
        slice_bytes = max(slice_bytes, 1)
        self._parts = np.clip(
            (loads + slice_bytes // 2) // slice_bytes, 1, np.where(parts, parts, self.blocks)
        )
        self._ends = np.cumsum(self._parts)
        self.slices = slices = int(self._ends[-1])

        if shuffle == "global":
            self.bundles = min(windows, self.records)
            self.span = self.records
            self.first_records = np.cumsum([0, *counts])
        elif shuffle is None:
            self.bundles = min(windows, slices)
        elif self.sequential:
            self.bundles = min(
                windows, max(slices // g.sequential_streams, min(slices, g.open_bundles))
            )
        else:
            self.bundles = max(1, min(windows, slices // g.window_blocks))
        self.bundle_windows = max(1, round(windows / self.bundles))
        self.buffer_windows = max(3, g.buffer_windows // self.bundles) if shuffle else 1
        self._order = functools.lru_cache(maxsize=2)(
            functools.partial(order.stratified, slices, g.strata)
        )

    def slices_of(self, bundle: int, seed: int) -> list[FileSlice]:
        """Bundles that are open together cover the source evenly, so sorted data mixes well."""
        start, stop = (self.slices * i // self.bundles for i in (bundle, bundle + 1))
        numbers = self._order(seed)[start:stop] if self.shuffle else np.arange(start, stop)
        files = np.searchsorted(self._ends, numbers, side="right")
        parts = self._parts[files]
        return list(
            map(
                FileSlice,
                files.tolist(),
                (numbers - self._ends[files] + parts).tolist(),
                parts.tolist(),
            )
        )

    def blocks_of(self, file_slice: FileSlice) -> range:
        blocks = int(self.blocks[file_slice.file])
        return range(
            blocks * file_slice.part // file_slice.parts,
            blocks * (file_slice.part + 1) // file_slice.parts,
        )
