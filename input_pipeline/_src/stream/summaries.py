"""Which windows have been asked for, of which reader, and what is known of them.

Every host keeps the same books, so no host has to tell another what to read.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from ..windows import BundleKey, PlainKey, Summaries, WindowKey, WindowSummary
from .reader import Reader
from .transport import Transport


class WindowSummaries:
    def __init__(self, transport: Transport, reader: Reader) -> None:
        self.transport = transport
        self.reader = reader
        self.known: Summaries = {}  # The schedule reads it.
        self.owners: dict[BundleKey, int] = {}  # the host that reads each bundle
        # A host that does not read counts as having infinitely many, so it is never chosen.
        self._open_bundles = np.full(max(transport.readers) + 1, np.inf)
        self._open_bundles[transport.readers] = 0
        self._last_wanted: dict[PlainKey, int] = {}  # the step
        self._unknown: dict[WindowKey, None] = {}  # an ordered set, soonest first

    def is_mine(self, key: PlainKey) -> bool:
        """Whether this host makes the window."""
        return self.owners[key[:4]] == self.transport.index

    def want(self, keys: Iterable[PlainKey], step: int) -> None:
        """Asks for these windows, unless that has been done, and notes that they are wanted."""
        for key in keys:
            if key not in self._last_wanted:
                self._ask_for(WindowKey(*key))
            self._last_wanted[key] = step

    def keep(self, keys: Iterable[PlainKey], step: int) -> None:
        """Notes that windows which have been asked for are still wanted."""
        self._last_wanted.update(dict.fromkeys(keys, step))

    def forget_unwanted(self, since_step: int) -> list[WindowKey]:
        """Forgets and returns the windows that have not been wanted since a step.

        It also closes the bundles that have no window left.
        """
        stale = [WindowKey(*key) for key, step in self._last_wanted.items() if step < since_step]
        for key in stale:
            self._forget(key)
        live: set[BundleKey] = {key[:4] for key in self._last_wanted}
        for bundle in self.owners.keys() - live:
            owner = self.owners.pop(bundle)
            self._open_bundles[owner] -= 1
        self.reader.keep_bundles(live)
        return stale

    def finish(self, keys: Iterable[WindowKey]) -> None:
        """Forgets windows whose rows have all been delivered."""
        for key in keys:
            ends_bundle = self.known[key].last
            self._forget(key)
            if ends_bundle:
                self._forget_guesses_after(key)

    def to_ask(
        self, count: int, first: Iterable[WindowKey], asked_already: Iterable[WindowKey]
    ) -> list[WindowKey]:
        """Returns the windows whose summaries the next status table should carry."""
        keys = dict.fromkeys(first) | self._unknown
        for key in asked_already:
            keys.pop(key, None)
        return list(itertools.islice(keys, count))

    def learn(self, key: WindowKey, words: list[int]) -> None:
        """Takes a summary from a status table, unless the window has been forgotten meanwhile."""
        if key in self._unknown:
            del self._unknown[key]
            summary = WindowSummary(*words)
            self.known[key] = summary._replace(host=self.owners[key.bundle_key])

    def _ask_for(self, key: WindowKey) -> None:
        """A new bundle goes to the reader that has the fewest."""
        if key.bundle_key not in self.owners:
            owner = int(self._open_bundles.argmin())
            self.owners[key.bundle_key] = owner
            self._open_bundles[owner] += 1
        self._unknown[key] = None
        if self.is_mine(key):
            self.reader.request(key)

    def _forget_guesses_after(self, last: WindowKey) -> None:
        """The look-ahead may have asked for windows past the end of a bundle."""
        for window in itertools.count(last.window + 1):
            key = last._replace(window=window)
            if key not in self._last_wanted:
                return
            self._forget(key)

    def _forget(self, key: WindowKey) -> None:
        del self._last_wanted[key]
        self.known.pop(key, None)
        self._unknown.pop(key, None)
        if self.is_mine(key):
            self.reader.drop(key)
