"""Fetches the records of a window."""

import functools
import itertools
import resource
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from input_pipeline import order
from input_pipeline.sources.formats import READERS
from input_pipeline.sources.listing import Listing
from input_pipeline.sources.reader import Block, Indexed, Options, Reader
from input_pipeline.sources.runs import Layout, Slice
from input_pipeline.sources.storage import is_remote

T = TypeVar("T")
Record = tuple[int, int, Any]
"""Its file, its number in the file, and its undecoded content."""

_held: weakref.WeakSet[Reader] = weakref.WeakSet()
_held_lock = threading.Lock()


def _most_open_files() -> int:
    """An ArrayRecord file on GCS takes three descriptors, and the trainer needs some too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(4096, limit // 5) if limit > 0 else 4096


class Fetched(NamedTuple):
    records: list[Record]
    span: int
    last: bool


class Source:
    def __init__(self, listing: Listing, layout: Layout, options: Options) -> None:
        self.files, self.layout, self.options = listing.files, layout, options
        self.format = READERS[listing.format]
        self.remote = any(is_remote(file.path) for file in listing.files)
        self.everlasting: dict[int, Reader] = {}  # a global shuffle needs every file all the time
        self._open: weakref.WeakValueDictionary[int, Reader] = weakref.WeakValueDictionary()

    def run(self, number: int, seed: int) -> "Run":
        """`seed` is that of the epoch."""
        kind = _GlobalRun if self.layout.shuffle == "global" else _StreamedRun if self.layout.streamed else _IndexedRun
        return kind(self, number, seed)

    def reader(self, file: int, holder: dict[int, Reader] | None = None) -> Reader:
        """A file stays open for as long as some run holds it."""
        with _held_lock:
            reader = self._open.get(file) or self._open.setdefault(file, self.format(self.files[file], self.options))
            if holder is not None and (reader in _held or len(_held) < _most_open_files()):
                holder[file] = reader
                _held.add(reader)
            return reader

    def where(self, record: Record) -> str:
        return f"{self.files[record[0]].path}, {self.reader(record[0]).where(record[1])}"

    def gather(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Keeps requests in flight together where they are slow."""
        return list((self.options.storage.pools.requests.map if self.remote else map)(function, items))


def _records(file: int, block: Block) -> list[Record]:
    return list(zip(itertools.repeat(file), block.numbers, block.items))


class Run:
    def __init__(self, source: Source, number: int, seed: int) -> None:
        self._source, self._layout, self._number, self._seed = source, source.layout, number, seed
        self._readers: dict[int, Reader] = {}

    def expect(self, window: int) -> None:
        """Announces a fetch. Threads may then fetch in any order."""

    def fetch(self, window: int) -> Fetched:
        """A window past the run's end is empty."""
        raise NotImplementedError

    def _block(self, file: int, index: int) -> tuple[list[Record], int]:
        """A block's records and span."""
        blocks, load = int(self._layout.blocks[file]), self._source.files[file].load
        block = self._source.reader(file, self._readers if blocks > 1 else None).block(index, blocks)
        return _records(file, block), load * (index + 1) // blocks - load * index // blocks


class _IndexedRun(Run):
    @functools.cached_property
    def _plan(self) -> tuple[list[tuple[int, int]], int]:
        """The run's blocks in order, and the number of windows that they make."""
        layout, files = self._layout, self._source.files
        slices = layout.slices_of(self._number, self._seed)
        blocks = [(piece.file, index) for piece in slices for index in layout.blocks_of(piece)]
        if layout.shuffle:
            visits = order.stratified(len(blocks), len(slices), order.seed_of(self._seed, self._number))
            blocks = [blocks[i] for i in visits.tolist()]
        # A run of tiny files has many blocks but few bytes.
        load = sum(files[file].load // int(layout.blocks[file]) for file, _ in blocks)
        return blocks, max(1, min(len(blocks), round(load / layout.window_bytes)))

    def fetch(self, window: int) -> Fetched:
        blocks, windows = self._plan
        chosen = blocks[len(blocks) * window // windows : len(blocks) * (window + 1) // windows]
        parts = self._source.gather(lambda block: self._block(*block), chosen)
        return Fetched([r for records, _ in parts for r in records], sum(s for _, s in parts), window >= windows - 1)


class _GlobalRun(Run):
    """One window of records from all over the source."""

    def fetch(self, window: int) -> Fetched:
        if window:
            return Fetched([], 0, True)
        layout = self._layout
        start, stop = (layout.records * i // layout.runs for i in (self._number, self._number + 1))
        numbers = np.sort(order.permute(np.arange(start, stop), layout.records, self._seed))
        files = np.searchsorted(layout.first_records, numbers, side="right") - 1
        places = zip(files.tolist(), (numbers - layout.first_records[files]).tolist(), strict=True)
        return Fetched(self._source.gather(lambda place: self._record(*place), places), stop - start, True)

    def _record(self, file: int, number: int) -> Record:
        reader = self._source.reader(file, self._source.everlasting)
        assert isinstance(reader, Indexed)
        number += reader.file.first
        return file, number, reader.records(number, number + 1)[0]


class _Piece(NamedTuple):
    records: list[Record]
    span: int
    size: int


class _Lane:
    """Looks one block ahead, to know when it has given its last."""

    def __init__(self, pieces: Iterator[_Piece]) -> None:
        self._pieces, self._ahead = pieces, list[_Piece]()

    def take(self, count: int) -> tuple[list[_Piece], bool]:
        pieces = self._ahead + list(itertools.islice(self._pieces, count + 1 - len(self._ahead)))
        self._ahead = pieces[count:]
        return pieces[:count], not self._ahead


class _StreamedRun(Run):
    """Reads its slices side by side, a chapter at a time, and deals each chapter's shuffled records to windows."""

    def __init__(self, source: Source, number: int, seed: int) -> None:
        super().__init__(source, number, seed)
        self._lock = threading.Lock()
        self._lanes: list[_Lane] = []
        self._chapter = -1  # the next one that the lanes will give
        self._expected: list[int] = []
        self._ready: dict[int, Fetched] = {}

    def expect(self, window: int) -> None:
        self._expected.append(window)

    def fetch(self, window: int) -> Fetched:
        per_chapter = self._layout.chapter_windows
        with self._lock:
            try:
                if window not in self._ready and not 0 <= self._chapter <= window // per_chapter:
                    first = min(w for w in (window, *self._expected) if w == window or w not in self._ready)
                    self._lanes, self._chapter = [], first // per_chapter
                while window not in self._ready:
                    self._read_chapter()
            except BaseException:
                self._chapter = -1  # A generator that has raised would look as if it had ended.
                raise
            finally:
                if window in self._expected:
                    self._expected.remove(window)
            return self._ready.pop(window)

    def _read_chapter(self) -> None:
        layout, per_chapter = self._layout, self._layout.chapter_windows
        slices = layout.slices_of(self._number, self._seed)
        each = max(1, per_chapter * layout.window_blocks // (len(slices) if layout.shuffle else 1))
        if not self._lanes:
            skip = self._chapter * each
            if layout.shuffle or len(slices) == 1:
                self._lanes = [_Lane(self._pieces(piece, skip)) for piece in slices]
            else:
                chain = itertools.chain.from_iterable(map(functools.partial(self._pieces, skip=0), slices))
                self._lanes = [_Lane(itertools.islice(chain, skip, None))]
        # Not on this thread, also from disk: the many that wait here would each keep a chapter's worth of freed memory.
        pools = self._source.options.storage.pools
        pool = pools.requests if self._source.remote else pools.workers
        taken = pool.map(lambda lane: lane.take(each), self._lanes)
        pieces, ended = [piece for some, _ in taken for piece in some], all(done for _, done in taken)
        records = [record for piece in pieces for record in piece.records]
        if layout.shuffle:
            shuffled = order.permutation(len(records), order.seed_of(self._seed, self._number, self._chapter))
            records = [records[i] for i in shuffled.tolist()]
        span, size = sum(piece.span for piece in pieces), sum(piece.size for piece in pieces)
        windows = min(per_chapter, max(1, round(size / (layout.window_blocks * layout.inflated_block_bytes))))
        for i in range(per_chapter):
            dealt = records[len(records) * i // windows : len(records) * (i + 1) // windows]
            share = span * (i + 1) // windows - span * i // windows if i < windows else 0
            self._ready[self._chapter * per_chapter + i] = Fetched(dealt, share, ended and i >= windows - 1)
        self._chapter += 1

    def _pieces(self, piece: Slice, skip: int) -> Iterator[_Piece]:
        layout = self._layout
        seed = order.seed_of(self._seed, piece) if layout.shuffle else None
        if self._source.files[piece.file].streams:
            reader = self._source.reader(piece.file)
            for block in reader.stream(piece.part, piece.parts, layout.inflated_block_bytes, seed, skip):
                yield _Piece(_records(piece.file, block), block.span, block.size)
        else:
            blocks = layout.blocks_of(piece)
            visits = range(len(blocks)) if seed is None else order.permutation(len(blocks), seed).tolist()
            for i in visits[skip:]:
                records, span = self._block(piece.file, blocks[i])
                yield _Piece(records, span, span)
