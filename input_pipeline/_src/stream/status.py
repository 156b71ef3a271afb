"""The table of integers that the hosts sum with every batch, and by itself while they wait.

It has five words about the host, then each source's counts, then the summaries of the windows that
were asked for. Only a window's reader writes its summary, so the sum gives it to every host.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..base import StateError
from ..state import Delivered
from ..windows import WindowKey, WindowSummary
from .checks import SourceChecks
from .summaries import WindowSummaries
from .transport import raise_on_all_hosts

_DIGEST = 0  # of what this host is doing, which must be the same on all
_WAITED_US = 1  # for data, since the last batch
_LEAVING = 2  # 1 if another loop has replaced this one
_FAULT = 3  # 1 if a check in the background has failed
_LATE_LOADED = 4  # 1 if it has the late fields for the step at which this table is read
_HOST_WORDS = 5
_SOURCE_WORDS = len(Delivered._fields) - 1  # All hosts know the first field, the rows.
_SUMMARY_WORDS = len(WindowSummary._fields)
_CHECKSUM = WindowSummary._fields.index("checksum")  # It is 0 only in a summary not yet written.

DISAGREEMENT = (
    "The hosts disagree about the stream. Every host must restore the same state, call set_state "
    "and reset at the same step, and get the same weights from a weight function."
)


class AllLeaving(Exception):
    """On every host, `set_state` or `reset` has replaced this loop."""


class SomeLeaving(Exception):
    """Only some hosts have replaced this loop."""


class Status(NamedTuple):
    """One host's table, before it is summed."""

    asked: list[WindowKey]
    digest: int
    table: np.ndarray


class SentStatus(NamedTuple):
    """A table that went with a batch, and has not been read yet."""

    status: Status
    total: Callable[[], np.ndarray]  # waits for the devices
    late_rows: object = None  # those that `_LATE_LOADED` speaks of


def _most_summaries(batch_rows: int) -> int:
    """Each row of a small batch may have its own window. But every device sums the whole table."""
    return min(max(256, 2 * batch_rows), 2048)


def status_size(sources: int, batch_rows: int) -> int:
    """Returns the number of words in the table."""
    return _HOST_WORDS + _SOURCE_WORDS * sources + _SUMMARY_WORDS * _most_summaries(batch_rows)


class StatusExchange:
    """Writes this host's tables, and reads the sums.

    `in_flight`, where a method takes it, is the tables that went with a batch and are not read yet.
    """

    def __init__(
        self,
        summaries: WindowSummaries,
        checks: SourceChecks,
        sources: int,
        batch_rows: int,
        digest: int,
    ) -> None:
        self.is_leaving = False
        self._summaries = summaries
        self._transport = summaries.transport
        self._reader = summaries.reader
        self._checks = checks
        self._digest = digest
        self._most_summaries = _most_summaries(batch_rows)
        self._size = status_size(sources, batch_rows)
        self._first_summary = _HOST_WORDS + _SOURCE_WORDS * sources

    def add_to_digest(self, source_rows: Iterable[int]) -> None:
        """Mixes a step's rows of each source into the digest, so that hosts that differ fail."""
        # The hash of integers is the same in every process.
        self._digest = hash((self._digest, *source_rows))

    def write(
        self,
        *,
        ask_first: Iterable[WindowKey] = (),
        asked_already: Iterable[WindowKey] = (),
        waited_s: float = 0,
        has_late_fields: bool = False,
    ) -> Status:
        """Returns a table with the summaries of this host's finished windows, and no counts."""
        asked = self._summaries.to_ask(self._most_summaries, ask_first, asked_already)
        digest = hash((self._digest, *asked)) % (1 << 31)
        table = np.zeros(self._size, np.int64)
        table[_DIGEST] = digest
        table[_WAITED_US] = int(waited_s * 1e6)
        table[_LEAVING] = self.is_leaving
        table[_FAULT] = self._checks.fault is not None
        table[_LATE_LOADED] = has_late_fields
        summaries = self._summaries_in(table)
        for index, key in enumerate(asked):
            if self._summaries.is_mine(key):
                summary = self._reader.summary(key)
                if summary:
                    summaries[index] = summary
        return Status(asked, digest, table)

    def read(self, status: Status, total: np.ndarray, in_flight: Sequence[SentStatus]) -> None:
        """Learns the summaries in a sum of tables. Raises if a host has left, differs or failed."""
        self._check_leaving(total, in_flight)
        if total[_DIGEST] != status.digest * self._transport.count:
            raise StateError(DISAGREEMENT)
        if total[_FAULT]:
            raise_on_all_hosts(self._transport, self._checks.fault)
        summaries = self._summaries_in(total)[: len(status.asked)]
        answered = np.flatnonzero(summaries[:, _CHECKSUM])
        for index, words in zip(answered.tolist(), summaries[answered].tolist(), strict=True):
            self._summaries.learn(status.asked[index], words)

    def counts(self, table: np.ndarray) -> np.ndarray:
        """Returns a view of each source's counts: the fields of `Delivered` after the first."""
        return table[_HOST_WORDS : self._first_summary].reshape(-1, _SOURCE_WORDS)

    def mean_wait_s(self, total: np.ndarray) -> float:
        return int(total[_WAITED_US]) / 1e6 / self._transport.count

    def all_have_late_fields(self, total: np.ndarray) -> bool:
        return bool(total[_LATE_LOADED] == self._transport.count)

    def wait_for(
        self,
        missing: list[WindowKey],
        in_flight: Sequence[SentStatus],
        on_wait: Callable[[list[WindowKey]], None],
    ) -> None:
        """Exchanges tables with no batch, at least once and until these summaries are known.

        Every few seconds it calls `on_wait` with those that this host has yet to make.
        """
        idle_since = time.perf_counter()
        while True:
            if not self.is_leaving:
                own = [key for key in missing if self._summaries.is_mine(key)]
                on_wait(own)
                idle_since = self._reader.wait(own, idle_since)
            status = self.write(ask_first=missing)
            self.read(status, self._transport.total(status.table), in_flight)
            missing = [key for key in missing if key not in self._summaries.known]
            if not missing:
                return

    def exchange_without_batch(self, in_flight: Sequence[SentStatus]) -> None:
        """Ends a call that gives no batch, so that a leaving host has a collective to join."""
        table = np.zeros(self._size, np.int64)
        table[_LEAVING] = self.is_leaving
        self._check_leaving(self._transport.total(table), in_flight)

    def raise_if_all_left(self, in_flight: Sequence[SentStatus]) -> None:
        """On a host that is leaving, waits for the last table to see if all the others are too."""
        if self.is_leaving:
            total = in_flight[-1].total()
            if total[_LEAVING] == self._transport.count:
                self._check_leaving(total, in_flight)

    def _summaries_in(self, table: np.ndarray) -> np.ndarray:
        return table[self._first_summary :].reshape(-1, _SUMMARY_WORDS)

    def _check_leaving(self, total: np.ndarray, in_flight: Sequence[SentStatus]) -> None:
        if not total[_LEAVING]:
            return
        totals = [total, *(sent.total() for sent in in_flight)]
        all_or_none = (0, self._transport.count)
        if all(each[_LEAVING] in all_or_none for each in totals):
            raise AllLeaving
        raise SomeLeaving
