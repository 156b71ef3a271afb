"""The table of integers that the hosts sum with every batch, and by itself while they wait for a window.

It has four words about the host, then each source's counts, then the summaries of the windows that were asked for.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..base import StateError, cause_of
from ..state import Delivered
from ..windows import WindowKey, WindowSummary
from .checks import SourceChecks
from .summaries import WindowSummaries
from .transport import encode_error, error_from

_DIGEST, _WAITED_US, _LEAVING, _FAULT, _COUNTS = range(5)
_COUNTED = len(Delivered._fields) - 1  # All hosts know the rows.
_SUMMARY_WORDS = len(WindowSummary._fields)
DISAGREEMENT = (
    "The hosts disagree about the stream. Every host must restore the same state, call set_state and reset at the same "
    "step, and get the same weights from a weight function."
)


class AllLeaving(Exception):
    """On every host, `set_state` or `reset` has replaced this loop."""


class SomeLeaving(Exception):
    """Only some hosts have replaced this loop."""


class Status(NamedTuple):
    asked: list[WindowKey]
    digest: int  # of what this host is doing, which must be the same on all
    table: np.ndarray


class SentStatus(NamedTuple):
    status: Status
    total: Callable[[], np.ndarray]  # waits for the devices


def _capacity(batch_rows: int) -> int:
    """Every row of a small batch may come from a window of its own. Every device sums the table, so it has a limit."""
    return min(max(256, 2 * batch_rows), 2048)


def status_size(sources: int, batch_rows: int) -> int:
    return _COUNTS + _COUNTED * sources + _capacity(batch_rows) * _SUMMARY_WORDS


class StatusExchange:
    """`in_flight`, where a method takes it, is the tables that were sent with a batch and not read yet."""

    def __init__(
        self,
        summaries: WindowSummaries,
        checks: SourceChecks,
        sources: int,
        batch_rows: int,
        digest: int,
    ) -> None:
        self._checks = checks
        self.leaving = False
        self._summaries, self._transport, self._reader = (
            summaries,
            summaries.transport,
            summaries.reader,
        )
        self._digest = digest
        self._capacity, self._size = _capacity(batch_rows), status_size(sources, batch_rows)
        self._first_summary = _COUNTS + _COUNTED * sources

    def note(self, decision: Iterable[int]) -> None:
        """Mixes a decision into the digest, so that hosts that decide differently fail."""
        self._digest = hash(
            (self._digest, *decision)
        )  # For integers it is the same in every process.

    def write(
        self, first: Iterable[WindowKey] = (), but: Iterable[WindowKey] = (), waited_s: float = 0
    ) -> Status:
        asked = self._summaries.to_ask(self._capacity, first, but)
        digest, table = hash((self._digest, *asked)) % (1 << 31), np.zeros(self._size, np.int64)
        table[:_COUNTS] = digest, int(waited_s * 1e6), self.leaving, self._checks.fault is not None
        rows = table[self._first_summary :].reshape(-1, _SUMMARY_WORDS)
        for i, key in enumerate(asked):
            if self._summaries.is_mine(key) and (summary := self._reader.summary(key)):
                rows[i] = summary
        return Status(asked, digest, table)

    def read(self, status: Status, total: np.ndarray, in_flight: Sequence[SentStatus]) -> None:
        self._check_leaving(total, in_flight)
        if total[_DIGEST] != status.digest * self._transport.count:
            raise StateError(DISAGREEMENT)
        if total[_FAULT]:
            self._raise_fault()
        rows = total[self._first_summary :].reshape(-1, _SUMMARY_WORDS)[: len(status.asked)]
        answered = np.flatnonzero(rows[:, WindowSummary._fields.index("checksum")])
        for i, row in zip(answered.tolist(), rows[answered].tolist(), strict=True):
            self._summaries.learn(status.asked[i], row)

    def _raise_fault(self) -> None:
        """Raises on every host what a check in the background has found on one."""
        fault = self._checks.fault
        said = self._transport.gather(fault and encode_error(fault))
        host = next(host for host, each in enumerate(said) if each)
        raise error_from(self._transport, host, said[host]) from cause_of(fault)

    def counts(self, table: np.ndarray) -> np.ndarray:
        """A view of each source's counts: the fields of `Delivered` after the first."""
        return table[_COUNTS : self._first_summary].reshape(-1, _COUNTED)

    def mean_wait_s(self, total: np.ndarray) -> float:
        return int(total[_WAITED_US]) / 1e6 / self._transport.count

    def wait_for(self, missing: list[WindowKey], in_flight: Sequence[SentStatus]) -> None:
        """Exchanges tables, with no batch, until these summaries are known."""
        idle_since = time.perf_counter()
        while True:
            if not self.leaving:
                idle_since = self._reader.wait(
                    list(filter(self._summaries.is_mine, missing)), idle_since
                )
            status = self.write(first=missing)
            self.read(status, self._transport.total(status.table), in_flight)
            if not (missing := [key for key in missing if key not in self._summaries.known]):
                return

    def sync_without_batch(self, in_flight: Sequence[SentStatus]) -> None:
        """For a call that gives no batch, so that a host which is leaving always has a collective to join."""
        table = np.zeros(self._size, np.int64)
        table[_LEAVING] = self.leaving
        self._check_leaving(self._transport.total(table), in_flight)

    def check_all_leaving(self, in_flight: Sequence[SentStatus]) -> None:
        if self.leaving and (total := in_flight[-1].total())[_LEAVING] == self._transport.count:
            self._check_leaving(total, in_flight)

    def _check_leaving(self, total: np.ndarray, in_flight: Sequence[SentStatus]) -> None:
        if total[_LEAVING]:
            counts = {total[_LEAVING], *(sent.total()[_LEAVING] for sent in in_flight)}
            raise AllLeaving() if counts <= {0, self._transport.count} else SomeLeaving()
