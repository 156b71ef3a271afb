"""Which windows have been asked for, of which reader, and what is known of them. It is the same on every host."""

import itertools
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from input_pipeline.summary import Key, Summary


class Work(Protocol):
    def request(self, key: Key) -> None: ...

    def drop(self, key: Key) -> None: ...

    def keep_runs(self, runs: set[tuple[int, ...]]) -> None: ...


class Ledger:
    """`me` counts among the readers, and `work` is None on a host that does not read."""

    def __init__(self, readers: int, me: int, work: Work | None, patience_steps: int) -> None:
        self.summaries: dict[Key, Summary] = {}
        self.owners: dict[tuple[int, ...], int] = {}  # by run
        self._me, self._work, self._patience_steps = me, work, patience_steps
        self._loads = np.zeros(readers, np.int64)
        self._last_wanted: dict[Key, int] = {}
        self._unknown: dict[Key, None] = {}  # soonest first

    def is_mine(self, key: Key) -> bool:
        return self.owners[key[:3]] == self._me

    def want(self, keys: Iterable[Key], step: int) -> None:
        """A run goes to the least-loaded reader when it is first asked for."""
        last_wanted = self._last_wanted
        for key in keys:
            if key not in last_wanted:
                if key[:3] not in self.owners:
                    self.owners[key[:3]] = reader = int(self._loads.argmin())
                    self._loads[reader] += 1
                self._unknown[key] = None
                if self._work and self.is_mine(key):
                    self._work.request(key)
            last_wanted[key] = step

    def sweep(self, step: int) -> None:
        """Forgets the windows that have long not been wanted, and the runs that have none left."""
        for key in [key for key, last in self._last_wanted.items() if last < step - self._patience_steps]:
            self._forget(key)
        live: set[tuple[int, ...]] = {key[:3] for key in self._last_wanted}
        for run in self.owners.keys() - live:
            self._loads[self.owners.pop(run)] -= 1
        if self._work:
            self._work.keep_runs(live)

    def finish(self, keys: Iterable[Key]) -> None:
        for key in keys:
            last = self.summaries[key].last
            self._forget(key)
            while last and (key := (*key[:3], key[3] + 1)) in self._last_wanted:  # guesses past the run's end
                self._forget(key)

    def _forget(self, key: Key) -> None:
        del self._last_wanted[key]
        self.summaries.pop(key, None)
        self._unknown.pop(key, None)
        if self._work and self.is_mine(key):
            self._work.drop(key)

    def to_ask(self, places: int, first: Iterable[Key] = (), but: Iterable[Key] = ()) -> list[Key]:
        keys = dict.fromkeys(first) | self._unknown
        for key in but:
            keys.pop(key, None)
        return list(itertools.islice(keys, places))

    def learn(self, key: Key, summary: Summary) -> None:
        if key in self._unknown:
            del self._unknown[key]
            self.summaries[key] = summary
