"""Fetches the records of a window."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import order
from ..formats import STORED, Block, DataFile, IndexedFile, RecordBatch
from .files import SourceFiles


class Fetched(NamedTuple):
    records: RecordBatch
    span: int  # how much of the source they stand for
    last: bool = False  # whether they end their bundle
    blanks: int = 0  # records that were left out already


def join_fetched(parts: Sequence[Fetched], last: bool) -> Fetched:
    records = RecordBatch.concatenate([part.records for part in parts])
    return Fetched(
        records, sum(part.span for part in parts), last, sum(part.blanks for part in parts)
    )


class Bundle:
    def __init__(self, source: SourceFiles, number: int, seed: int) -> None:
        self._source, self._layout, self._number, self._seed = source, source.layout, number, seed
        self._files: dict[int, DataFile] = {}

    def expect(self, window: int) -> None:
        """Announces a fetch. Threads may then fetch in any order."""

    def fetch(self, window: int) -> Fetched:
        """A window past the bundle's end is empty."""
        raise NotImplementedError

    def _block(self, file: int, index: int) -> Block:
        blocks, load = int(self._layout.blocks[file]), self._source.listing.files[file].data_bytes
        block = self._source.open(file, self._files if blocks > 1 else None).block(index, blocks)
        span = load * (index + 1) // blocks - load * index // blocks
        return block._replace(span=span, size=span)

    def _without_blanks(self, file: int, block: Block) -> tuple[Fetched, np.ndarray]:
        """Also gives the places in the block of the records that are left."""
        records, blanks = (
            RecordBatch.of_file(file, block.numbers, block.columns),
            self._source.file_class.blanks(block),
        )
        if blanks is None:
            return Fetched(records, block.span), np.arange(len(records))
        places = np.flatnonzero(~blanks)
        return Fetched(records.take(places), block.span, blanks=len(records) - len(places)), places


class IndexedBundle(Bundle):
    @functools.cached_property
    def _plan(self) -> tuple[list[tuple[int, int]], int]:
        """The bundle's blocks in order, and the number of windows that they make."""
        layout, files = self._layout, self._source.listing.files
        slices = layout.slices_of(self._number, self._seed)
        blocks = [
            (file_slice.file, index)
            for file_slice in slices
            for index in layout.blocks_of(file_slice)
        ]
        if layout.shuffle:
            visits = order.stratified(
                len(blocks), len(slices), order.seed_of(self._seed, self._number)
            )
            blocks = [blocks[i] for i in visits.tolist()]
        # A bundle of tiny files has many blocks but few bytes.
        load = sum(files[file].data_bytes // int(layout.blocks[file]) for file, _ in blocks)
        return blocks, max(1, min(len(blocks), round(load / layout.window_bytes)))

    def fetch(self, window: int) -> Fetched:
        blocks, windows = self._plan
        chosen = blocks[len(blocks) * window // windows : len(blocks) * (window + 1) // windows]
        parts = self._source.gather(
            lambda block: self._without_blanks(block[0], self._block(*block))[0], chosen
        )
        return join_fetched(parts, window >= windows - 1)


class GlobalBundle(Bundle):
    """One window of records from all over the source."""

    def fetch(self, window: int) -> Fetched:
        if window:
            return join_fetched([], last=True)
        layout = self._layout
        start, stop = (
            layout.records * i // layout.bundles for i in (self._number, self._number + 1)
        )
        numbers = np.sort(order.permute(np.arange(start, stop), layout.records, self._seed))
        files = np.searchsorted(layout.first_records, numbers, side="right") - 1
        origins = np.stack([files, numbers - layout.first_records[files]], axis=1)
        found = self._source.gather(lambda origin: self._record(*origin), origins.tolist())
        origins[:, 1] = [number for number, _ in found]
        return Fetched(
            RecordBatch(origins, {STORED: [record for _, record in found]}), stop - start, True
        )

    def _record(self, file: int, nth: int) -> tuple[int, object]:
        opened = self._source.open(file, self._source.kept_open)
        assert isinstance(opened, IndexedFile)
        return (number := opened.number_of(nth)), opened.records(number, number + 1)[0]
