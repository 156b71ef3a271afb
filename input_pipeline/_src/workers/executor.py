"""Makes windows from their plans. Training, `inspect`, `plan` and `prepare` all get theirs here."""

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..base import threads
from ..config import DataSettings
from ..windows import (
    Bundle,
    BundleKey,
    EncodedWindow,
    Job,
    JoinedPart,
    MemoryBudget,
    Place,
    Reading,
    Recipe,
    Remainders,
    Undelivered,
    Window,
    WindowKey,
    WindowMaker,
    open_bundle,
    reading_of,
    undelivered_after,
)
from .worker_pool import WorkerPool


class WindowPlan(NamedTuple):
    """With its source's `WindowMaker`, this decides every token of a window."""

    key: WindowKey
    epoch_seed: int
    remainders: Remainders | None = None  # for a negative bundle


class Resources(NamedTuple):
    """What a reader's iterators share."""

    workers: WorkerPool
    memory: MemoryBudget
    fetchers: (
        threads.Pool
    )  # Each waits for storage, and then for a worker or a thread that computes.

    @classmethod
    def of(cls, settings: DataSettings) -> "Resources":
        workers = WorkerPool(settings.reader.processes, settings.storage.stall_timeout_s)
        fetchers = threads.Pool("fetch", max(threads.CORES, workers.limit) + 16)
        return cls(workers, MemoryBudget(settings.reader.memory_bytes, workers.limit), fetchers)


@dataclass(eq=False)
class _Kept:
    """A source of one window may go through many epochs a step, so it is read and tokenized only once."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    encoded: EncodedWindow | None = None


class _OpenBundle(NamedTuple):
    reading: Reading
    bundles: dict[int, Bundle]  # those of the layout that it joins
    turn: (
        contextlib.AbstractContextManager
    )  # Joined windows of sequential files are read one after another.


class WindowExecutor:
    """`makers` has one for each source. One thread calls these methods, but any may call `close`."""

    def __init__(self, makers: Sequence[WindowMaker], resources: Resources) -> None:
        self.makers, self.resources = makers, resources
        self._bundles: dict[BundleKey, _OpenBundle] = {}
        self._kept: dict[WindowMaker, _Kept] = {}
        self._is_open = threading.Event()
        self._is_open.set()

    def maker_of(self, key: WindowKey) -> WindowMaker:
        return self.makers[key.source].at(key.epoch)

    def submit(self, plan: WindowPlan) -> Future[Window]:
        key, maker = plan.key, self.maker_of(plan.key)
        if (opened := self._bundles.get(key.bundle_key)) is None:
            opened = self._bundles[key.bundle_key] = self._open(maker, plan)
        if not _joins_windows(key):
            opened.bundles[key.bundle].expect(key.window)
        return self.resources.fetchers.submit(self._execute, maker, plan, opened)

    def find_undelivered(
        self, plan: WindowPlan, recipe: Recipe, row: int, checksum: int
    ) -> Future[dict[Place, Undelivered] | None]:
        """Makes a window under an earlier recipe, to learn what it has left from `row` on.

        The result is None if the window does not have this checksum any more.
        """
        maker = self.maker_of(plan.key).under(recipe)

        def find() -> dict[Place, Undelivered] | None:
            parts, encoded = self._join(maker, self._open(maker, plan), plan)
            made = self._pack(maker, encoded, plan)
            if made.summary.checksum != checksum:
                return None
            places = [(part.bundle, part.window) for part in parts]
            return dict(zip(places, undelivered_after(row, made, parts), strict=True))

        return self.resources.fetchers.submit(find)

    def read(
        self,
        source: int,
        bundles: Sequence[int],
        epoch_seed: int,
        ahead: int = 0,
        join_factor: int = 1,
    ) -> Iterator[Window]:
        """Every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        usual = -(-self.makers[source].files.layout.bundle_windows // join_factor)
        for i, bundle in enumerate(bundles):
            for window in itertools.count():
                own = ((bundle, number) for number in range(window, max(usual, window + 1)))
                later = ((other, number) for other in bundles[i + 1 :] for number in range(usual))
                for numbers in itertools.islice(itertools.chain(own, later), ahead + 1):
                    if (key := WindowKey(source, 0, join_factor, *numbers)) not in futures:
                        futures[key] = self.submit(WindowPlan(key, epoch_seed))
                yield (
                    made := futures.pop(WindowKey(source, 0, join_factor, bundle, window)).result()
                )
                if made.summary.last:
                    break
            futures = {key: future for key, future in futures.items() if key.bundle != bundle}
            self.keep_bundles({key.bundle_key for key in futures})

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Forgets the other bundles, which closes their files."""
        self._bundles = {key: bundle for key, bundle in self._bundles.items() if key in kept}

    def close(self) -> None:
        self._is_open.clear()
        self._bundles, self._kept = {}, {}

    def _open(self, maker: WindowMaker, plan: WindowPlan) -> _OpenBundle:
        key = plan.key
        layout = maker.files.layout
        reading = reading_of(
            key.bundle, key.join_factor, layout.bundles, layout.bundle_windows, plan.remainders
        )
        # What is undelivered is noted for each record, so the records must not depend on the filters.
        files = maker.files.unfiltered if key.bundle < 0 else maker.files
        bundles = {
            number: open_bundle(files, number, plan.epoch_seed, self.resources.memory)
            for number in reading.bundles
        }
        turn = threading.Lock() if layout.sequential else contextlib.nullcontext()
        return _OpenBundle(reading, bundles, turn)

    def _execute(self, maker: WindowMaker, plan: WindowPlan, opened: _OpenBundle) -> Window:
        key = plan.key
        if _joins_windows(key):
            with opened.turn:
                _, encoded = self._join(maker, opened, plan)
                return self._pack(maker, encoded, plan)
        bundle = opened.bundles[key.bundle]
        if maker.files.layout.bundles == 1 and not key.window and not maker.encoder.is_random:
            return self._pack(maker, self._encode_or_reuse(maker, bundle, plan), plan)
        job = Job(bundle.fetch(key.window), plan.epoch_seed)
        if maker.excluded:  # Only this process holds the values.
            return self._pack(maker, self._run(maker, job), plan)
        return self._run(
            maker, job._replace(packs=True, packing_seed=maker.seed_of(key, plan.epoch_seed))
        )

    def _run(self, maker: WindowMaker, job: Job) -> Any:
        made = self.resources.workers.run(maker, job, self._is_open)
        self.resources.memory.shed_freed()
        maker.report(made)
        return made

    def _pack(self, maker: WindowMaker, encoded: EncodedWindow, plan: WindowPlan) -> Window:
        pool = maker.files.options.storage.pools.compute
        return pool.submit(maker.pack, encoded, maker.seed_of(plan.key, plan.epoch_seed)).result()

    def _join(
        self, maker: WindowMaker, opened: _OpenBundle, plan: WindowPlan
    ) -> tuple[list[JoinedPart], EncodedWindow]:
        """Encodes the layout's windows that a window joins, and returns them singly and joined.

        Only one is held as records at a time, since those may be far larger than their tokens.
        """
        parts = []
        ended: set[int] = set()
        for bundle, start, stop in opened.reading.ranges(plan.key.window):
            for window in range(start, stop):
                if bundle in ended:
                    break
                if not self._is_open.is_set():
                    raise CancelledError
                parts.append(self._encode_part(maker, opened, plan, bundle, window))
                if parts[-1].encoded.summary.last:
                    ended.add(bundle)
        is_last = len(ended) == len(opened.bundles)
        return parts, EncodedWindow.concatenate([part.encoded for part in parts], is_last)

    def _encode_part(
        self, maker: WindowMaker, opened: _OpenBundle, plan: WindowPlan, bundle: int, window: int
    ) -> JoinedPart:
        fetched = opened.bundles[bundle].fetch(window)
        origins = fetched.records.origins
        left = None
        if plan.remainders and plan.key.bundle < 0:
            left = plan.remainders.undelivered.get((bundle, window))
        if left is None:
            return JoinedPart(
                bundle, window, origins, self._run(maker, Job(fetched, plan.epoch_seed))
            )
        encoded = self._run(maker, Job(left.select(fetched, maker.spec.name), plan.epoch_seed))
        begun = [stretch.record for stretch in left.stretches]
        return JoinedPart(bundle, window, origins, left.cut(encoded, origins), begun)

    def _encode_or_reuse(
        self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan
    ) -> EncodedWindow:
        kept = self._kept.setdefault(maker, _Kept())
        with kept.lock:
            if kept.encoded:
                return kept.encoded
            encoded: EncodedWindow = self._run(maker, Job(bundle.fetch(0), plan.epoch_seed))
            if encoded.summary.last and self.resources.memory.hold_buffer(
                kept, encoded.documents.nbytes
            ):
                kept.encoded = encoded
            return encoded


def _joins_windows(key: WindowKey) -> bool:
    """Whether it is anything but one of the layout's own windows."""
    return key.join_factor > 1 or key.bundle < 0
