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
from .plan import BundleKey, DeliveredRows, WindowKey, WindowPlan, joined_bundles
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


class _OpenBundles(NamedTuple):
    bundles: list[Bundle]
    turn: contextlib.AbstractContextManager  # Joined windows of sequential files are read one after another.


class WindowExecutor:
    """`makers` has one for each source. One thread calls these methods, but any may call `close`."""

    def __init__(self, makers: Sequence[WindowMaker], resources: Resources) -> None:
        self.makers, self.resources = makers, resources
        self._bundles: dict[BundleKey, _OpenBundles] = {}
        self._kept = [_Kept() for _ in makers]
        self._is_open = threading.Event()
        self._is_open.set()

    def submit(self, plan: WindowPlan) -> Future[Window]:
        key, files = plan.key, self.makers[plan.key.source].files
        if (opened := self._bundles.get(key.bundle_key)) is None:
            numbers = range(key.bundle, files.layout.bundles)[: joined_bundles(key.scale, files.layout.bundle_windows)]
            bundles = [open_bundle(files, number, plan.epoch_seed, self.resources.memory) for number in numbers]
            turn = threading.Lock() if files.layout.sequential else contextlib.nullcontext()
            opened = self._bundles[key.bundle_key] = _OpenBundles(bundles, turn)
        if key.scale == 1:
            opened.bundles[0].expect(key.window)
        return self.resources.fetchers.submit(self._execute, plan, opened)

    def read(self, source: int, bundles: Sequence[int], epoch_seed: int, ahead: int = 0) -> Iterator[Window]:
        """Every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        usual = self.makers[source].files.layout.bundle_windows
        for i, bundle in enumerate(bundles):
            for window in itertools.count():
                own = ((bundle, number) for number in range(window, max(usual, window + 1)))
                later = ((other, number) for other in bundles[i + 1 :] for number in range(usual))
                for numbers in itertools.islice(itertools.chain(own, later), ahead + 1):
                    if (key := WindowKey(source, 0, 1, *numbers)) not in futures:
                        futures[key] = self.submit(WindowPlan(key, epoch_seed))
                yield (made := futures.pop(WindowKey(source, 0, 1, bundle, window)).result())
                if made.summary.last:
                    break
            futures = {key: future for key, future in futures.items() if key.bundle != bundle}
            self.keep_bundles({key.bundle_key for key in futures})

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Forgets the other bundles, which closes their files."""
        self._bundles = {key: bundle for key, bundle in self._bundles.items() if key in kept}

    def close(self) -> None:
        self._is_open.clear()
        self._bundles, self._kept = {}, [_Kept() for _ in self.makers]

    def _execute(self, plan: WindowPlan, opened: _OpenBundles) -> Window:
        key, maker, bundle = plan.key, self.makers[plan.key.source], opened.bundles[0]
        if key.scale > 1:
            with opened.turn:
                return self._pack(maker, self._join(maker, opened.bundles, plan), plan)
        if plan.delivered:
            return self._carry_over(maker, bundle, plan, plan.delivered)
        is_random = any(hasattr(each, "random_map") for each in maker.spec.transforms)
        if maker.files.layout.bundles == 1 and not key.window and not is_random:
            return self._pack(maker, self._encode_or_reuse(maker, bundle, plan), plan)
        return self._run(maker, Job(bundle.fetch(key.window), plan.epoch_seed, True, maker.seed_of(plan)))

    def _run(self, maker: WindowMaker, job: Job) -> Any:
        made = self.resources.workers.run(maker, job, self._is_open)
        maker.report(made)
        return made

    def _pack(self, maker: WindowMaker, encoded: EncodedWindow, plan: WindowPlan) -> Window:
        pool = maker.files.options.storage.pools.compute
        return pool.submit(maker.encoder.pack, encoded, maker.seed_of(plan), maker.metrics).result()

    def _join(self, maker: WindowMaker, bundles: list[Bundle], plan: WindowPlan) -> EncodedWindow:
        """Only one of the windows is held as records at a time, since those may be far larger than their tokens."""
        parts, ended, key = list[EncodedWindow](), 0, plan.key
        for bundle in bundles:
            for window in range(key.window * key.scale, (key.window + 1) * key.scale):
                if not self._is_open.is_set():
                    raise CancelledError
                parts.append(self._run(maker, Job(bundle.fetch(window), plan.epoch_seed)))
                if parts[-1].summary.last:
                    ended += 1
                    break
        return EncodedWindow.concatenate(parts, last=ended == len(bundles))

    def _encode_or_reuse(self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan) -> EncodedWindow:
        kept = self._kept[plan.key.source]
        with kept.lock:
            if kept.encoded:
                return kept.encoded
            encoded: EncodedWindow = self._run(maker, Job(bundle.fetch(0), plan.epoch_seed))
            size = sum(values.nbytes for values in encoded.documents.fields.values())
            if encoded.summary.last and self.resources.memory.hold_buffer(kept, size):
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
