"""Runs the schedule from one position on, in step with the other hosts."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.errors import DataError, PipelineError, StateError, cause_of, log
from input_pipeline.feed.ledger import Ledger
from input_pipeline.feed.links import POLL_S, Outlet, Peers, error_of
from input_pipeline.feed.table import DIGEST, LEAVING, WAITED_US, Sent, Table
from input_pipeline.feed.windows import Windows
from input_pipeline.meter import Meter
from input_pipeline.schedule.lookahead import LEAST_STEPS, Lookahead
from input_pipeline.schedule.schedule import Position, Rules, Schedule, Step
from input_pipeline.schedule.stream import Failed, Missing, Stream
from input_pipeline.summary import Key

_LOOK_EVERY = 4  # steps
_MOST_STEPS_AHEAD = 128
_TOKENS_AHEAD = 16 << 20  # for each reader
_DISAGREEMENT = (
    "The hosts disagree about the stream. Every host must restore the same state, call set_state and reset at the same "
    "step, and get the same weights from a weight function."
)


class _AllLeaving(Exception):
    """Every host has replaced this feed."""


class _SomeLeaving(Exception):
    """Some hosts have replaced this feed, and others have not."""


@dataclass(frozen=True)
class Course:
    """What the feed does beyond the schedule."""

    skip: Sequence[tuple[int, int]] = ()
    pad_after_end: bool = False
    most_steps: int = 0  # 0: no limit
    stall_timeout_s: float = 600


class Progress(NamedTuple):
    """Replaced as a whole, so that any thread may read it."""

    position: Position
    delivered: np.ndarray  # for each source: rows, tokens, documents and truncated tokens; less those in `sent`
    sent: tuple[Sent, ...] = ()
    waited_s: float = 0  # for data: the mean over the hosts
    synchronous: int = 0  # exchanges


class Feed:
    def __init__(
        self,
        streams: Sequence[Stream],
        rules: Rules,
        course: Course,
        progress: Progress,
        digest: int,
        peers: Peers,
        outlet: Outlet,
        windows: Windows | None,
        meter: Meter,
    ) -> None:
        self.progress, self.windows = progress, windows
        self.last_step: Step | None = None
        self._rules, self._course, self._digest = rules, course, digest
        self._peers, self._outlet, self._meter = peers, outlet, meter
        readers = len(peers.readers)
        ahead = _TOKENS_AHEAD * readers // (rules.batching.rows * outlet.width)
        ahead = min(max(ahead, LEAST_STEPS), _MOST_STEPS_AHEAD)
        self._me = peers.readers.index(peers.index) if peers.index in peers.readers else -1
        self.ledger = Ledger(readers, self._me, windows, 2 * ahead)
        self.schedule = Schedule(streams, rules, self.ledger.summaries)
        self._lookahead = Lookahead(self.schedule, ahead, course.most_steps)
        self._table = Table(len(streams), rules.batching.rows)
        self._looked_at: int | None = None
        self._agreed = peers.count == 1
        self._leaving = False
        self._waited_s = 0.0
        self._error: PipelineError | None = None
        self._finished: list[Key] = []

    def start(self) -> None:
        """Starts the readers. It runs no collective, and changes nothing that `next` would not."""
        if self._looked_at is None:
            self._look_ahead()

    def next(self) -> Any:
        """The next batch, or None at the end of the data. An error stays until the feed is replaced."""
        try:
            try:
                if self._error is None and (batch := self._next()) is not None:
                    if self._leaving and (total := self.progress.sent[-1].total())[LEAVING] == self._peers.count:
                        self._check_leaving(total)
                    return batch
            except PipelineError as error:
                self._error = error
            # Every call runs a collective, so that a host which is leaving always has one to join.
            self._check_leaving(self._peers.total(self._table.write(0, 0, self._leaving, [])))
        except _SomeLeaving:
            self.progress, self._error = self.totals(), StateError(_DISAGREEMENT)
        if self._error:
            raise self._error
        return None

    def leave(self) -> None:
        """Notes that another feed has replaced this one, and stops what `hand_over` will not need."""
        self._leaving = True
        if self._error or not self._agreed:
            self.close()

    def hand_over(self) -> Any:
        """Joins the collective that the others run next, and returns None if they are all leaving too.

        If some are not, they read that from the table only two calls later. Until then this returns the same batches
        as they get, so that none hangs; then all raise.
        """
        try:
            return self.next()
        except _AllLeaving:
            return None

    def totals(self) -> Progress:
        """The progress, with the tables on their way counted in. Waits for the devices to finish the last batch."""
        progress = self.progress
        while progress.sent:
            progress = self._count(progress)
        return progress

    def at_limit(self) -> bool:
        position = self.progress.position
        return 0 < self._course.most_steps <= position.step + position.padded

    def close(self) -> None:
        if self.windows:
            self.windows.close()

    def _next(self) -> Any:
        if self._leaving and not self._agreed:
            return None
        self.start()
        if not self._agreed:
            self._synchronize([])
            self._agreed = True
        if len(self.progress.sent) == 2:
            with self._meter.stage("devices"):
                self._learn(self.progress.sent[0])
            self.progress = self._count(self.progress)
        batching, course = self._rules.batching, self._course
        while True:
            before = self.progress.position
            if self.at_limit():
                return None
            position, step = self._advance()
            number = before.step // batching.per_step
            if not step.takes or not any(first <= number <= last for first, last in course.skip):
                break
            self._commit(dataclasses.replace(position, skipped=position.skipped + 1), step)
        rows = batching.rows_at(before.step)
        if not step.takes:
            if not self._leaving:
                self._report_end(before, position)
            if not course.pad_after_end:
                self._commit(position, step)
                return None
            position = dataclasses.replace(position, padded=position.padded + 1)
        with self._meter.stage("exchange"):
            batch, sent, delivered = self._send(step, rows)
        self._commit(dataclasses.replace(position, slots=position.slots + rows), step, delivered, (sent,))
        return batch

    def _commit(self, position: Position, step: Step, rows: np.ndarray | int = 0, sent: tuple[Sent, ...] = ()) -> None:
        now = self.progress
        self.progress = now._replace(position=position, delivered=now.delivered + rows, sent=now.sent + sent)
        self.last_step, self._finished = step, step.finished

    def _report_end(self, before: Position, position: Position) -> None:
        if position.dropped > before.dropped:
            log.warning("drop_remainder: dropping the last %d rows.", position.dropped - before.dropped)
        if (self.last_step is None or self.last_step.takes) and (names := self.schedule.leftovers(position)):
            log.warning("The data ends here, since the sources with rows left have weight 0: %s.", names)

    def _look_ahead(self) -> None:
        position = self.progress.position
        self.ledger.want(self._lookahead.wanted(position), position.step)
        self.ledger.sweep(position.step)
        self._looked_at = position.step

    def _advance(self) -> tuple[Position, Step]:
        position, barren_since = self.progress.position, dict[int, float]()
        while True:
            try:
                with self._meter.stage("schedule"):
                    self.ledger.finish(self._finished)  # only now, so that a tool can look into the last batch
                    self._finished = []
                    if position.step >= (self._looked_at or 0) + _LOOK_EVERY:
                        self._look_ahead()
                    return self.schedule.advance(position)
            except Missing as missing:
                keys = missing.keys
            except Failed as failed:
                raise self._explain(failed.key) from self._cause(failed.key)
            self.ledger.want(keys, position.step)
            self._look_ahead()
            start = time.perf_counter()
            for key in keys:
                overdue = start - barren_since.get(key[0], start) > self._course.stall_timeout_s
                if overdue and self.windows and self.ledger.is_mine(key):
                    self.windows.give_up_as_barren(key, self._course.stall_timeout_s)
            self._synchronize(keys)
            fruitful = {key[0] for key in keys if self.ledger.summaries[key].rows}
            barren_since = {key[0]: barren_since.get(key[0], start) for key in keys if key[0] not in fruitful}

    def _cause(self, key: Key) -> BaseException | None:
        return cause_of(self.windows.error(key)) if self.windows and self.ledger.is_mine(key) else None

    def _explain(self, key: Key) -> PipelineError:
        peers, mine = self._peers, self.windows and self.ledger.is_mine(key)
        said = peers.gather(self.windows.explain(key, self._rules.max_bad_records) if self.windows and mine else None)
        reader = peers.readers[self.ledger.owners[key[:3]]]
        return error_of(peers, reader, said[reader])

    def _synchronize(self, missing: list[Key]) -> None:
        """Exchanges tables, with no batch, until the missing summaries are known."""
        start, timeout = time.perf_counter(), self._course.stall_timeout_s
        with self._meter.stage("wait"):
            deadline, progress = start + timeout, self._meter.progress()
            while True:
                if self.windows and not self._leaving:
                    mine = [key for key in missing if self.ledger.is_mine(key)]
                    late = self.windows.wait(mine, max(0, min(POLL_S, deadline - time.perf_counter())))
                    if len(late) < len(mine) or progress < self._meter.progress():
                        deadline, progress = time.perf_counter() + timeout, self._meter.progress()
                    for key in late if time.perf_counter() >= deadline else ():
                        self.windows.give_up(key, self._stalled(key))
                asked = self.ledger.to_ask(self._table.places, first=missing)
                table, digest = self._write(asked, 0)
                total = self._peers.total(table)
                self._learn(Sent(asked, digest, lambda total=total: total))  # type: ignore[misc]
                if not (missing := [key for key in missing if key not in self.ledger.summaries]):
                    break
        self._waited_s += time.perf_counter() - start
        self.progress = self.progress._replace(synchronous=self.progress.synchronous + 1)

    def _stalled(self, key: Key) -> DataError:
        path = self._meter.oldest_read()
        doing = f"waiting for {path}" if path else f"working on the source {self.schedule.streams[key[0]].name!r}"
        return DataError(
            f"The reader on host {self._peers.processes[self._peers.index]} has stalled: it is still {doing} after "
            f"data_stall_timeout_s={self._course.stall_timeout_s:g}. Check the storage, or raise the timeout."
        )

    def _write(self, asked: list[Key], waited_s: float) -> tuple[np.ndarray, int]:
        windows, ledger = self.windows, self.ledger
        summaries = [windows.summary(key) if ledger.is_mine(key) else None for key in asked] if windows else []
        digest = hash((self._digest, *asked)) % (1 << 31)  # Python does not salt the hash of integers.
        return self._table.write(digest, waited_s, self._leaving, summaries), digest

    def _learn(self, sent: Sent) -> None:
        total = sent.total()
        self._check_leaving(total)
        if total[DIGEST] != sent.digest * self._peers.count:
            raise StateError(_DISAGREEMENT)
        for key, summary in self._table.summaries(total, sent.asked):
            self.ledger.learn(key, summary)

    def _check_leaving(self, total: np.ndarray) -> None:
        if total[LEAVING]:
            counts = {total[LEAVING], *(sent.total()[LEAVING] for sent in self.progress.sent)}
            raise _AllLeaving if counts <= {0, self._peers.count} else _SomeLeaving

    def _count(self, progress: Progress) -> Progress:
        total, delivered = progress.sent[0].total(), progress.delivered.copy()
        delivered[:, 1:] += self._table.counts(total)
        waited_s = progress.waited_s + int(total[WAITED_US]) / 1e6 / self._peers.count
        return progress._replace(delivered=delivered, sent=progress.sent[1:], waited_s=waited_s)

    def _send(self, step: Step, rows: int) -> tuple[Any, Sent, np.ndarray]:
        owners, me = self.ledger.owners, self._me
        by_reader, by_source = [0] * len(self._peers.readers), [0] * len(self.schedule.streams)
        mine, at = [], 0
        for key, first, count in step.takes:
            by_reader[owner := owners[key[:3]]] += count
            by_source[key[0]] += count
            if owner == me:
                mine.append((key, first, count, at))
            at += count
        self._digest = hash((self._digest, *by_source))
        asked = self.ledger.to_ask(self._table.places, but=self.progress.sent[-1].asked if self.progress.sent else ())
        table, digest = self._write(asked, self._waited_s)
        self._waited_s = 0
        most = max(by_reader)
        slab = self._outlet.slab(rows, most, by_reader[me] if mine else 0)
        if mine:
            self._fill(slab, mine, step.places.tolist(), self._table.counts(table))
        batch, total = self._outlet.send(slab, rows, most, table)
        delivered = np.zeros_like(self.progress.delivered)
        delivered[:, 0] = by_source
        return batch, Sent(asked, digest, total), delivered

    def _fill(
        self, slab: np.ndarray, takes: list[tuple[Key, int, int, int]], places: list[int], counts: np.ndarray
    ) -> None:
        assert self.windows
        width, alone = self._outlet.width, self._peers.count == 1
        # A memoryview copies without giving up the GIL, which this thread would wait for after every row.
        words, stride, row = slab.reshape(-1).data, slab.shape[1], 0
        for key, first, count, at in takes:
            rows = self.windows[key].rows
            tokens, marks, offsets = rows.tokens.data, rows.marks.data, rows.offsets
            counts[key[0]] += rows.counts[first + count] - rows.counts[first]
            for i in range(count):
                place, start, stop = places[at + i], offsets[first + i], offsets[first + i + 1]
                to = stride * (place if alone else row)
                words[to : to + stop - start] = tokens[start:stop]
                words[to + width : to + width + stop - start] = marks[start:stop]
                words[to + stride - 2], words[to + stride - 1] = key[0] + 1, place + 1
                row += 1
