"""One host's view of the stream of batches, whose position can be saved, set and rewound."""

import dataclasses
import functools
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..base import Json, peak_memory
from ..config import DataSettings, SourceSpec
from ..sources import TaskFactory
from ..state import State, check_keys, codec, refuse_doubtful_renaming
from ..storage import Storage
from ..workers import Resources
from .checks import SourceChecks
from .diagnosis import Situation
from .loop import HostLoop
from .memory import least_bytes
from .opening import SourceOpener
from .restoring import access_in, needs_listing, restore
from .settling import has_changes, settle
from .slab import Batch
from .sources import ListedSources
from .stats import stats_of
from .transport import BatchExchange, Transport, on_all_hosts
from .weights import check_some_weight, checked_weights, with_weights

_ALWAYS_COUNTED = ("requests", "bytes", "retries", "hedged_reads", "replaced_workers")


class _Current(NamedTuple):
    """Orbax's threads read these at any time, so they are replaced together."""

    start: State
    loop: HostLoop  # which began at `start`


class _Unlisted(NamedTuple):
    """A state whose files the readers must list before the stream can move to it."""

    saved: State
    weights: tuple[Mapping[str, float] | None, ...] = ()  # that `set_weights` has been given since

    def with_calls(self, state: State) -> State:
        for weights in self.weights:
            state = with_weights(state, weights)
        return state


class HostStream:
    """Making one starts to list the sources, and `open` finishes that.

    Only `open` and `next` are collectives. Whatever the other methods need of other hosts is put
    off until the next call of `next`.

    Attributes:
      data: The sources, as the current state has them laid out.
    """

    def __init__(
        self, settings: DataSettings, transport: Transport, tasks: TaskFactory, resources: Resources
    ) -> None:
        self.settings = settings
        self.tasks = tasks
        self.resources = resources
        self.metrics = tasks.tokenizer.storage.metrics
        resources.hold()
        self._transport = transport
        self._storage = Storage(settings.storage, self.metrics)
        self._opener = SourceOpener(settings, transport, self._storage, tasks, state=None)
        self._lock = threading.RLock()
        self._is_open = False

        self._checks = SourceChecks(transport)
        self._has_checks_to_start = settings.is_training
        self._evaluation: HostStream | None = None
        # Of evaluation: the access of the sources of training whose held-out parts it reads.
        self._held_out_access: dict[str, str] = {}

        # What `next` must see to first:
        self._left_loop: HostLoop | None = None  # The other hosts must have left it too.
        self._unlisted: _Unlisted | None = None
        self._has_changes = False  # of recipe, whose remainders must be found

    def open(self, exchange: BatchExchange) -> None:
        self._exchange = exchange
        self._listed = self._opener.finish()  # the sources as a new run has them
        self.data = self._listed
        on_all_hosts(self._transport, self._reserve_memory, quick=True)
        start = self.data.beginning()
        self._current = _Current(start, self._new_loop(start))
        self._is_open = True

    @property
    def loop(self) -> HostLoop:
        return self._current.loop

    def pair_with(self, evaluation: "HostStream") -> None:
        """Has evaluation's sources checked with training's, and its hold-outs cut as theirs are."""
        self._evaluation = evaluation
        access = _access_of(self.data)
        held_out = [each for each in evaluation.data.sources if each.spec.is_held_out]
        if any(each.listing.access != access[each.spec.name] for each in held_out):
            evaluation.hold_out_as(access)

    def next(self) -> Batch | None:
        """Returns the next batch, or None at the end of the data."""
        with self._lock:
            if self._left_loop:
                batch = self._left_loop.confirm_leaving()
                if batch is not None:
                    return batch
                if self._left_loop.reader is not self.loop.reader:
                    self._left_loop.reader.close()
                self._left_loop = None
            self._list_again_if_needed()
            if self._has_changes:
                self._settle_changes()
            batch = self.loop.next()
            if batch is not None and self._has_checks_to_start:
                self._start_checks()
            return batch

    def get_state(self) -> dict[str, Json]:
        unlisted = self._unlisted
        if unlisted:
            return codec.encode(unlisted.with_calls(unlisted.saved))
        start, loop = self._current
        totals = loop.settled()
        return codec.encode(start.advanced(totals.position, totals.delivered))

    def set_state(self, state: dict[str, Json]) -> None:
        """Moves to a saved state. If it raises, the stream stays as it was."""
        saved = self._listed.decode_state(state)
        check_keys(saved, self.settings.fixed_keys)
        refuse_doubtful_renaming(self._listed.beginning().sources, saved.sources)
        with self._lock:
            if needs_listing(self._listed, saved):
                self._leave_loop()
                self._unlisted = _Unlisted(saved)
            else:
                data, restored = restore(self._listed, saved)
                self._leave_loop()
                self._start_loop(data, restored)
            if self._evaluation:
                self._evaluation.hold_out_as(access_in(saved, self._listed))

    def hold_out_as(self, access: Mapping[str, str]) -> None:
        """Makes evaluation enter its files as training does, which decides what is held out."""
        names = [source.name for source in self.settings.sources if source.is_held_out]
        self._held_out_access = {name: access[name] for name in names}

    def reset(self) -> None:
        """Starts evaluation again, or the next pass of training."""
        with self._lock:
            if self._unlisted and self.settings.is_training:
                raise RuntimeError(
                    "The files of this state are not listed yet. Call next() before reset()."
                )
            self._leave_loop()
            if not self.settings.is_training:
                self._start_loop(self.data, self.data.beginning())
                return
            start, loop = self._current
            totals = loop.settled()
            position = loop.schedule.next_pass(totals.position)
            self._start_loop(self.data, start.advanced(position, totals.delivered))
            self.loop.totals = totals._replace(position=self.loop.totals.position)

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """Overrides weights from the next batch on. None goes back to those of the config.

        The hosts compare the states that their new loops start from, so they fail together if
        they were given different weights.
        """
        if weights is not None:
            weights = checked_weights(weights, self.settings)
        with self._lock:
            if self._unlisted:
                calls = (*self._unlisted.weights, weights)
                self._unlisted = self._unlisted._replace(weights=calls)
                return
            start, loop = self._current
            totals = loop.settled()
            state = with_weights(start.advanced(totals.position, totals.delivered), weights)
            check_some_weight(self.data, state)
            self._leave_loop()
            self._start_loop(self.data, state, keeps_windows=loop.can_pass_on_windows)
            self.loop.totals = totals._replace(position=self.loop.totals.position)

    def stats(self) -> dict[str, float]:
        totals = self.loop.settled()
        unlisted = self._unlisted
        if unlisted:
            new = self.data.beginning().sources
            saved = [unlisted.saved.sources.get(name, new[name]) for name in new]
            progress = tuple(each.progress for each in saved)
            totals = totals._replace(
                position=dataclasses.replace(unlisted.saved.position, sources=progress),
                delivered=np.array([each.delivered for each in saved]),
            )
        return stats_of(self.data.scheduled, totals)

    def own_stats(self) -> dict[str, float | str]:
        """Returns the figures that differ from host to host. It runs no collective."""
        workers = self.resources.workers.pids()
        stats: dict[str, float | str] = dict.fromkeys(_ALWAYS_COUNTED, 0.0)
        stats |= self.metrics.totals()
        stats["workers"] = len(workers)
        stats["peak_memory_bytes"] = peak_memory() + sum(map(peak_memory, workers))
        if self.data.makers:
            with self._lock:
                stats["steps_ahead"] = self.loop.steps_ready()
        if any(maker.task.inputs.tokenizes for maker in self.data.makers):
            backend = self.tasks.tokenizer.backend
            stats["tokenizer_backend"] = backend.name
            stats["tokenizer_backend_reason"] = backend.reason
        return stats

    def situation(self) -> Situation:
        return Situation(self.data, self._transport.count, len(self._transport.readers))

    def start_prefetch(self) -> None:
        """Starts reading, unless `next` has something to do first."""
        with self._lock:
            if not (self._unlisted or self._has_changes or self.loop.has_windows_of_last):
                self.loop.start()

    def close(self) -> None:
        self._checks.close()
        self._storage.closed.set()  # Reads stop retrying, so their threads can end.
        if self._is_open:
            self.loop.reader.close()
            if self._left_loop:
                self._left_loop.reader.close()
        self.resources.release()
        self._storage.close()
        self.tasks.tokenizer.storage.pools.close()
        if self._is_open:
            self.data.close()
            self._listed.close()

    def _list_again_if_needed(self) -> None:
        # Evaluation follows training to the revision of the tokenizer that training's state has.
        has_old_tokenizer = self.data.tokenizer.revision != self.tasks.revision
        is_out_of_step = has_old_tokenizer or self._holds_out_other_records()
        if self._unlisted:
            saved = self._unlisted.saved
            self._list_again(saved)
            data, state = restore(self._listed, saved)
            state = self._unlisted.with_calls(state)
            if self._unlisted.weights:
                check_some_weight(data, state)
            self._start_loop(data, state)
        elif is_out_of_step and not self.settings.is_training:
            self._list_again(state=None)
            self._start_loop(self._listed, self._listed.beginning())

    def _holds_out_other_records(self) -> bool:
        if not self._held_out_access:
            return False
        return _access_of(self.data) != self._held_out_access

    def _list_again(self, state: State | None) -> None:
        opener = SourceOpener(
            self.settings, self._transport, self._storage, self.tasks, state, self._held_out_access
        )
        self._listed = opener.finish()

    def _settle_changes(self) -> None:
        start, loop = self._current
        find = functools.partial(settle, self.data, start, self._transport, self.resources)
        self._start_loop(self.data, loop.before_first_batch(find))

    def _start_checks(self) -> None:
        """Checks the sources that the first batch has not drawn on, unless they are never read."""
        self._has_checks_to_start = False
        assert self.loop.last_plan
        rows = self.loop.last_plan.source_rows
        unread = [
            maker
            for index, maker in enumerate(self.data.makers)
            if not rows[index] and _is_ever_read(maker.spec)
        ]
        evaluated = []
        if self._evaluation:
            evaluated = self._evaluation.data.makers
        self._checks.start(unread, evaluated, self.resources)

    def _reserve_memory(self) -> None:
        if not self.data.makers or not self.settings.is_training:
            return
        readers = self._transport.readers
        self.resources.memory.reserve(least_bytes(self.data, len(readers)))

    def _leave_loop(self) -> None:
        """Keeps the loop that the other hosts know of, which must tell them that it was left."""
        if self._transport.count > 1 and not self._left_loop:
            self._left_loop = self.loop
            self.loop.leave()

    def _start_loop(self, data: ListedSources, state: State, keeps_windows: bool = False) -> None:
        """Replaces the loop. With `keeps_windows`, the new one goes on with those of the last."""
        last = self.loop
        is_still_needed = self._left_loop is not None and self._left_loop.reader is last.reader
        if not keeps_windows and not is_still_needed:
            last.reader.close()
        self.data = data
        self._has_changes = has_changes(state)
        self._current = _Current(state, self._new_loop(state, last if keeps_windows else None))
        self._unlisted = None

    def _new_loop(self, state: State, windows_of: HostLoop | None = None) -> HostLoop:
        return self.data.new_loop(
            state, self._transport, self._exchange, self.resources, self._checks, windows_of
        )


def _access_of(data: ListedSources) -> dict[str, str]:
    return {source.spec.name: source.listing.access for source in data.sources}


def _is_ever_read(spec: SourceSpec) -> bool:
    if spec.weight is None:
        return bool(spec.repetitions)
    return not spec.weight.constant or spec.weight.at(0) > 0
