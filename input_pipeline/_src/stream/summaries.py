"""Which windows have been asked for, of which reader, and what is known of them. It is the same on every host."""

import itertools
from collections.abc import Iterable

import numpy as np

from ..windows import BundleKey, PlainKey, Summaries, WindowKey, WindowSummary
from .reader import Reader
from .transport import Transport


class WindowSummaries:
    def __init__(
        self, transport: Transport, reader: Reader, known: Summaries, patience_steps: int
    ) -> None:
        self.known = known  # The schedule reads it.
        self.owners: dict[BundleKey, int] = {}  # the host that reads each bundle
        self.transport, self.reader, self._patience_steps = transport, reader, patience_steps
        # Each host's open bundles. One that does not read counts as infinitely loaded, so it is never chosen.
        self._loads = np.full(max(transport.readers) + 1, np.inf)
        self._loads[transport.readers] = 0
        self._last_wanted: dict[PlainKey, int] = {}
        self._unknown: dict[WindowKey, None] = {}  # soonest first

    def is_mine(self, key: PlainKey) -> bool:
        return self.owners[key[:4]] == self.transport.index

    def want(self, keys: Iterable[PlainKey], step: int) -> None:
        """A bundle goes to the least-loaded reader when it is first asked for."""
        last_wanted = self._last_wanted
        for plain in keys:
            if plain not in last_wanted:
                key = WindowKey(*plain)
                if key.bundle_key not in self.owners:
                    self.owners[key.bundle_key] = reader = int(self._loads.argmin())
                    self._loads[reader] += 1
                self._unknown[key] = None
                if self.is_mine(key):
                    self.reader.request(key)
            last_wanted[plain] = step

    def keep(self, keys: Iterable[PlainKey], step: int) -> None:
        """As `want`, for windows that have been asked for."""
        self._last_wanted.update(dict.fromkeys(keys, step))

    def sweep(self, step: int) -> list[WindowKey]:
        """Forgets the windows that have long not been wanted, which it returns, and the bundles that have none left."""
        earliest = step - self._patience_steps
        stale = [WindowKey(*key) for key, last in self._last_wanted.items() if last < earliest]
        for key in stale:
            self._forget(key)
        live: set[BundleKey] = {key[:4] for key in self._last_wanted}
        for bundle in self.owners.keys() - live:
            self._loads[self.owners.pop(bundle)] -= 1
        self.reader.keep_bundles(live)
        return stale

    def finish(self, keys: Iterable[WindowKey]) -> None:
        for key in keys:
            last = self.known[key].last
            self._forget(key)
            while (
                last and (key := key._replace(window=key.window + 1)) in self._last_wanted
            ):  # These were guesses.
                self._forget(key)

    def _forget(self, key: WindowKey) -> None:
        del self._last_wanted[key]
        self.known.pop(key, None)
        self._unknown.pop(key, None)
        if self.is_mine(key):
            self.reader.drop(key)

    def to_ask(
        self, count: int, first: Iterable[WindowKey], but: Iterable[WindowKey]
    ) -> list[WindowKey]:
        """The windows whose summaries the next status table should carry."""
        keys = dict.fromkeys(first) | self._unknown
        for key in but:
            keys.pop(key, None)
        return list(itertools.islice(keys, count))

    def learn(self, key: WindowKey, words: list[int]) -> None:
        if key in self._unknown:
            del self._unknown[key]
            self.known[key] = WindowSummary._make((*words[:-1], self.owners[key[:4]]))
