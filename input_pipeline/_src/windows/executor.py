"""Makes windows from their plans, on threads. Training, `inspect`, `plan` and `prepare` all get theirs here."""

import concurrent.futures
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from ..base import order, threads
from .bundles import Bundle
from .carry_over import Format1Maker, carry_over
from .maker import EncodedWindow, Window, WindowMaker
from .plan import BundleKey, WindowKey, WindowPlan


class WindowExecutor:
    """`makers` has one for each source. One thread calls these methods, but any may call `close`."""

    def __init__(self, makers: Sequence[WindowMaker], pools: threads.Pools) -> None:
        self.makers, self._pools = makers, pools
        self._bundles: dict[BundleKey, Bundle] = {}
        self._only_windows: dict[int, EncodedWindow] = {}  # of the sources that have just one
        self._locks = [threading.Lock() for _ in makers]
        self._closed = False

    def submit(self, plan: WindowPlan) -> Future[Window]:
        key, bundles = plan.key, self._bundles
        if key[:3] not in bundles:
            bundles[key[:3]] = self.makers[key.source].source.bundle(key.bundle, plan.epoch_seed)
        bundles[key[:3]].expect(key.window)
        return self._pools.fetchers.submit(self._execute, plan, bundles[key[:3]])

    def read(self, source: int, bundles: Sequence[int], epoch_seed: int, ahead: int = 0) -> Iterator[Window]:
        """Every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        for i, bundle in enumerate(bundles):
            for window in itertools.count():
                if self.makers[source].source.layout.sequential:
                    coming = [WindowKey(source, 0, bundle, window + n) for n in range(1, ahead + 1)]
                else:
                    coming = [WindowKey(source, 0, later, 0) for later in bundles[i + 1 : i + 1 + ahead]]
                for key in (wanted := WindowKey(source, 0, bundle, window), *coming):
                    futures[key] = futures.get(key) or self.submit(WindowPlan(key, epoch_seed))
                yield (made := futures.pop(wanted).result())
                if made.summary.last:
                    break
            futures = {key: future for key, future in futures.items() if key.bundle != bundle}
            self.keep_bundles({key[:3] for key in futures})

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Forgets the other bundles, which closes their files."""
        self._bundles = {key: bundle for key, bundle in self._bundles.items() if key in kept}

    def close(self) -> None:
        self._closed, self._bundles, self._only_windows = True, {}, {}

    def _execute(self, plan: WindowPlan, bundle: Bundle) -> Window:
        key, maker = plan.key, self.makers[plan.key.source]
        seed = order.seed_of(plan.epoch_seed, key.bundle, key.window) if maker.source.layout.shuffle else None
        encoded, made = self._make_or_reuse(maker, bundle, plan, seed)
        if plan.delivered is None or plan.delivered.checksum == made.summary.checksum:
            return made
        former = Format1Maker.like(maker)
        _, old = self._make(former, former.source.bundle(key.bundle, plan.epoch_seed), plan, seed)
        if old.summary.checksum != plan.delivered.checksum:
            return made  # No correction explains it, so the data has changed, and the schedule will say so.
        return carry_over(maker, encoded, old, plan.delivered.row, seed)

    def _make_or_reuse(
        self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan, seed: int | None
    ) -> tuple[EncodedWindow, Window]:
        """A source of one window may go through many epochs a step, so it is read and tokenized only once."""
        source, is_random = plan.key.source, any(hasattr(each, "random_map") for each in maker.spec.transforms)
        if maker.source.layout.bundles > 1 or plan.key.window or is_random:
            return self._make(maker, bundle, plan, seed)
        with self._locks[source]:
            if (encoded := self._only_windows.get(source)) is None:
                encoded, made = self._make(maker, bundle, plan, seed)
                if encoded.summary.last:
                    self._only_windows[source] = encoded
                return encoded, made
        return encoded, maker.pack(encoded, seed)

    def _make(
        self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan, seed: int | None
    ) -> tuple[EncodedWindow, Window]:
        """Waits for storage on this thread, and then computes on one of the few that match the cores."""
        fetched = bundle.fetch(plan.key.window)

        def compute() -> tuple[EncodedWindow, Window]:
            if self._closed:
                raise concurrent.futures.CancelledError
            records = fetched.records
            if seed is not None:  # In the files' order, a window that is reused is the same in every epoch.
                records = records.take(np.lexsort(records.origins.T[::-1]))
            encoded = maker.encode(fetched._replace(records=records), plan.epoch_seed)
            return encoded, maker.pack(encoded, seed)

        return self._pools.workers.submit(compute).result()
