"""The table of integers that the hosts sum with each exchange."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from input_pipeline.summary import Key, Summary

_FIELDS = len(Summary._fields)
DIGEST = 0  # of what the host is doing
WAITED_US = 1
LEAVING = 2  # 1 if `set_state` or `reset` has replaced this feed


class Table:
    """Three words about the host, each source's counts, then summaries."""

    def __init__(self, sources: int, batch_rows: int) -> None:
        self.places = max(256, 2 * batch_rows)  # Every row of a batch may come from a window of its own.
        self._start = 3 + 3 * sources
        self.size = self._start + self.places * _FIELDS

    def write(self, digest: int, waited_s: float, leaving: bool, summaries: list[Summary | None]) -> np.ndarray:
        values = np.zeros(self.size, np.int64)
        values[[DIGEST, WAITED_US, LEAVING]] = digest, int(waited_s * 1e6), leaving
        rows = values[self._start :].reshape(-1, _FIELDS)
        for place, summary in enumerate(summaries):
            if summary:
                rows[place] = summary
        return values

    def counts(self, values: np.ndarray) -> np.ndarray:
        """A view of each source's tokens, documents and truncated tokens."""
        return values[3 : self._start].reshape(-1, 3)

    def summaries(self, values: np.ndarray, asked: list[Key]) -> Iterator[tuple[Key, Summary]]:
        rows = values[self._start :].reshape(-1, _FIELDS)[: len(asked)]
        for place in np.flatnonzero(rows[:, Summary._fields.index("checksum")]).tolist():
            yield asked[place], Summary(*rows[place].tolist())


class Sent(NamedTuple):
    """A table on its way."""

    asked: list[Key]
    digest: int
    total: Callable[[], np.ndarray]  # waits for the devices
