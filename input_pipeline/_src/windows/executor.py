"""Makes windows from their plans. Training, `inspect`, `plan` and `prepare` all get theirs here."""

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..base import threads
from ..config import DataSettings
from ..tasks import TOKENS
from .budget import MemoryBudget
from .bundles import Bundle
from .carry_over import carry_over, format_1_maker
from .encoder import EncodedWindow, Job, Window
from .maker import WindowMaker
from .plan import BundleKey, Cursor, DeliveredRows, WindowKey, WindowPlan, delivered_at, joined_bundles
from .remainders import left_over
from .sequential import open_bundle
from .worker_pool import WorkerPool


class Resources(NamedTuple):
    """What a reader's iterators share."""

    workers: WorkerPool
    memory: MemoryBudget
    fetchers: threads.Pool  # Each waits for storage, and then for a worker or a thread that computes.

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
    """It has the layout's bundles that it joins. A negative one has the cursors of a change instead."""

    bundles: list[Bundle]
    cursors: "list[tuple[Cursor, _OpenBundle]]"
    turn: contextlib.AbstractContextManager  # Joined windows of sequential files are read one after another.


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
        if key.scale == 1 and opened.bundles:
            opened.bundles[0].expect(key.window)
        return self.resources.fetchers.submit(self._execute, maker, plan, opened)

    def read(
        self, source: int, bundles: Sequence[int], epoch_seed: int, ahead: int = 0, scale: int = 1
    ) -> Iterator[Window]:
        """Every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        usual = -(-self.makers[source].files.layout.bundle_windows // scale)
        for i, bundle in enumerate(bundles):
            for window in itertools.count():
                own = ((bundle, number) for number in range(window, max(usual, window + 1)))
                later = ((other, number) for other in bundles[i + 1 :] for number in range(usual))
                for numbers in itertools.islice(itertools.chain(own, later), ahead + 1):
                    if (key := WindowKey(source, 0, scale, *numbers)) not in futures:
                        futures[key] = self.submit(WindowPlan(key, epoch_seed))
                yield (made := futures.pop(WindowKey(source, 0, scale, bundle, window)).result())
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
        key, layout = plan.key, maker.files.layout
        turn = threading.Lock() if layout.sequential else contextlib.nullcontext()
        if key.bundle >= 0:
            numbers = range(key.bundle, layout.bundles)[: joined_bundles(key.scale, layout.bundle_windows)]
            bundles = [open_bundle(maker.files, number, plan.epoch_seed, self.resources.memory) for number in numbers]
            return _OpenBundle(bundles, [], turn)
        count, _ = plan.changes[-1].grouping(key.scale, layout.bundle_windows)
        cursors = plan.changes[-1].cursors[(-1 - key.bundle) * count :][:count]
        return _OpenBundle([], [(each, self._open(maker, _before(plan, *each[:2]))) for each in cursors], turn)

    def _execute(self, maker: WindowMaker, plan: WindowPlan, opened: _OpenBundle) -> Window:
        key = plan.key
        if key.scale > 1 or key.bundle < 0:
            with opened.turn:
                return self._pack(maker, self._join(maker, opened, plan), plan)
        bundle = opened.bundles[0]
        if plan.delivered:
            return self._carry_over(maker, bundle, plan, plan.delivered)
        if maker.files.layout.bundles == 1 and not key.window and not maker.encoder.is_random:
            return self._pack(maker, self._encode_or_reuse(maker, bundle, plan), plan)
        job = Job(bundle.fetch(key.window), plan.epoch_seed)
        if maker.excluded:  # Only this process holds the values.
            return self._pack(maker, self._run(maker, job), plan)
        return self._run(maker, job._replace(packs=True, packing_seed=maker.seed_of(plan)))

    def _run(self, maker: WindowMaker, job: Job) -> Any:
        made = self.resources.workers.run(maker, job, self._is_open)
        self.resources.memory.shed_freed()
        maker.report(made)
        return made

    def _pack(self, maker: WindowMaker, encoded: EncodedWindow, plan: WindowPlan) -> Window:
        pool = maker.files.options.storage.pools.compute
        return pool.submit(maker.pack, encoded, maker.seed_of(plan)).result()

    def _join(self, maker: WindowMaker, opened: _OpenBundle, plan: WindowPlan) -> EncodedWindow:
        """Only one of the windows is held as records at a time, since those may be far larger than their tokens."""
        key = plan.key

        def of_bundle(bundle: Bundle) -> Iterator[EncodedWindow]:
            for window in range(key.window * key.scale, (key.window + 1) * key.scale):
                yield self._run(maker, Job(bundle.fetch(window), plan.epoch_seed))

        def of_cursor(cursor: Cursor, inner: _OpenBundle) -> Iterator[EncodedWindow]:
            """The rest of the cursor's own window goes with those that follow it."""
            change, (bundle, first, _, checksum) = plan.changes[-1], cursor
            _, count = change.grouping(key.scale, maker.files.layout.bundle_windows)
            for window in range(first + key.window * count + (key.window > 0), first + (key.window + 1) * count + 1):
                encoded = self._join(maker, inner, earlier := _before(plan, bundle, window))
                if window == first and checksum:
                    former = maker.under(change.recipe)
                    old = self._execute(former, earlier, self._open(former, earlier))
                    encoded = left_over(encoded, old, cursor, maker.spec.name)
                yield encoded

        parts, ended = list[EncodedWindow](), 0
        for windows in (*map(of_bundle, opened.bundles), *itertools.starmap(of_cursor, opened.cursors)):
            for part in windows:
                if not self._is_open.is_set():
                    raise CancelledError
                parts.append(part)
                if part.summary.last:
                    ended += 1
                    break
        return EncodedWindow.concatenate(parts, last=ended == len(opened.bundles) + len(opened.cursors))

    def _encode_or_reuse(self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan) -> EncodedWindow:
        kept = self._kept.setdefault(maker, _Kept())
        with kept.lock:
            if kept.encoded:
                return kept.encoded
            encoded: EncodedWindow = self._run(maker, Job(bundle.fetch(0), plan.epoch_seed))
            if encoded.summary.last and self.resources.memory.hold_buffer(kept, encoded.documents.nbytes):
                kept.encoded = encoded
            return encoded

    def _carry_over(self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan, delivered: DeliveredRows) -> Window:
        encoded = self._run(maker, Job(bundle.fetch(plan.key.window), plan.epoch_seed))
        made = self._pack(maker, encoded, plan)
        if made.summary.checksum == delivered.checksum:
            return made
        former = format_1_maker(maker)
        fetched = open_bundle(former.files, plan.key.bundle, plan.epoch_seed, self.resources.memory).fetch(
            plan.key.window
        )
        old = former.run(Job(fetched, plan.epoch_seed, True, maker.seed_of(plan)))
        assert isinstance(old, Window)
        if old.summary.checksum != delivered.checksum:
            return made  # No correction explains it, so the data has changed, and the schedule will say so.
        if np.array_equal(old.rows.fields[TOKENS].values, made.rows.fields[TOKENS].values):
            # Only the count of truncated tokens differs, which is an estimate for a huge document.
            return made._replace(summary=made.summary._replace(checksum=delivered.checksum))
        return carry_over(maker, encoded, old, delivered.rows, maker.seed_of(plan))


def _before(plan: WindowPlan, bundle: int, window: int) -> WindowPlan:
    """Of a window as it was before the plan's last change."""
    *changes, change = plan.changes
    key = plan.key._replace(scale=change.scale, bundle=bundle, window=window)
    return WindowPlan(key, plan.epoch_seed, delivered_at(change.carried, bundle, window), changes)
