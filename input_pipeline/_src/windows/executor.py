"""Makes windows from their plans, on threads. Training, `inspect`, `plan` and `prepare` all get theirs here."""

import concurrent.futures
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from ..base import threads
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
        if key.bundle_key not in bundles:
            bundles[key.bundle_key] = self.makers[key.source].files.bundle(key.bundle, plan.epoch_seed)
        bundles[key.bundle_key].expect(key.window)
        return self._pools.fetchers.submit(self._execute, plan, bundles[key.bundle_key])

    def read(self, source: int, bundles: Sequence[int], epoch_seed: int, ahead: int = 0) -> Iterator[Window]:
        """Every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        usual = self.makers[source].files.layout.bundle_windows
        for i, bundle in enumerate(bundles):
            for window in itertools.count():
                own = ((bundle, number) for number in range(window, max(usual, window + 1)))
                later = ((other, number) for other in bundles[i + 1 :] for number in range(usual))
                for numbers in itertools.islice(itertools.chain(own, later), ahead + 1):
                    if (key := WindowKey(source, 0, *numbers)) not in futures:
                        futures[key] = self.submit(WindowPlan(key, epoch_seed))
                yield (made := futures.pop(WindowKey(source, 0, bundle, window)).result())
                if made.summary.last:
                    break
            futures = {key: future for key, future in futures.items() if key.bundle != bundle}
            self.keep_bundles({key.bundle_key for key in futures})

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Forgets the other bundles, which closes their files."""
        self._bundles = {key: bundle for key, bundle in self._bundles.items() if key in kept}

    def close(self) -> None:
        self._closed, self._bundles, self._only_windows = True, {}, {}

    def _execute(self, plan: WindowPlan, bundle: Bundle) -> Window:
        key, maker = plan.key, self.makers[plan.key.source]
        encoded, made = self._make_or_reuse(maker, bundle, plan)
        if plan.delivered is None or plan.delivered.checksum == made.summary.checksum:
            return made
        former = Format1Maker.like(maker)
        _, old = self._make(former, former.files.bundle(key.bundle, plan.epoch_seed), plan)
        if old.summary.checksum != plan.delivered.checksum:
            return made  # No correction explains it, so the data has changed, and the schedule will say so.
        return carry_over(maker, encoded, old, plan.delivered.rows, maker.seed_of(plan))

    def _make_or_reuse(self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan) -> tuple[EncodedWindow, Window]:
        """A source of one window may go through many epochs a step, so it is read and tokenized only once."""
        source, is_random = plan.key.source, any(hasattr(each, "random_map") for each in maker.spec.transforms)
        if maker.files.layout.bundles > 1 or plan.key.window or is_random:
            return self._make(maker, bundle, plan)
        with self._locks[source]:
            if (encoded := self._only_windows.get(source)) is None:
                encoded, made = self._make(maker, bundle, plan)
                if encoded.summary.last:
                    self._only_windows[source] = encoded
                return encoded, made
        return encoded, maker.pack(encoded, maker.seed_of(plan))

    def _make(self, maker: WindowMaker, bundle: Bundle, plan: WindowPlan) -> tuple[EncodedWindow, Window]:
        """Waits for storage on this thread, and then computes on one of the few that match the cores."""
        fetched = bundle.fetch(plan.key.window)

        def compute() -> tuple[EncodedWindow, Window]:
            if self._closed:
                raise concurrent.futures.CancelledError
            records = fetched.records
            if maker.files.layout.shuffle:  # Sorted, a cached window does not depend on the epoch that first read it.
                records = records.take(np.lexsort(records.origins.T[::-1]))
            encoded = maker.encode(fetched._replace(records=records), plan.epoch_seed)
            return encoded, maker.pack(encoded, maker.seed_of(plan))

        return self._pools.workers.submit(compute).result()
