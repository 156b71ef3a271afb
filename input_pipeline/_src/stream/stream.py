"""One host's view of the stream of batches, whose position can be saved, set and rewound."""

import dataclasses
import functools
import threading
from collections.abc import Mapping

import numpy as np

from ..base import ConfigError, Json, suggest
from ..config import DataSettings, SourceSpec, amount
from ..sources import TaskFactory
from ..state import State, check_keys, codec
from ..storage import Storage
from ..workers import Resources
from .checks import SourceChecks
from .loop import HostLoop
from .memory import least_bytes, reserve, warn_of_poor_mixing
from .opening import SourceOpener
from .restoring import needs_listing, restore
from .settling import has_changes, settle
from .slab import Batch
from .sources import ListedSources
from .stats import stats_of
from .transport import BatchExchange, Transport, on_all_hosts


class HostStream:
    """Making one starts to list the sources. `open` finishes that, and is a collective, as `next` is."""

    def __init__(
        self, settings: DataSettings, transport: Transport, tasks: TaskFactory, resources: Resources
    ) -> None:
        self.settings, self.resources, self._transport, self.tasks = (
            settings,
            resources,
            transport,
            tasks,
        )
        self.metrics = tasks.tokenizer.storage.metrics
        self._storage = Storage(settings.storage, self.metrics)
        resources.workers.hold()
        self._opener = SourceOpener(settings, transport, self._storage, tasks, None)
        self._checks = SourceChecks(transport)
        self._has_started_checks = not settings.is_training
        self._evaluation: HostStream | None = None
        self._lock = threading.RLock()
        self._leaving: HostLoop | None = (
            None  # the loop that the other hosts know of, once it has been replaced
        )
        self._pinned: State | None = (
            None  # a state that waits for `next` to list its files, or its revision of the Hub
        )
        self._is_unsettled = (
            False  # whether the state has changes whose remainders `next` must find
        )
        self._pinned_calls: list[Mapping[str, float] | None] = []  # of `set_weights` since then

    def open(self, exchange: BatchExchange) -> None:
        self._exchange = exchange
        self.data = self._listed = self._opener.finish()
        on_all_hosts(self._transport, self._reserve_memory, quick=True)
        state = self.data.beginning()
        # Orbax's threads read these two at any time, so they are replaced together.
        self._current = (
            state,
            self.data.new_loop(state, self._transport, exchange, self.resources, self._checks),
        )

    @property
    def loop(self) -> HostLoop:
        return self._current[1]

    def also_check(self, evaluation: "HostStream") -> None:
        """Has the sources of evaluation checked along with those of training."""
        self._evaluation = evaluation

    def next(self) -> Batch | None:
        """None at the end of the data."""
        with self._lock:
            if self._leaving:
                if (batch := self._leaving.hand_over()) is not None:
                    return batch
                if self._leaving.reader is not self.loop.reader:
                    self._leaving.reader.close()
                self._leaving = None
            self._list_anew()
            self._settle_changes()
            batch = self.loop.next()
            if batch is not None and not self._has_started_checks:
                self._start_checks()
            return batch

    def get_state(self) -> dict[str, Json]:
        start, loop = self._current
        totals = loop.settled()
        state = self._pinned and _steered(self._pinned, *self._pinned_calls)
        return codec.encode(state or start.advanced(totals.position, totals.delivered))

    def set_state(self, state: dict[str, Json]) -> None:
        saved = self._listed.decode_state(state)
        check_keys(saved, self.settings.fixed_keys)
        with self._lock:
            restored = None if needs_listing(self._listed, saved) else restore(self._listed, saved)
            self._leave()
            if restored:
                self._start_loop(*restored)
            else:
                self._pinned, self._pinned_calls = saved, []

    def reset(self) -> None:
        with self._lock:
            if self._pinned and self.settings.is_training:
                raise RuntimeError(
                    "The files of this state are not listed yet. Call next() before reset()."
                )
            self._leave()
            if not self.settings.is_training:
                self._start_loop(self.data, self.data.beginning())
                return
            (start, loop), before = self._current, self.loop.settled()
            self._start_loop(
                self.data,
                start.advanced(loop.schedule.next_pass(before.position), before.delivered),
            )
            self.loop.totals = before._replace(position=self.loop.totals.position)

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """The hosts compare the states that their new loops start from, and so fail together if they disagree."""
        weights = None if weights is None else checked_weights(weights, self.settings)
        with self._lock:
            if self._pinned:
                self._pinned_calls.append(weights)
                return
            (start, loop), totals = self._current, self.loop.settled()
            state = _steered(start.advanced(totals.position, totals.delivered), weights)
            _check_some_weight(self.data, state)
            self._leave()
            self._start_loop(self.data, state, loop if loop.can_bequeath else None)
            self.loop.totals = totals._replace(position=self.loop.totals.position)

    def stats(self) -> dict[str, float]:
        totals = self.loop.settled()
        if pinned := self._pinned:
            saved = [
                pinned.sources.get(name, fresh)
                for name, fresh in self.data.beginning().sources.items()
            ]
            position = dataclasses.replace(
                pinned.position, sources=tuple(each.progress for each in saved)
            )
            totals = totals._replace(
                position=position, delivered=np.array([each.delivered for each in saved])
            )
        return stats_of(self.data.scheduled, totals)

    def start_prefetch(self) -> None:
        with self._lock:
            if not self._pinned and not self._is_unsettled and not self.loop.is_heir:
                self.loop.start()

    def close(self) -> None:
        self._checks.close()
        self._storage.close()
        self.resources.workers.release()
        if hasattr(self, "_current"):  # `open` may have failed.
            self.data.close()
            self._listed.close()
            for loop in filter(None, (self._leaving, self.loop)):
                loop.reader.close()

    def _list_anew(self) -> None:
        # Evaluation follows training to the revision of the tokenizer that training's state has.
        follows = (
            not self.settings.is_training and self.data.tokenizer.revision != self.tasks.revision
        )
        if (saved := self._pinned) or follows:
            self._listed = SourceOpener(
                self.settings, self._transport, self._storage, self.tasks, saved
            ).finish()
            data, state = (
                restore(self._listed, saved) if saved else (self._listed, self._listed.beginning())
            )
            if saved and self._pinned_calls:
                _check_some_weight(data, state := _steered(state, *self._pinned_calls))
            self._start_loop(data, state)

    def _start_checks(self) -> None:
        """Leaves out the sources that the first batch has drawn on, and those that the config never weighs."""
        self._has_started_checks = True
        assert self.loop.last_plan
        makers = zip(self.data.makers, self.loop.last_plan.source_rows, strict=False)
        unread = [maker for maker, rows in makers if not rows and _is_ever_read(maker.spec)]
        self._checks.start(unread, self._evaluation.data.makers if self._evaluation else ())

    def _settle_changes(self) -> None:
        if self._is_unsettled:
            state, loop = self._current
            work = functools.partial(settle, self.data, state, self._transport, self.resources)
            self._start_loop(self.data, loop.before_first_batch(work))

    def _reserve_memory(self) -> None:
        if self.data.makers and self.settings.is_training:
            reserve(self.resources.memory, least_bytes(self.data, len(self._transport.readers)))
            if self._transport.index == self._transport.readers[0]:
                warn_of_poor_mixing(self.data)

    def _leave(self) -> None:
        """Keeps the loop that the other hosts know of, which must tell them that this host has left it."""
        if self._transport.count > 1 and not self._leaving:
            self._leaving = self.loop
            self.loop.leave()

    def _start_loop(
        self, data: ListedSources, state: State, before: HostLoop | None = None
    ) -> None:
        if not before and not (self._leaving and self._leaving.reader is self.loop.reader):
            self.loop.reader.close()
        self.data, self._pinned = data, None
        self._is_unsettled = has_changes(state)
        self._current = (
            state,
            data.new_loop(
                state, self._transport, self._exchange, self.resources, self._checks, before
            ),
        )


def _is_ever_read(spec: SourceSpec) -> bool:
    if spec.weight is None:
        return bool(spec.repetitions)
    return not spec.weight.constant or spec.weight.at(0) > 0


def _steered(state: State, *calls: Mapping[str, float] | None) -> State:
    step, overrides = state.position.step, state.overrides
    for weights in calls:
        overrides = overrides.with_call(
            step, {} if weights is None else {**overrides.at(step), **weights}
        )
    return dataclasses.replace(state, overrides=overrides)


def _check_some_weight(data: ListedSources, state: State) -> None:
    if not any(data.new_schedule(state.overrides).weights(state.position.step)):
        raise ConfigError("set_weights would make every weight 0. Make one positive.")


def checked_weights(weights: Mapping[str, float], settings: DataSettings) -> dict[str, float]:
    names = [source.name for source in settings.sources]
    if not settings.is_training or not settings.sources[0].weight:
        raise ConfigError(
            "set_weights is for training on a mixture by weights, and not by repetitions."
        )
    if not isinstance(weights, Mapping):
        raise ConfigError(
            f"set_weights takes a mapping from the names of sources, {names[:20]}, to their weights."
        )
    for name in weights.keys() - names:
        raise ConfigError(
            f"set_weights names {name!r}, but the sources are {names[:20]}.{suggest(str(name), names)}"
        )
    return {name: amount(weight, f"set_weights: {name}") for name, weight in weights.items()}
