"""From a plan to a window. The same plan always gives the same rows, in any process."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeVar

from ..base import order, threads
from .buffers import BufferBudget
from .bundles import Bundle, Fetched, GlobalBundle, IndexedBundle
from .encoded import EncodedWindow, Window
from .files import SourceFiles
from .maker import WindowMaker
from .plan import Place, WindowKey
from .remainders import Reading, Remainders, reading_of
from .sequential import SequentialBundle
from .undelivered import JoinedPart, Undelivered, undelivered_after

T = TypeVar("T")


class WindowPlan(NamedTuple):
    """With its source, this decides every token of a window."""

    key: WindowKey
    epoch_seed: int
    remainders: Remainders | None = None  # of the source, if the key is that of a remainder

    def reading(self, maker: WindowMaker) -> Reading:
        """Says which of the layout's windows the plan's bundle is made of."""
        return reading_of(
            bundle=self.key.bundle,
            join_factor=self.key.join_factor,
            bundles=maker.layout.bundles,
            bundle_windows=maker.layout.bundle_windows,
            remainders=self.remainders,
        )


class OpenBundle:
    """What the windows of one bundle share in a process: open files and shuffle buffers.

    It only saves work, so a new one gives the same windows. Many threads may wait for storage, but
    they compute on the few threads of `cores`.
    """

    def __init__(
        self,
        maker: WindowMaker,
        plan: WindowPlan,
        budget: BufferBudget,
        cores: threads.Pool,
    ) -> None:
        self.maker = maker
        self.budget = budget
        self.reading = plan.reading(maker)
        self.is_wanted = True  # Work on its windows stops once this is false.
        self._cores = cores
        files = maker.files
        if plan.key.is_remainder:
            # A remainder has a bit for each record, so the records must not depend on the filters.
            files = files.unfiltered
        self.layout_bundles = {
            number: open_bundle(files, number, plan.epoch_seed, budget)
            for number in self.reading.bundles
        }
        # Joined windows of sequential files are made one after another.
        self.turn: AbstractContextManager = contextlib.nullcontext()
        if maker.layout.sequential:
            self.turn = threading.Lock()

    def expect(self, key: WindowKey) -> None:
        """Announces that a window will be made. Threads may then make the windows in any order."""
        if not key.is_joined:
            self.layout_bundles[key.bundle].expect(key.window)

    def fetch(self, number: int, window: int) -> Fetched:
        """Returns the records of a window of one of the layout's bundles."""
        with self.maker.metrics.stage("fetch", self.maker.spec.name):
            return self.layout_bundles[number].fetch(window)

    def compute(self, work: Callable[[], T]) -> T:
        """Waits until a core has done the work."""

        def if_still_wanted() -> T:
            if not self.is_wanted:
                raise CancelledError
            return work()

        return self._cores.submit(if_still_wanted).result()


def open_bundle(files: SourceFiles, number: int, epoch_seed: int, budget: BufferBudget) -> Bundle:
    """Returns one of the layout's bundles, of the kind that its files need."""
    if files.layout.shuffle == "global":
        return GlobalBundle(files, number, epoch_seed)
    if files.layout.sequential:
        return SequentialBundle(files, number, epoch_seed, budget)
    return IndexedBundle(files, number, epoch_seed)


def make_window(bundle: OpenBundle, plan: WindowPlan) -> Window:
    """Reads, tokenizes and packs one window."""
    key = plan.key
    maker = bundle.maker
    if key.is_joined:
        with bundle.turn:
            return _pack_joined(bundle, plan, _encode_parts(bundle, plan))
    seed = _packing_seed(maker, plan)
    if maker.layout.bundles == 1 and key.window == 0 and not maker.encoder.is_random:
        encoded = _encode_or_reuse(bundle, plan)
        return bundle.compute(lambda: maker.pack(encoded, seed))
    fetched = bundle.fetch(key.bundle, key.window)
    return bundle.compute(lambda: maker.pack(_encode(maker, fetched, plan), seed))


def find_undelivered(
    bundle: OpenBundle, plan: WindowPlan, row: int, checksum: int
) -> dict[Place, Undelivered] | None:
    """Returns what a window has left from `row` on, for each of the layout's windows in it.

    It returns None if the window does not have this checksum any more.
    """
    parts = _encode_parts(bundle, plan)
    window = _pack_joined(bundle, plan, parts)
    if window.summary.checksum != checksum:
        return None
    places = [(part.bundle, part.window) for part in parts]
    return dict(zip(places, undelivered_after(row, window, parts), strict=True))


def _encode(maker: WindowMaker, fetched: Fetched, plan: WindowPlan) -> EncodedWindow:
    encoded = maker.encode(fetched, plan.epoch_seed)
    maker.report_bad_records(encoded)
    return encoded


def _encode_to_hold(maker: WindowMaker, fetched: Fetched, plan: WindowPlan) -> EncodedWindow:
    """As `_encode`, with the tokens in 16 bits if they fit."""
    encoded = _encode(maker, fetched, plan)
    return encoded._replace(documents=encoded.documents.narrowed())


def _packing_seed(maker: WindowMaker, plan: WindowPlan) -> int | None:
    if not maker.layout.shuffle:
        return None
    return order.seed_of(plan.epoch_seed, plan.key.bundle, plan.key.window)


def _encode_or_reuse(bundle: OpenBundle, plan: WindowPlan) -> EncodedWindow:
    """Encodes the first window of a source's only bundle, and keeps it if there is no other.

    Such a small source may go through many epochs a step.
    """
    maker = bundle.maker
    with maker.whole_source_lock:
        if maker.whole_source:
            return maker.whole_source
        fetched = bundle.fetch(0, 0)
        encoded = bundle.compute(lambda: _encode_to_hold(maker, fetched, plan))
        if encoded.summary.last and bundle.budget.hold(maker, encoded.documents.nbytes):
            maker.whole_source = encoded
        return encoded


def _encode_parts(bundle: OpenBundle, plan: WindowPlan) -> list[JoinedPart]:
    """Encodes the layout's windows that a window joins.

    Only one is held as records at a time, since those may be far larger than their tokens.
    """
    parts = []
    ended: set[int] = set()
    for windows in bundle.reading.ranges(plan.key.window):
        for window in range(windows.start, windows.stop):
            if windows.bundle in ended:
                break
            part = _encode_part(bundle, plan, windows.bundle, window)
            parts.append(part)
            if part.encoded.summary.last:
                ended.add(windows.bundle)
    return parts


def _encode_part(bundle: OpenBundle, plan: WindowPlan, number: int, window: int) -> JoinedPart:
    """Encodes one of the layout's windows. Of a remainder, it gives only what is undelivered."""
    maker = bundle.maker
    fetched = bundle.fetch(number, window)
    origins = fetched.records.origins
    left = None
    if plan.remainders and plan.key.is_remainder:
        left = plan.remainders.undelivered.get((number, window))
    if left is None:
        encoded = bundle.compute(lambda: _encode_to_hold(maker, fetched, plan))
        return JoinedPart(number, window, origins, encoded)
    selected = left.select(fetched, maker.spec.name)
    encoded = bundle.compute(lambda: left.cut(_encode_to_hold(maker, selected, plan), origins))
    begun = [each.record for each in left.ranges]
    return JoinedPart(number, window, origins, encoded, begun)


def _pack_joined(bundle: OpenBundle, plan: WindowPlan, parts: list[JoinedPart]) -> Window:
    ended = {part.bundle for part in parts if part.encoded.summary.last}
    is_last = len(ended) == len(bundle.layout_bundles)
    encoded = EncodedWindow.concatenate([part.encoded for part in parts], is_last)
    return bundle.compute(lambda: bundle.maker.pack(encoded, _packing_seed(bundle.maker, plan)))
