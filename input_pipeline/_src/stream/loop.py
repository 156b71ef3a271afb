"""Runs the schedule from one position on, in step with the other hosts."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from ..base import HostMetrics, PipelineError, StateError, cause_of, log
from ..schedule import (
    LEAST_STEPS,
    FailedWindow,
    Lookahead,
    MissingSummaries,
    Position,
    Schedule,
    StepPlan,
)
from ..windows import WindowKey
from .checks import SourceChecks
from .ending import explain_end
from .late import LateLoader
from .reader import Reader, tell_of_repeats
from .slab import Batch, SlabSize, TakenRows
from .status import DISAGREEMENT, AllLeaving, SentStatus, SomeLeaving, StatusExchange
from .summaries import WindowSummaries
from .transport import BatchExchange, Transport, encode_error, error_from

T = TypeVar("T")
_LOOK_EVERY = 4  # steps
_LARGE_BATCH = 2048  # rows. Looking ahead costs in proportion to them, so it then looks less far and less often.
_MOST_STEPS_AHEAD = 128
_TOKENS_AHEAD = 16 << 20  # for each reader


def steps_ahead(rows: int, row_length: int, readers: int) -> int:
    most = _MOST_STEPS_AHEAD // (1 + (rows >= _LARGE_BATCH))
    return min(max(_TOKENS_AHEAD * readers // (rows * row_length), LEAST_STEPS), most)


class Totals(NamedTuple):
    """A loop's position and counts. It is immutable, so that a checkpoint's thread can read it safely."""

    position: Position
    delivered: np.ndarray  # the fields of `Delivered` for each source, less what is in flight
    in_flight: tuple[SentStatus, ...] = ()
    waited_s: float = 0  # for data: the mean over the hosts
    synchronous_exchanges: int = 0


class HostLoop:
    """Turns the schedule into batches on one host. `digest` is of the starting state, on which all hosts must agree."""

    def __init__(
        self,
        schedule: Schedule,
        totals: Totals,
        digest: int,
        transport: Transport,
        exchange: BatchExchange,
        reader: "Reader | HostLoop",
        metrics: HostMetrics,
        checks: SourceChecks,
    ) -> None:
        """In the place of a reader it may get the loop that it replaces, and then goes on with that one's windows."""
        self.schedule, self.is_heir = schedule, isinstance(reader, HostLoop)
        self.totals = totals._replace(position=totals.position.without_notes())
        self.last_plan: StepPlan | None = None
        self.end_reason = ""  # why the data has ended with rows left, if it has
        self._settings, self._transport, self._exchange, self._metrics = (
            schedule.settings,
            transport,
            exchange,
            metrics,
        )
        rows = self._settings.batching.rows
        ahead = steps_ahead(rows, exchange.layout.row_format.length, len(transport.readers))
        self.summaries: WindowSummaries = (
            reader.bequeath()
            if isinstance(reader, HostLoop)
            else WindowSummaries(transport, reader, {}, patience_steps=2 * ahead)
        )
        self.reader, schedule.summaries = self.summaries.reader, self.summaries.known
        self._lookahead = Lookahead(schedule, ahead)
        self._status = StatusExchange(self.summaries, checks, len(schedule.sources), rows, digest)
        self._looked_at: int | None = None
        self._look_every = ahead // 3 if rows >= _LARGE_BATCH else _LOOK_EVERY
        self._agreed = transport.count == 1
        self._waited_s = 0.0
        self._error: PipelineError | None = None
        self._finished: list[WindowKey] = []
        self._late = (
            LateLoader(self.reader, transport, exchange) if exchange.layout.loads_late else None
        )

    def start(self) -> None:
        """Starts the readers. It runs no collective, and changes nothing that `next` would not."""
        if self._looked_at is None:
            self._look_ahead()

    def next(self) -> Batch | None:
        """None at the end of the data. An error stays until the loop is replaced."""
        try:
            try:
                if self._error is None and (batch := self._next()) is not None:
                    self._status.check_all_leaving(self.totals.in_flight)
                    return batch
            except PipelineError as error:
                self._error = error
            self._status.sync_without_batch(self.totals.in_flight)
        except SomeLeaving:
            self.totals, self._error = self.settled(), StateError(DISAGREEMENT)
        if self._error:
            raise self._error
        return None

    def before_first_batch(self, collective: Callable[[], T]) -> T:
        """Runs another collective, once the hosts have seen that they start from the same state."""
        try:
            try:
                if self._error is None:
                    self._wait_for([])
                    return collective()
            except PipelineError as error:
                self._error = error
            self._status.sync_without_batch(())
        except SomeLeaving:
            self._error = StateError(DISAGREEMENT)
        assert self._error
        raise self._error

    def leave(self) -> None:
        """Notes that another loop has replaced this one, and stops what `hand_over` will not need."""
        self._status.leaving = True
        if not self.can_bequeath:
            self.reader.close()

    @property
    def can_bequeath(self) -> bool:
        return self._error is None and (self._agreed or self.is_heir)

    def bequeath(self) -> WindowSummaries:
        self.summaries.finish(self._finished)
        self._finished = []
        return self.summaries

    def hand_over(self) -> Batch | None:
        """Joins the collective that the others run next, and returns None if they are all leaving too.

        If some are not, they read that from the status only two calls later. Until then this returns the same batches
        as they get, so that none hangs. Then all raise.
        """
        try:
            return self.next()
        except AllLeaving:
            self._agreed = (
                False  # The others have left too, so a later `hand_over` must send no batch.
            )
            return None

    def settled(self) -> Totals:
        """The totals with nothing in flight. It waits for the devices to finish the last batch."""
        totals = self.totals
        while totals.in_flight:
            totals = self._count_oldest(totals)
        return totals

    def at_limit(self) -> bool:
        return (
            0 < self._settings.max_steps <= self.totals.position.step + self.totals.position.padded
        )

    def _next(self) -> Batch | None:
        if self._status.leaving and not self._agreed:
            return None
        self.start()
        if not self._agreed:
            self._wait_for([])
            self._agreed = True
        if len(in_flight := self.totals.in_flight) == 2:
            with self._metrics.stage("devices"):
                self._status.read(in_flight[0].status, in_flight[0].total(), in_flight)
            self.totals = self._count_oldest(self.totals)
        if self.at_limit():
            return None
        while True:
            before = self.totals.position
            position, plan = self._advance()
            step = before.step // self._settings.batching.per_step
            if plan.is_end or not any(
                first <= step <= last for first, last in self._settings.skip_steps
            ):
                break
            position = dataclasses.replace(position, skipped=position.skipped + 1)
            self._commit(self.totals._replace(position=position), plan)
        if plan.is_end:
            self._report_end(before, position)
            if not self._settings.pad_after_end:
                self._commit(self.totals._replace(position=position), plan)
                return None
            position = dataclasses.replace(position, padded=position.padded + 1)
        with self._metrics.stage("exchange"):
            return self._send(position, plan, self._settings.batching.rows_at(before.step))

    def _advance(self) -> tuple[Position, StepPlan]:
        """Plans the next step, and waits for any summaries that it lacks."""
        position, empty_since = self.totals.position, dict[int, float]()
        while True:
            try:
                with self._metrics.stage("schedule"):
                    self.summaries.finish(
                        self._finished
                    )  # They were kept so that `inspect` can look into them.
                    self._finished = []
                    if position.step >= (self._looked_at or 0) + self._look_every:
                        self._look_ahead()
                    return self.schedule.advance(self.totals.position)
            except MissingSummaries as missing:
                keys = missing.keys
            except FailedWindow as failed:
                error = (
                    self.reader.explain(failed.key) if self.summaries.is_mine(failed.key) else None
                )
                said = self._transport.gather(error and encode_error(error))
                owner = self.summaries.owners[failed.key.bundle_key]
                raise error_from(self._transport, owner, said[owner]) from cause_of(error)
            self.summaries.want(keys, position.step)
            self.reader.start(keys)
            self._look_ahead()
            start = time.perf_counter()
            for key in filter(self.summaries.is_mine, keys):
                self.reader.fail_if_no_rows(key, empty_since.get(key.source, time.perf_counter()))
            self._wait_for(keys)
            fruitful = {key.source for key in keys if self.summaries.known[key].rows}
            empty_since = {
                source: empty_since.get(source, start)
                for source in {k.source for k in keys} - fruitful
            }

    def _look_ahead(self) -> None:
        position = self.totals.position
        wanted = self._lookahead.wanted(position)
        self.summaries.keep(wanted.entered, position.step)
        self.summaries.want(wanted.coming, position.step)
        if forgotten := self.summaries.sweep(position.step):
            self.totals = self.totals._replace(position=position.without_notes(forgotten))
        self.reader.start()
        self._looked_at = position.step

    def _wait_for(self, keys: list[WindowKey]) -> None:
        start = time.perf_counter()
        with self._metrics.stage("wait"):
            self._status.wait_for(keys, self.totals.in_flight)
        self._waited_s += time.perf_counter() - start
        self.totals = self.totals._replace(
            synchronous_exchanges=self.totals.synchronous_exchanges + 1
        )

    def _send(self, position: Position, plan: StepPlan, rows: int) -> Batch:
        is_own, size, destinations = self._share_of(plan, rows)
        slab = (
            self._late.finish(plan, size, destinations)
            if self._late
            else self._exchange.new_slab(size, destinations)
        )
        self._status.note(plan.source_rows)
        in_flight = self.totals.in_flight
        status = self._status.write(
            but=in_flight[-1].status.asked if in_flight else (), waited_s=self._waited_s
        )
        counts = self._status.counts(status.table)
        if len(destinations):
            own = [
                TakenRows(self.reader.window(key).rows, key[0], *extent)
                for key, *extent in plan.taken(is_own)
            ]
            self._exchange.layout.fill(slab, own, destinations)
            added = np.array(
                [(take.rows.counts[take.first], take.rows.counts[take.stop]) for take in own]
            )
            np.add.at(counts, [take.source for take in own], added[:, 1] - added[:, 0])
        sent, delivered = (
            self._exchange.send(slab, size, status.table),
            self.totals.delivered.copy(),
        )
        delivered[:, 0] += plan.source_rows
        capacity = position.capacity + rows * self._exchange.layout.row_format.length
        position = dataclasses.replace(position, capacity=capacity)
        self._waited_s = 0
        in_flight += (SentStatus(status, sent.total),)
        self._commit(
            self.totals._replace(position=position, delivered=delivered, in_flight=in_flight), plan
        )
        if self._late and not plan.is_end:
            with contextlib.suppress(
                MissingSummaries, FailedWindow, PipelineError
            ):  # The next call will meet them.
                _, plan = self.schedule.advance(position)
                self._late.start(
                    plan, *self._share_of(plan, self._settings.batching.rows_at(position.step))[1:]
                )
        return sent.batch

    def _share_of(self, plan: StepPlan, rows: int) -> tuple[np.ndarray, SlabSize, np.ndarray]:
        """Which takes are this host's, the size of the slabs, and where this host's rows go."""
        takes, is_own = plan.takes, plan.takes.hosts == self._transport.index
        size = SlabSize(rows, int(np.bincount(takes.hosts, takes.sizes).max(initial=0)))
        return is_own, size, plan.destinations[is_own.repeat(takes.sizes)]

    def _commit(self, totals: Totals, plan: StepPlan) -> None:
        self.totals = totals
        self.last_plan, self._finished = plan, plan.finished
        tell_of_repeats(plan.repeated)

    def _count_oldest(self, totals: Totals) -> Totals:
        total, delivered = totals.in_flight[0].total(), totals.delivered.copy()
        delivered[:, 1:] += self._status.counts(total)
        waited_s = totals.waited_s + self._status.mean_wait_s(total)
        return totals._replace(
            delivered=delivered, in_flight=totals.in_flight[1:], waited_s=waited_s
        )

    def _report_end(self, before: Position, position: Position) -> None:
        if self._status.leaving:
            return
        if position.dropped > before.dropped:
            log.warning(
                "drop_remainder: dropping the last %d rows.", position.dropped - before.dropped
            )
        if self.last_plan is None or not self.last_plan.is_end:
            self.end_reason = explain_end(self.schedule, position)
            if self.end_reason:
                log.warning("%s", self.end_reason)
