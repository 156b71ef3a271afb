"""Has windows made from their plans. Training, `inspect`, `plan` and `prepare` get theirs here."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future

from ..windows import (
    BundleKey,
    Place,
    Recipe,
    Undelivered,
    Window,
    WindowKey,
    WindowMaker,
    WindowPlan,
)
from .jobs import FindUndelivered, MakeWindow
from .resources import Resources

_bundle_ids = itertools.count()


class WindowExecutor:
    """Keeps track of the bundles that one user of the pool has open.

    `maker_of` gives the maker for a source's index and an epoch. One thread calls these methods,
    but any may call `close`.
    """

    def __init__(self, maker_of: Callable[[int, int], WindowMaker], resources: Resources) -> None:
        self.resources = resources
        self._maker_of = maker_of
        self._bundle_ids: dict[BundleKey, int] = {}

    def maker_of(self, key: WindowKey) -> WindowMaker:
        return self._maker_of(key.source, key.epoch)

    def submit(self, plan: WindowPlan) -> Future[Window]:
        key = plan.key
        bundle_id = self._bundle_ids.setdefault(key.bundle_key, next(_bundle_ids))
        if not key.is_remainder:
            plan = plan._replace(remainders=None)
        return self.resources.workers.submit(self.maker_of(key), MakeWindow(plan, bundle_id))

    def find_undelivered(
        self, plan: WindowPlan, recipe: Recipe, row: int, checksum: int
    ) -> Future[dict[Place, Undelivered] | None]:
        """Makes a window under an earlier recipe, to learn what it has left from `row` on.

        The result is None if the window does not have this checksum any more.
        """
        job = FindUndelivered(plan, recipe, row, checksum)
        return self.resources.workers.submit(self.maker_of(plan.key), job)

    def read(
        self, source: int, bundles: Sequence[int], epoch_seed: int, ahead: int = 0
    ) -> Iterator[Window]:
        """Yields every window of some bundles in order, while `ahead` more are being made."""
        futures: dict[WindowKey, Future[Window]] = {}
        for index, bundle in enumerate(bundles):
            for window in itertools.count():
                key = WindowKey(source, epoch=0, join_factor=1, bundle=bundle, window=window)
                for each in itertools.islice(
                    self._likely_from(key, bundles[index + 1 :]), ahead + 1
                ):
                    if each not in futures:
                        futures[each] = self.submit(WindowPlan(each, epoch_seed))
                made = futures.pop(key).result()
                yield made
                if made.summary.last:
                    break
            futures = {key: future for key, future in futures.items() if key.bundle != bundle}
            self.keep_bundles({key.bundle_key for key in futures})

    def keep_bundles(self, kept: Collection[BundleKey]) -> None:
        """Closes the other bundles, and cancels their windows."""
        open_now = dict(self._bundle_ids)
        closed = {open_now.pop(key) for key in list(open_now) if key not in kept}
        self._bundle_ids = open_now
        if closed:
            self.resources.workers.close_bundles(closed)

    def close(self) -> None:
        self.keep_bundles(())

    def _likely_from(self, key: WindowKey, later_bundles: Sequence[int]) -> Iterator[WindowKey]:
        """Yields a window, and those that follow it if every bundle has the usual number."""
        usual = self.maker_of(key).layout.bundle_windows
        yield key
        for window in range(key.window + 1, usual):
            yield key._replace(window=window)
        for bundle in later_bundles:
            for window in range(usual):
                yield key._replace(bundle=bundle, window=window)
