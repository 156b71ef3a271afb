"""Makes one batch after another from a position, in step with the other hosts.

For each batch, the loop

1. reads the status table that went with the batch before last, to learn of finished windows;
2. has the schedule plan the batch, and waits for any window whose summary is still unknown;
3. copies this host's rows into a slab, and sends it with a new status table.

Every few steps it also looks ahead, and has the readers start on the windows of coming steps.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from ..base import HostMetrics, PipelineError, StateError, log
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
from .late import LateLoader, late_steps_ahead
from .reader import tell_of_repeats
from .slab import Batch, BatchRows, Slab, TakenRows
from .slow_start import SlowStart, some_of
from .status import DISAGREEMENT, AllLeaving, SentStatus, SomeLeaving, StatusExchange
from .summaries import WindowSummaries
from .transport import BatchExchange, raise_on_all_hosts

T = TypeVar("T")
_TABLES_IN_FLIGHT = 2  # A table is read two steps after it was sent, so that no step waits for it.
_LOOK_EVERY = 4  # steps
_MOST_STEPS_AHEAD = 128
_TOKENS_AHEAD = 16 << 20  # for each reader
# Looking ahead costs in proportion to the rows, so from so many it looks less far and less often.
_LARGE_BATCH = 2048


def steps_ahead(rows: int, row_length: int, readers: int) -> int:
    """Returns how far the look-ahead reaches."""
    most = _MOST_STEPS_AHEAD
    if rows >= _LARGE_BATCH:
        most //= 2
    wanted = _TOKENS_AHEAD * readers // (rows * row_length)
    return min(max(wanted, LEAST_STEPS), most)


class Totals(NamedTuple):
    """A loop's position and counts. It is immutable, so a checkpoint's thread can read it."""

    position: Position
    delivered: np.ndarray  # the fields of `Delivered` for each source, less what is in flight
    in_flight: tuple[SentStatus, ...] = ()
    waited_s: float = 0  # for data: the mean over the hosts
    synchronous_exchanges: int = 0


class HostLoop:
    """Turns the schedule into batches on one host.

    `set_state`, `reset` and `set_weights` replace the loop with a new one. A host is then said to
    be *leaving* the old loop, until all the hosts have seen that they did so at the same step.

    Args:
      digest: Of the starting state, on which all hosts must agree.
      has_windows_of_last: Whether `summaries` comes from the loop that this one replaces.
    """

    def __init__(
        self,
        schedule: Schedule,
        totals: Totals,
        digest: int,
        summaries: WindowSummaries,
        exchange: BatchExchange,
        metrics: HostMetrics,
        checks: SourceChecks,
        has_windows_of_last: bool = False,
    ) -> None:
        self.schedule = schedule
        self.summaries = summaries
        self.reader = summaries.reader
        self.has_windows_of_last = has_windows_of_last
        self.totals = totals._replace(position=totals.position.without_cached_summaries())
        self.last_plan: StepPlan | None = None
        self.end_reason = ""  # why the data has ended with rows left, if it has
        schedule.summaries = summaries.known

        self._settings = schedule.settings
        self._transport = summaries.transport
        self._exchange = exchange
        self._metrics = metrics
        rows = self._settings.batching.rows
        self._status = StatusExchange(summaries, checks, len(schedule.sources), rows, digest)
        self._have_hosts_agreed = self._transport.count == 1  # on the starting state
        self._waited_s = 0.0  # since the last batch
        self._slow_start = SlowStart(metrics)
        self._error: PipelineError | None = None
        # They are forgotten only at the next step, so that `inspect` can look into them.
        self._finished_windows: list[WindowKey] = []

        row_length = exchange.layout.row_format.length
        self._steps_ahead = steps_ahead(rows, row_length, len(self._transport.readers))
        self._lookahead = Lookahead(schedule, self._steps_ahead)
        self._looked_at: int | None = None  # the step
        self._look_every = _LOOK_EVERY
        if rows >= _LARGE_BATCH:
            self._look_every = self._steps_ahead // 3

        self._late: LateLoader | None = None
        if exchange.layout.loads_late:
            self._late = LateLoader(self.reader, self._transport)
        self._late_rows_loaded: object = None  # the last rows that all hosts had loaded in time

    def start(self) -> None:
        """Starts the readers. It runs no collective, and changes nothing that `next` would not."""
        if self._looked_at is None:
            self._look_ahead()

    def next(self) -> Batch | None:
        """Returns None at the end of the data. An error stays until the loop is replaced."""
        try:
            batch = self._unless_failed(self._next)
            if batch is not None:
                self._status.raise_if_all_left(self.totals.in_flight)
                return batch
            self._status.exchange_without_batch(self.totals.in_flight)
        except SomeLeaving:
            self.totals = self.settled()
            self._error = StateError(DISAGREEMENT)
        if self._error:
            raise self._error
        return None

    def before_first_batch(self, collective: Callable[[], T]) -> T:
        """Runs another collective, once the hosts have seen that they start from the same state."""

        def agree_and_run() -> T:
            self._agree_on_start()
            return collective()

        try:
            result = self._unless_failed(agree_and_run)
            if result is not None:
                return result
            self._status.exchange_without_batch(())
        except SomeLeaving:
            self._error = StateError(DISAGREEMENT)
        assert self._error
        raise self._error

    def leave(self) -> None:
        """Notes that another loop has replaced this one. It stops what is no longer needed."""
        self._status.is_leaving = True
        if not self.can_pass_on_windows:
            self.reader.close()

    def confirm_leaving(self) -> Batch | None:
        """Checks that every host has left this loop at the same step, and returns None if so.

        A host that has not is about to run its next collective. This one joins it, so that neither
        hangs. That host reads the status table only two calls later. Until then this returns the
        same batches as it gets, and then all raise.
        """
        try:
            return self.next()
        except AllLeaving:
            self._have_hosts_agreed = False  # So a later call sends no batch.
            return None

    @property
    def can_pass_on_windows(self) -> bool:
        return self._error is None and (self._have_hosts_agreed or self.has_windows_of_last)

    def pass_on_windows(self) -> WindowSummaries:
        """Returns what a loop at the same place in the same data needs to go on with them."""
        self._forget_finished_windows()
        return self.summaries

    def steps_ready(self) -> float:
        """Estimates for how many steps this host has all its rows, up to the look-ahead's reach."""
        wanted = self._lookahead.wanted(self.totals.position)
        for key in wanted.coming:
            is_own = self.summaries.owners.get(key[:4]) == self._transport.index
            if is_own and not self.reader.has(key):
                return min(wanted.steps_until[key], self._steps_ahead)
        return self._steps_ahead

    def settled(self) -> Totals:
        """Returns the totals with nothing in flight. It waits for the devices' last batch."""
        totals = self.totals
        while totals.in_flight:
            totals = self._count_oldest(totals)
        return totals

    def _unless_failed(self, work: Callable[[], T]) -> T | None:
        """Returns None if the loop has failed, before or during the work."""
        if self._error is not None:
            return None
        try:
            return work()
        except PipelineError as error:
            self._error = error
            return None

    def _next(self) -> Batch | None:
        if self._status.is_leaving and not self._have_hosts_agreed:
            return None
        self._slow_start.begin()
        self.start()
        if not self._have_hosts_agreed:
            self._agree_on_start()
            self._have_hosts_agreed = True
        if len(self.totals.in_flight) == _TABLES_IN_FLIGHT:
            self._read_oldest_table()
        position = self.totals.position
        if 0 < self._settings.max_steps <= position.step + position.padded:
            return None

        position, plan = self._plan_step_past_skipped()
        before = self.totals.position
        if plan.is_end:
            self._report_end(before, position)
            if not self._settings.pad_after_end:
                self._commit(self.totals._replace(position=position), plan)
                return None
            position = dataclasses.replace(position, padded=position.padded + 1)
        with self._metrics.stage("exchange"):
            return self._send(position, plan, self._settings.batching.rows_at(before.step))

    def _read_oldest_table(self) -> None:
        oldest = self.totals.in_flight[0]
        with self._metrics.stage("devices"):
            total = oldest.total()
            self._status.read(oldest.status, total, self.totals.in_flight)
        if self._status.all_have_late_fields(total):
            self._late_rows_loaded = oldest.late_rows
        self.totals = self._count_oldest(self.totals)

    def _plan_step_past_skipped(self) -> tuple[Position, StepPlan]:
        """Passes over `skip_steps`, and returns the next step's plan and the position after it."""
        while True:
            step = self.totals.position.step // self._settings.batching.per_step
            is_skipped = any(first <= step <= last for first, last in self._settings.skip_steps)
            position, plan = self._plan_step()
            if plan.is_end or not is_skipped:
                return position, plan
            position = dataclasses.replace(position, skipped=position.skipped + 1)
            self._commit(self.totals._replace(position=position), plan)

    def _plan_step(self) -> tuple[Position, StepPlan]:
        """Plans the next step, and waits for any summaries that it lacks."""
        empty_since: dict[int, float] = {}  # for each source whose last windows had no row
        while True:
            try:
                with self._metrics.stage("schedule"):
                    self._forget_finished_windows()
                    if self.totals.position.step >= (self._looked_at or 0) + self._look_every:
                        self._look_ahead()
                    return self.schedule.advance(self.totals.position)
            except MissingSummaries as missing:
                keys = missing.keys
            except FailedWindow as failed:
                error = None
                if self.summaries.is_mine(failed.key):
                    error = self.reader.explain(failed.key)
                raise_on_all_hosts(self._transport, error)
                raise
            self._wait_for_missing(keys, empty_since)

    def _wait_for_missing(self, keys: list[WindowKey], empty_since: dict[int, float]) -> None:
        self.summaries.want(keys, self.totals.position.step)
        self.reader.start(keys)
        self._look_ahead()
        now = time.perf_counter()
        for key in keys:
            since = empty_since.setdefault(key.source, now)
            if self.summaries.is_mine(key):
                self.reader.fail_if_no_rows(key, since)
        self._wait_for(keys)
        with_rows = {key.source for key in keys if self.summaries.known[key].rows}
        still_empty = {key.source for key in keys} - with_rows
        for source in empty_since.keys() - still_empty:
            del empty_since[source]

    def _agree_on_start(self) -> None:
        """Exchanges one status table, which fails if the hosts start from different states."""
        self._wait_for(keys=[])

    def _wait_for(self, keys: list[WindowKey]) -> None:
        start = time.perf_counter()
        with self._metrics.stage("wait"):
            self._status.wait_for(keys, self.totals.in_flight, self._tell_of_slow_start)
        self._waited_s += time.perf_counter() - start
        self._count_synchronous_exchange()

    def _tell_of_slow_start(self, own_missing: list[WindowKey]) -> None:
        if self.last_plan is not None or not own_missing:
            return
        names = dict.fromkeys(self.schedule.sources[key.source].name for key in own_missing)
        self._slow_start.tell(lambda: f"making the first rows of {some_of(list(names))}")

    def _count_synchronous_exchange(self) -> None:
        count = self.totals.synchronous_exchanges + 1
        self.totals = self.totals._replace(synchronous_exchanges=count)

    def _look_ahead(self) -> None:
        position = self.totals.position
        wanted = self._lookahead.wanted(position)
        self.summaries.keep(wanted.entered, position.step)
        self.summaries.want(wanted.coming, position.step)
        forgotten = self.summaries.forget_unwanted(position.step - 2 * self._steps_ahead)
        if forgotten:
            self.totals = self.totals._replace(
                position=position.without_cached_summaries(forgotten)
            )
        self.reader.start()
        self._looked_at = position.step

    def _forget_finished_windows(self) -> None:
        self.summaries.finish(self._finished_windows)
        self._finished_windows = []

    def _send(self, position: Position, plan: StepPlan, rows: int) -> Batch:
        """Sends this host's rows of a batch of `rows`, and moves on to `position`."""
        takes = plan.takes
        is_own = takes.hosts == self._transport.index
        readers = takes.hosts.repeat(takes.sizes)
        destinations = plan.destinations[readers == self._transport.index]
        batch_rows = BatchRows(batch=rows, hosts=readers, destinations=plan.destinations)
        slab = self._exchange.new_slab(batch_rows, destinations)

        late_rows = None
        has_late_fields = False
        if self._late:
            self._fill_late_fields(self._late, slab, plan)
            coming = self._coming_plans(position)
            self._late.start(coming)
            if len(coming) >= _TABLES_IN_FLIGHT:
                plan_when_read = coming[_TABLES_IN_FLIGHT - 1]
                late_rows = list(plan_when_read.taken())
                has_late_fields = self._late.is_loaded(plan_when_read)

        self._status.add_to_digest(plan.source_rows)
        in_flight = self.totals.in_flight
        status = self._status.write(
            asked_already=in_flight[-1].status.asked if in_flight else (),
            waited_s=self._waited_s,
            has_late_fields=has_late_fields,
        )
        self._waited_s = 0
        if len(destinations):
            own = [
                TakenRows(self.reader.window(key).rows, source=key[0], first=first, stop=stop)
                for key, first, stop in plan.taken(is_own)
            ]
            self._exchange.layout.fill(slab, own, destinations)
            _add_counts(self._status.counts(status.table), own)
        sent = self._exchange.send(slab, batch_rows, status.table)

        delivered = self.totals.delivered.copy()
        delivered[:, 0] += plan.source_rows
        capacity = position.capacity + rows * self._exchange.layout.row_format.length
        totals = self.totals._replace(
            position=dataclasses.replace(position, capacity=capacity),
            delivered=delivered,
            in_flight=(*in_flight, SentStatus(status, sent.total, late_rows)),
        )
        self._commit(totals, plan)
        return sent.batch

    def _fill_late_fields(self, late: LateLoader, slab: Slab, plan: StepPlan) -> None:
        is_loaded_everywhere = self._late_rows_loaded == list(plan.taken())
        if not is_loaded_everywhere and self._transport.count > 1:
            self._count_synchronous_exchange()
        self._exchange.layout.fill_late(slab, late.take(plan, is_loaded_everywhere))

    def _coming_plans(self, position: Position) -> list[StepPlan]:
        """Plans the few steps whose late fields should be loading, as far as is possible yet."""
        plans = []
        # Whatever stops it here is met again at its own step.
        with contextlib.suppress(MissingSummaries, FailedWindow, PipelineError):
            for _ in range(late_steps_ahead(self._transport.count)):
                position, plan = self.schedule.advance(position)
                if plan.is_end:
                    break
                plans.append(plan)
        return plans

    def _commit(self, totals: Totals, plan: StepPlan) -> None:
        self.totals = totals
        self.last_plan = plan
        self._finished_windows = plan.finished
        tell_of_repeats(plan.repeated)

    def _count_oldest(self, totals: Totals) -> Totals:
        """Adds the counts of the oldest table in flight to the totals."""
        total = totals.in_flight[0].total()
        delivered = totals.delivered.copy()
        delivered[:, 1:] += self._status.counts(total)
        return totals._replace(
            delivered=delivered,
            in_flight=totals.in_flight[1:],
            waited_s=totals.waited_s + self._status.mean_wait_s(total),
        )

    def _report_end(self, before: Position, position: Position) -> None:
        if self._status.is_leaving:
            return
        dropped = position.dropped - before.dropped
        if dropped > 0:
            log.warning("drop_remainder: dropping the last %d rows.", dropped)
        if self.last_plan is None or not self.last_plan.is_end:
            self.end_reason = explain_end(self.schedule, position)
            if self.end_reason:
                log.warning("%s", self.end_reason)


def _add_counts(counts: np.ndarray, takes: list[TakenRows]) -> None:
    """Adds the tokens, documents and so on of these rows to the counts of their sources."""
    before = np.array([take.rows.counts[take.first] for take in takes])
    after = np.array([take.rows.counts[take.stop] for take in takes])
    np.add.at(counts, [take.source for take in takes], after - before)
