"""Fetches the records of a window from files that can be entered anywhere."""

import abc
import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import order
from ..formats import STORED, Block, DataFile, IndexedFile, RecordBatch
from .files import SourceFiles


class Fetched(NamedTuple):
    """Records as they are stored."""

    records: RecordBatch
    span: int  # how much of the source they stand for, in the unit of `Layout.span`
    last: bool = False  # whether they end their bundle
    blanks: int = 0  # records that were left out already


def join_fetched(parts: Sequence[Fetched], last: bool) -> Fetched:
    return Fetched(
        records=RecordBatch.concatenate([part.records for part in parts]),
        span=sum(part.span for part in parts),
        last=last,
        blanks=sum(part.blanks for part in parts),
    )


class FetchedBlock(NamedTuple):
    """A block without its blank records."""

    fetched: Fetched
    places: np.ndarray  # of the remaining records in the block


class Bundle(abc.ABC):
    """One of the layout's bundles in one epoch. Several threads may fetch from it at once."""

    def __init__(self, files: SourceFiles, number: int, epoch_seed: int) -> None:
        self._files = files
        self._layout = files.layout
        self._number = number
        self._epoch_seed = epoch_seed
        self._held_files: dict[int, DataFile] = {}

    def expect(self, window: int) -> None:  # noqa: B027
        """Announces a fetch, so that it costs no more if a later window's fetch overtakes it."""

    @abc.abstractmethod
    def fetch(self, window: int) -> Fetched:
        """Returns the records of a window. One past the bundle's end has none."""

    def _read_block(self, file: int, index: int) -> Block:
        blocks = int(self._layout.blocks[file])
        if blocks == 1:
            opened = self._files.open(file)
        else:
            opened = self._files.open(file, holder=self._held_files)
        file_bytes = self._files.listing.files[file].data_bytes
        span = file_bytes * (index + 1) // blocks - file_bytes * index // blocks
        return opened.block(index, blocks)._replace(span=span, size=span)

    def _without_blanks(self, file: int, block: Block) -> FetchedBlock:
        records = RecordBatch.of_file(file, block.numbers, block.columns)
        is_blank = self._files.file_class.blanks(block)
        if is_blank is None:
            return FetchedBlock(Fetched(records, block.span), np.arange(len(records)))
        places = np.flatnonzero(~is_blank)
        blanks = len(records) - len(places)
        return FetchedBlock(Fetched(records.take(places), block.span, blanks=blanks), places)


class _BlockAddress(NamedTuple):
    file: int
    block: int


class IndexedBundle(Bundle):
    """Each window is a few blocks, taken evenly from the bundle's slices."""

    def fetch(self, window: int) -> Fetched:
        last_window = len(self._edges) - 2
        if window > last_window:
            return join_fetched([], last=True)
        blocks = self._blocks[self._edges[window] : self._edges[window + 1]]
        parts = self._files.read_each(self._fetch_block, blocks)
        return join_fetched(parts, last=window == last_window)

    def window_of(self, file: int, block: int) -> int:
        """Returns the window that has one of the bundle's blocks."""
        place = self._blocks.index(_BlockAddress(file, block))
        return bisect.bisect_right(self._edges, place) - 1

    def _fetch_block(self, address: _BlockAddress) -> Fetched:
        block = self._read_block(address.file, address.block)
        return self._without_blanks(address.file, block).fetched

    @functools.cached_property
    def _blocks(self) -> list[_BlockAddress]:
        """All the bundle's blocks, in the order in which they are read."""
        slices = self._layout.slices_of(self._number, self._epoch_seed)
        blocks = [
            _BlockAddress(file_slice.file, index)
            for file_slice in slices
            for index in self._layout.blocks_of(file_slice)
        ]
        if not self._layout.shuffle:
            return blocks
        seed = order.seed_of(self._epoch_seed, self._number)
        return [blocks[i] for i in order.stratified(len(blocks), len(slices), seed).tolist()]

    @functools.cached_property
    def _edges(self) -> list[int]:
        """Where each window starts in `_blocks`, and where the last ends."""
        windows = self._count_windows()
        edges = [len(self._blocks) * window // windows for window in range(windows + 1)]
        small_edge = max(1, edges[1] // self._layout.sizes.first_window_divisor)
        is_whole_source = windows == 1 and self._layout.bundles == 1
        if self._number == 0 and small_edge < edges[1] and not is_whole_source:
            edges.insert(1, small_edge)
        return edges

    def _count_windows(self) -> int:
        """It goes by bytes, since a bundle of tiny files has many blocks and little data."""
        files = self._files.listing.files
        size = sum(
            files[each.file].data_bytes // int(self._layout.blocks[each.file])
            for each in self._blocks
        )
        return max(1, min(len(self._blocks), round(size / self._layout.window_bytes)))


class _Record(NamedTuple):
    number: int  # in its file
    stored: object


class GlobalBundle(Bundle):
    """Has one window, of single records from all over the source."""

    def fetch(self, window: int) -> Fetched:
        if window > 0:
            return join_fetched([], last=True)
        layout = self._layout
        start = layout.records * self._number // layout.bundles
        stop = layout.records * (self._number + 1) // layout.bundles
        chosen = np.sort(order.permute(np.arange(start, stop), layout.records, self._epoch_seed))
        files = np.searchsorted(layout.first_records, chosen, side="right") - 1
        origins = np.stack([files, chosen - layout.first_records[files]], axis=1)
        records = self._files.read_each(lambda origin: self._read_record(*origin), origins.tolist())
        origins[:, 1] = [record.number for record in records]
        batch = RecordBatch(origins, {STORED: [record.stored for record in records]})
        return Fetched(batch, span=stop - start, last=True)

    def _read_record(self, file: int, nth: int) -> _Record:
        """Reads the `nth` of the records that the source uses in a file."""
        opened = self._files.open(file, holder=self._files.kept_open)
        assert isinstance(opened, IndexedFile)
        number = opened.number_of(nth)
        return _Record(number, opened.records(number, number + 1)[0])
