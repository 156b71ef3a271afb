"""Fetches windows from files that can be read only from their starts."""

import functools
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..base import offsets_of, order
from ..formats import Block
from ..sources import FileSlice
from .budget import MemoryBudget
from .bundles import Bundle, Fetched, GlobalBundle, IndexedBundle, join_fetched
from .files import SourceFiles

_DEAR_BYTES = (
    64 << 20
)  # Inflating more than this to enter a file again would take longer than all other work.


class _Piece(NamedTuple):
    """A block without its blank records."""

    fetched: Fetched
    places: np.ndarray  # of the others, in the block
    block: Block  # for its sizes alone


class _Lane:
    """Looks one block ahead, to know when it has given its last."""

    def __init__(self, pieces: Iterator[_Piece]) -> None:
        self._pieces, self.ahead = pieces, list[_Piece]()

    def take(self, count: int) -> list[_Piece]:
        pieces = self.ahead + list(itertools.islice(self._pieces, count + 1 - len(self.ahead)))
        self.ahead = pieces[count:]
        return pieces[:count]


class SequentialBundle(Bundle):
    """Reads its slices side by side, a chapter at a time, and deals each chapter's shuffled records to windows.

    Between fetches it keeps its files open, and the chapter's other windows, as far as the budget allows.
    """

    def __init__(self, source: SourceFiles, number: int, seed: int, memory: MemoryBudget) -> None:
        super().__init__(source, number, seed)
        self._memory, self._lock = memory, threading.Lock()
        self._lanes: list[_Lane] = []
        self._chapter = -1  # the next one that the lanes will give
        self._expected: list[int] = []
        self._fetching: list[int] = []  # the windows of the threads that wait for the lock
        self._ready: dict[int, Fetched] = {}

    def expect(self, window: int) -> None:
        self._expected.append(window)

    def fetch(self, window: int) -> Fetched:
        per_chapter = self._layout.buffer_windows
        self._fetching.append(window)
        with self._lock:
            self._fetching.remove(window)
            try:
                if window not in self._ready and not 0 <= self._chapter <= window // per_chapter:
                    first = min(
                        w for w in (window, *self._expected) if w == window or w not in self._ready
                    )
                    self._lanes, self._chapter = [], first // per_chapter
                while window not in self._ready:
                    with self._memory.reading:
                        self._read_chapter()
                    self._ready = {
                        w: each
                        for w, each in self._ready.items()
                        if w >= window or w in self._expected
                    }
            except BaseException:
                self._chapter = -1  # A generator that has raised would look as if it had ended.
                raise
            finally:
                if window in self._expected:
                    self._expected.remove(window)
            fetched = self._ready.pop(window)
            self._keep_within_budget()
            return fetched

    def _keep_within_budget(self) -> None:
        ahead = [piece for lane in self._lanes for piece in lane.ahead]
        lanes = sum(piece.block.held + piece.block.size for piece in ahead)
        ready = sum(each.records.nbytes for each in self._ready.values())
        is_dear = any(piece.block.behind > _DEAR_BYTES for piece in ahead)
        if not self._memory.hold_buffer(self, lanes + ready, is_dear) and not self._fetching:
            self._lanes, self._chapter = [], -1
            self._source.options.storage.metrics.add(closed_bundles=1)
            if not self._memory.hold_buffer(self, ready):
                self._ready = {}

    def _read_chapter(self) -> None:
        layout, per_chapter = self._layout, self._layout.buffer_windows
        slices = layout.slices_of(self._number, self._seed)
        each = max(1, per_chapter * layout.window_blocks // (len(slices) if layout.shuffle else 1))
        if not self._lanes:
            skip = self._chapter * each
            if layout.shuffle or len(slices) == 1:
                self._lanes = [_Lane(self._pieces(file_slice, skip)) for file_slice in slices]
            else:
                chain = itertools.chain.from_iterable(
                    map(functools.partial(self._pieces, skip=0), slices)
                )
                self._lanes = [_Lane(itertools.islice(chain, skip, None))]
        # Even local files are read on a pool. Many threads wait here, and each would keep a chapter's freed memory.
        pools = self._source.options.storage.pools
        pool = pools.requests if self._source.remote else pools.compute
        pieces = [
            piece
            for taken in pool.map(lambda lane: lane.take(each), self._lanes)
            for piece in taken
        ]
        dealt = pools.compute.submit(
            self._deal, pieces, not any(lane.ahead for lane in self._lanes)
        ).result()
        self._ready |= dict(enumerate(dealt, self._chapter * per_chapter))
        self._chapter += 1

    def _deal(self, pieces: list[_Piece], last: bool) -> list[Fetched]:
        """Blank records count in the deal, as if they were still there."""
        layout, chapter = self._layout, join_fetched([piece.fetched for piece in pieces], last)
        firsts = offsets_of(
            np.array([len(piece.places) + piece.fetched.blanks for piece in pieces], np.int64)
        )
        places = np.concatenate(
            [firsts[:0], *(first + p.places for first, p in zip(firsts, pieces, strict=False))]
        )
        size = sum(piece.block.size for piece in pieces)
        windows = min(
            layout.buffer_windows,
            max(1, round(size / (layout.window_blocks * layout.inflated_block_bytes))),
        )
        edges = np.minimum(firsts[-1] * np.arange(layout.buffer_windows + 1) // windows, firsts[-1])
        if layout.shuffle:
            hands = order.hands(
                places, edges, order.seed_of(self._seed, self._number, self._chapter)
            )
        else:
            hands = edges.searchsorted(places, "right") - 1
        dealt = []
        for i, count in enumerate(np.diff(edges).tolist()):
            records = chapter.records.take(np.flatnonzero(hands == i))
            span = (
                chapter.span * (i + 1) // windows - chapter.span * i // windows
                if i < windows
                else 0
            )
            dealt.append(Fetched(records, span, last and i >= windows - 1, count - len(records)))
        return dealt

    def _pieces(self, file_slice: FileSlice, skip: int) -> Iterator[_Piece]:
        layout, file = self._layout, file_slice.file
        seed = order.seed_of(self._seed, file_slice) if layout.shuffle else None
        if self._source.listing.files[file].sequential_parts:
            blocks = self._source.open(file).scan_subset(
                file_slice.part, file_slice.parts, layout.inflated_block_bytes, seed, skip
            )
        else:
            numbers = layout.blocks_of(file_slice)
            visits = (
                range(len(numbers))
                if seed is None
                else order.permutation(len(numbers), seed).tolist()
            )
            blocks = (self._block(file, numbers[i]) for i in visits[skip:])
        for block in blocks:
            yield _Piece(*self._without_blanks(file, block), block._replace(numbers=(), columns={}))


def open_bundle(source: SourceFiles, number: int, seed: int, memory: MemoryBudget) -> Bundle:
    """`seed` is that of the epoch."""
    if source.layout.shuffle == "global":
        return GlobalBundle(source, number, seed)
    return (
        SequentialBundle(source, number, seed, memory)
        if source.layout.sequential
        else IndexedBundle(source, number, seed)
    )
