"""A reader's windows, computed ahead on the shared threads."""

import collections
import concurrent.futures
import operator
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future

from input_pipeline import order, threads
from input_pipeline.errors import DataError, to_wire
from input_pipeline.rows.format1 import carry_over
from input_pipeline.rows.window import Encoded, Window, WindowMaker
from input_pipeline.sources.source import Run
from input_pipeline.summary import Key, Summary


class Windows:
    """`carried` has the row and checksum at which a format 1 state stood in each window that it had open."""

    def __init__(
        self,
        makers: Sequence[WindowMaker],
        seed: int,
        salts: Sequence[int],
        pools: threads.Pools,
        carried: Mapping[Key, tuple[int, int]],
        first_release_maker: Callable[[int], WindowMaker],
    ) -> None:
        self._makers, self._seed, self._salts, self._pools = makers, seed, salts, pools
        self._carried, self._first_release_maker = carried, first_release_maker
        self._runs: dict[tuple[int, ...], Run] = {}
        self._futures: dict[Key, Future[Window]] = {}
        self._small: dict[int, Encoded] = {}
        self._small_locks = [threading.Lock() for _ in makers]
        self._closed = False

    def request(self, key: Key) -> None:
        source, epoch, run, window = key
        seed = order.seed_of(self._seed, self._salts[source], epoch)
        if key[:3] not in self._runs:
            self._runs[key[:3]] = self._makers[source].source.run(run, seed)
        self._runs[key[:3]].expect(window)
        self._futures[key] = self._pools.fetchers.submit(self._compute, key, self._runs[key[:3]], seed)

    def _compute(self, key: Key, run: Run, seed: int) -> Window:
        source, _, number, window = key
        maker = self._makers[source]
        layout = maker.source.layout
        own_seed = order.seed_of(seed, number, window) if layout.shuffle else None
        encoded, made = self._make_or_reuse(key, run, seed, own_seed)
        row, checksum = self._carried.get(key, (0, made.summary.checksum))
        if checksum == made.summary.checksum:
            return made
        former = self._first_release_maker(source)
        _, old = self._make(former, former.source.run(number, seed), window, seed, own_seed)
        # If that does not explain the checksum, the data has changed, and the schedule says so.
        return carry_over(maker, encoded, old, row, own_seed) if old.summary.checksum == checksum else made

    def _make_or_reuse(self, key: Key, run: Run, seed: int, own_seed: int | None) -> tuple[Encoded, Window]:
        source, _, _, window = key
        maker = self._makers[source]
        if maker.source.layout.runs > 1 or window or any(hasattr(t, "random_map") for t in maker.spec.transforms):
            return self._make(maker, run, window, seed, own_seed)
        # A source of one window may go through many epochs a step, so it is read and tokenized only once.
        with self._small_locks[source]:
            if source not in self._small:
                encoded, made = self._make(maker, run, window, seed, own_seed)
                if encoded.summary.last:
                    self._small[source] = encoded
                return encoded, made
            encoded = self._small[source]
        return encoded, maker.pack(encoded, own_seed)

    def _make(
        self, maker: WindowMaker, run: Run, window: int, seed: int, own_seed: int | None
    ) -> tuple[Encoded, Window]:
        fetched = run.fetch(window)
        if own_seed is not None:
            fetched.records.sort(key=operator.itemgetter(0, 1))  # so that what is kept does not depend on its epoch

        def work() -> tuple[Encoded, Window]:
            if self._closed:
                raise concurrent.futures.CancelledError
            encoded = maker.encode(fetched, seed)
            return encoded, maker.pack(encoded, own_seed)

        return self._pools.workers.submit(work).result()

    def __getitem__(self, key: Key) -> Window:
        return self._futures[key].result()

    def summary(self, key: Key) -> Summary | None:
        """None while the window is being computed."""
        future = self._futures[key]
        if not future.done():
            return None
        return Summary(failed=1) if self.error(key) else future.result().summary

    def error(self, key: Key) -> BaseException | None:
        future = self._futures[key]
        return (_cancelled() if future.cancelled() else future).exception()

    def wait(self, keys: Iterable[Key], seconds: float) -> list[Key]:
        """Returns those that are still not done."""
        futures = {self._futures[key]: key for key in keys}
        late = concurrent.futures.wait(futures, seconds).not_done
        return [key for future, key in futures.items() if future in late]

    def give_up(self, key: Key, error: Exception) -> None:
        self._futures[key].cancel()
        self._futures[key] = Future()
        self._futures[key].set_exception(error)

    def give_up_as_barren(self, key: Key, timeout_s: float) -> None:
        spec = self._makers[key[0]].spec
        filters = [type(each).__name__ for each in spec.transforms if hasattr(each, "filter")]
        cause = f"the filter {' or '.join(filters)} drops them" if filters else "they are empty, bad or filtered out"
        message = (
            f"The source {spec.name!r} has given no row for data_stall_timeout_s={timeout_s:g}. Its records are "
            f"being read, but {cause}. Mend the filter or the data, or raise the timeout."
        )
        self.give_up(key, DataError(message))

    def explain(self, key: Key, max_bad_records: int) -> list[str]:
        """Why the schedule cannot go past a window."""
        if error := self.error(key):
            return to_wire(error)
        if max_bad_records:
            advice = f"That is more than max_bad_records={max_bad_records} allows, or leaves no record."
        else:
            advice = "Mend the data, or set max_bad_records to skip such records."
        return to_wire(DataError(f"{self[key].problem} {advice}"))

    def drop(self, key: Key) -> None:
        self._futures[key].cancel()
        del self._futures[key]

    def keep_runs(self, runs: Collection[tuple[int, ...]]) -> None:
        """Forgets the other runs, which closes their files."""
        self._runs = {key: run for key, run in self._runs.items() if key in runs}

    def close(self) -> None:
        self._closed = True
        futures, self._runs, self._small = self._futures, {}, {}
        self._futures = collections.defaultdict(_cancelled)  # Another thread may be in the middle of a step.
        for future in list(futures.values()):
            future.cancel()


def _cancelled() -> Future[Window]:
    future: Future[Window] = Future()
    future.set_exception(DataError("The iterator was closed."))
    return future
