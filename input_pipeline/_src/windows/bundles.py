"""Fetches the records of a window."""

import functools
import itertools
import resource
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..base import order
from ..formats import FORMATS, STORED, DataFile, IndexedFile, Listing, ReadOptions, RecordBatch
from ..storage import is_remote
from .layout import FileSlice, SourceLayout

T = TypeVar("T")
Item = TypeVar("Item")
_held: weakref.WeakSet[DataFile] = weakref.WeakSet()
_held_lock = threading.Lock()


def _most_open_files() -> int:
    """An ArrayRecord file on GCS takes three descriptors, and the trainer needs some too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(4096, limit // 5) if limit > 0 else 4096


class Fetched(NamedTuple):
    records: RecordBatch
    span: int  # how much of the source they stand for
    last: bool = False  # whether they end their bundle
    size: int = 0  # of sequential files only: their bytes once inflated


def _join(parts: Sequence[Fetched], last: bool) -> Fetched:
    records = RecordBatch.concatenate([part.records for part in parts])
    return Fetched(records, sum(part.span for part in parts), last, sum(part.size for part in parts))


class SourceFiles:
    def __init__(self, listing: Listing, layout: SourceLayout, options: ReadOptions) -> None:
        self.listing, self.layout, self.options = listing, layout, options
        self.file_class = FORMATS[listing.format]
        self.excluded = [i for i, file in enumerate(listing.files) if file.excluded and not options.format_1]
        self.remote = any(is_remote(file.path) for file in listing.files)
        self.kept_open: dict[int, DataFile] = {}  # A global shuffle needs every file all the time.
        self._opened: weakref.WeakValueDictionary[int, DataFile] = weakref.WeakValueDictionary()

    def bundle(self, number: int, seed: int) -> "Bundle":
        """`seed` is that of the epoch."""
        if self.layout.shuffle == "global":
            return _GlobalBundle(self, number, seed)
        return (_SequentialBundle if self.layout.sequential else _IndexedBundle)(self, number, seed)

    def open(self, file: int, holder: dict[int, DataFile] | None = None) -> DataFile:
        """A file stays open for as long as some bundle holds it."""
        with _held_lock:
            opened = self._opened.get(file) or self._opened.setdefault(
                file, self.file_class(self.listing.files[file], self.options)
            )
            if holder is not None and (opened in _held or len(_held) < _most_open_files()):
                holder[file] = opened
                _held.add(opened)
            return opened

    def where(self, file: int, number: int) -> str:
        return f"{self.listing.files[file].path}, {self.open(file).where(number)}"

    def gather(self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Keeps requests in flight together where they are slow."""
        return list((self.options.storage.pools.requests.map if self.remote else map)(function, items))


class Bundle:
    def __init__(self, source: SourceFiles, number: int, seed: int) -> None:
        self._source, self._layout, self._number, self._seed = source, source.layout, number, seed
        self._files: dict[int, DataFile] = {}

    def expect(self, window: int) -> None:
        """Announces a fetch. Threads may then fetch in any order."""

    def fetch(self, window: int) -> Fetched:
        """A window past the bundle's end is empty."""
        raise NotImplementedError

    def _block(self, file: int, index: int) -> Fetched:
        blocks, load = int(self._layout.blocks[file]), self._source.listing.files[file].load
        block = self._source.open(file, self._files if blocks > 1 else None).block(index, blocks)
        span = load * (index + 1) // blocks - load * index // blocks
        return Fetched(RecordBatch.of_file(file, block.numbers, block.columns), span)


class _IndexedBundle(Bundle):
    @functools.cached_property
    def _plan(self) -> tuple[list[tuple[int, int]], int]:
        """The bundle's blocks in order, and the number of windows that they make."""
        layout, files = self._layout, self._source.listing.files
        slices = layout.slices_of(self._number, self._seed)
        blocks = [(file_slice.file, index) for file_slice in slices for index in layout.blocks_of(file_slice)]
        if layout.shuffle:
            visits = order.stratified(len(blocks), len(slices), order.seed_of(self._seed, self._number))
            blocks = [blocks[i] for i in visits.tolist()]
        # A bundle of tiny files has many blocks but few bytes.
        load = sum(files[file].load // int(layout.blocks[file]) for file, _ in blocks)
        return blocks, max(1, min(len(blocks), round(load / layout.window_bytes)))

    def fetch(self, window: int) -> Fetched:
        blocks, windows = self._plan
        chosen = blocks[len(blocks) * window // windows : len(blocks) * (window + 1) // windows]
        return _join(self._source.gather(lambda block: self._block(*block), chosen), window >= windows - 1)


class _GlobalBundle(Bundle):
    """One window of records from all over the source."""

    def fetch(self, window: int) -> Fetched:
        if window:
            return _join([], last=True)
        layout = self._layout
        start, stop = (layout.records * i // layout.bundles for i in (self._number, self._number + 1))
        numbers = np.sort(order.permute(np.arange(start, stop), layout.records, self._seed))
        files = np.searchsorted(layout.first_records, numbers, side="right") - 1
        origins = np.stack([files, numbers - layout.first_records[files]], axis=1)
        origins[:, 1] += [self._source.listing.files[file].first for file in files.tolist()]
        stored = self._source.gather(lambda origin: self._record(*origin), origins.tolist())
        return Fetched(RecordBatch(origins, {STORED: stored}), stop - start, True)

    def _record(self, file: int, number: int) -> object:
        opened = self._source.open(file, self._source.kept_open)
        assert isinstance(opened, IndexedFile)
        return opened.records(number, number + 1)[0]


class _Lane:
    """Looks one block ahead, to know when it has given its last."""

    def __init__(self, blocks: Iterator[Fetched]) -> None:
        self._blocks, self._ahead = blocks, list[Fetched]()

    def take(self, count: int) -> tuple[list[Fetched], bool]:
        blocks = self._ahead + list(itertools.islice(self._blocks, count + 1 - len(self._ahead)))
        self._ahead = blocks[count:]
        return blocks[:count], not self._ahead


class _SequentialBundle(Bundle):
    """Reads its slices side by side, a chapter at a time, and deals each chapter's shuffled records to windows."""

    def __init__(self, source: SourceFiles, number: int, seed: int) -> None:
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
                self._lanes = [_Lane(self._blocks(file_slice, skip)) for file_slice in slices]
            else:
                chain = itertools.chain.from_iterable(map(functools.partial(self._blocks, skip=0), slices))
                self._lanes = [_Lane(itertools.islice(chain, skip, None))]
        # Even local files are read on a pool. Many threads wait here, and each would keep a chapter's freed memory.
        pools = self._source.options.storage.pools
        pool = pools.requests if self._source.remote else pools.workers
        taken = pool.map(lambda lane: lane.take(each), self._lanes)
        chapter = _join([block for blocks, _ in taken for block in blocks], all(done for _, done in taken))
        count, seed = len(chapter.records), order.seed_of(self._seed, self._number, self._chapter)
        shuffled = order.permutation(count, seed) if layout.shuffle else np.arange(count)
        windows = min(per_chapter, max(1, round(chapter.size / (layout.window_blocks * layout.inflated_block_bytes))))
        for i in range(per_chapter):
            dealt = chapter.records.take(shuffled[count * i // windows : count * (i + 1) // windows])
            span = chapter.span * (i + 1) // windows - chapter.span * i // windows if i < windows else 0
            self._ready[self._chapter * per_chapter + i] = Fetched(dealt, span, chapter.last and i >= windows - 1)
        self._chapter += 1

    def _blocks(self, file_slice: FileSlice, skip: int) -> Iterator[Fetched]:
        layout = self._layout
        seed = order.seed_of(self._seed, file_slice) if layout.shuffle else None
        if self._source.listing.files[file_slice.file].sequential_parts:
            opened = self._source.open(file_slice.file)
            for block in opened.scan(file_slice.part, file_slice.parts, layout.inflated_block_bytes, seed, skip):
                records = RecordBatch.of_file(file_slice.file, block.numbers, block.columns)
                yield Fetched(records, block.span, size=block.size)
        else:
            blocks = layout.blocks_of(file_slice)
            visits = range(len(blocks)) if seed is None else order.permutation(len(blocks), seed).tolist()
            for i in visits[skip:]:
                fetched = self._block(file_slice.file, blocks[i])
                yield fetched._replace(size=fetched.span)
