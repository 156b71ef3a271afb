"""Makes a run's batches again, from the nearest checkpoint and under the keys of their time.

The batches between two checkpoints were taken by the job that saved the later one. So that state
says which keys they had, and has the calls of `set_weights`.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from ..base import ConfigError, PipelineError, StateError, log, order
from ..config import Config, DataSettings, resolve, sources_of
from ..schedule import StepPlan
from ..sources import row_format_of
from ..state import State, check_keys, codec, saved_names
from ..stream import (
    Batch,
    BatchExchange,
    HostLoop,
    ListedSources,
    NoExchange,
    SingleHost,
    SlabLayout,
    SourceChecks,
    open_sources,
    restore,
    settle,
)
from ..workers import Resources
from .checkpoints import Checkpoint
from .past_keys import PastKeys, past_keys, sized_by, unsized

NewExchange = Callable[[DataSettings], BatchExchange]


class Interval(NamedTuple):
    """The batches between two checkpoints."""

    earlier: Checkpoint | None  # None: the run's beginning
    later: Checkpoint | None  # None: today's config goes on from `earlier`

    @property
    def first_batch(self) -> int:
        return self.earlier.batches if self.earlier else 0

    def has(self, batch: int) -> bool:
        return self.first_batch <= batch and (not self.later or batch < self.later.batches)


class ReplayedBatch(NamedTuple):
    """It is good until the next one is asked for."""

    number: int
    columns: Batch  # empty, unless an exchange makes them
    plan: StepPlan
    loop: HostLoop  # whose reader holds the windows of the plan
    data: ListedSources
    start: State  # of the loop

    def state_after(self) -> State:
        totals = self.loop.settled()
        return self.start.advanced(totals.position, totals.delivered)


class _Leg(NamedTuple):
    """A part of an interval in which the keys did not change."""

    keys_of: Checkpoint | None  # None: today's config
    until_step: int | None  # as a state counts it


def without_batches(settings: DataSettings) -> BatchExchange:
    """Makes the exchange of a replay that only follows which rows go where."""
    return NoExchange(SlabLayout(row_format_of(settings.task, settings.sources)))


class History:
    """A run, as its checkpoints tell it.

    `devices` is for the batch size of today's config. Without it, `per_device_batch_size` is taken
    to give the batch of the last checkpoint.

    Attributes:
      today: The config's sources, with the files of the last checkpoint.
      intervals: From the beginning to the first checkpoint, and so on to after the last.
    """

    def __init__(
        self, config: Config, checkpoints: Sequence[Checkpoint], devices: int | None
    ) -> None:
        self._config = config
        self._checkpoints = checkpoints
        self._last = checkpoints[-1] if checkpoints else None
        state = self._last.state if self._last else None
        has_own_size = config.global_batch_size and not config.enable_rampup_batch_size
        if state and not (devices or has_own_size):
            settings = sized_by(config, state)
        else:
            settings = resolve(config, True, devices or 1)
        self.today = open_sources(settings, SingleHost(), state)
        ends = [None, *checkpoints, None]
        self.intervals = list(map(Interval, ends, ends[1:]))
        self.per_step = self.today.settings.schedule.batching.per_step
        self._opened: dict[str, ListedSources] = {}

    def replay(
        self,
        interval: Interval,
        is_done: Callable[[ReplayedBatch], bool],
        new_exchange: NewExchange = without_batches,
    ) -> Iterator[ReplayedBatch]:
        """Yields an interval's batches from its first, until `is_done` or the end of the data.

        If any key had to be guessed, it goes on unseen to the later checkpoint, and raises unless
        it arrives at that very state. So believe nothing until the iteration has ended.
        """
        if not interval.has(interval.first_batch):  # The first checkpoint is of step 0.
            return
        start = interval.earlier
        legs = _legs_of(interval)
        is_certain = len(legs) == 1
        is_wanted = True
        number = interval.first_batch
        for leg in legs:
            if leg.until_step == (start.state.position.step if start else 0):
                continue
            with self._asking_for_the_config(interval):
                keys = self._keys_of(leg.keys_of)
                data, state = self._start_of(keys, start, interval.later)
            is_certain = is_certain and keys.is_certain
            with (
                self._asking_for_the_config(interval, only=StateError),
                contextlib.closing(self._run(data, state, number, new_exchange)) as batches,
            ):
                for batch in batches:
                    number += 1
                    if is_wanted:
                        yield batch
                        is_wanted = not is_done(batch)
                    if not is_wanted and is_certain:
                        return
                    if _ends(leg, batch, interval.later):
                        start = Checkpoint.of(codec.encode(batch.state_after()))
                        break
        if interval.later:
            with self._asking_for_the_config(interval):
                self._check_arrival(start, interval)

    def evaluation_data(self) -> ListedSources | None:
        """Lists today's data for evaluation, unless there is none beside the held-out parts."""
        config = self._config
        if config.eval_interval <= 0 or sources_of(config, train=False)[0].is_held_out:
            return None
        return open_sources(unsized(config, train=False), SingleHost())

    def removed_sources(self) -> list[str]:
        """Lists the sources that the run has trained on, and that today's config does not have."""
        todays = self.today.beginning().sources
        removed = set()
        for checkpoint in self._checkpoints:
            saved = self.today.decode_state(checkpoint.saved).present_sources
            trained = {name for name, source in saved.items() if source.delivered.rows}
            removed |= trained - set(saved_names(todays, saved).values())
        return sorted(removed)

    def layout_at(self, checkpoint: Checkpoint) -> tuple[ListedSources, State]:
        """Returns the sources as they were laid out then, and the state with today's names.

        It needs less of that time's config than a replay does.
        """
        state = self.today.decode_state(checkpoint.saved)
        with self._asking_for_the_config(Interval(checkpoint, checkpoint)):
            keys = past_keys(self._config, self.today, state, is_for_replay=False)
            return self._start_of(keys, checkpoint, later=None)

    def _run(
        self, data: ListedSources, state: State, number: int, new_exchange: NewExchange
    ) -> Generator[ReplayedBatch, None, None]:
        host = SingleHost()
        with Resources(data.settings) as resources:
            state = settle(data, state, host, resources)
            exchange = new_exchange(data.settings)
            loop = data.new_loop(state, host, exchange, resources, SourceChecks(host))
            for columns in iter(loop.next, None):
                assert loop.last_plan
                yield ReplayedBatch(number, columns, loop.last_plan, loop, data, state)
                number += 1

    def _keys_of(self, checkpoint: Checkpoint | None) -> PastKeys:
        if checkpoint is None:
            return PastKeys(self.today.settings, is_certain=True)
        return past_keys(self._config, self.today, self.today.decode_state(checkpoint.saved))

    def _start_of(
        self, keys: PastKeys, earlier: Checkpoint | None, later: Checkpoint | None
    ) -> tuple[ListedSources, State]:
        """Returns the data and the state with which a job went on from `earlier`."""
        listed_by = earlier or later
        if listed_by is None:
            return self.today, self.today.beginning()
        listed = self._open(keys, listed_by)
        saved = listed.decode_state(listed_by.saved)
        check_keys(saved, keys.settings.fixed_keys)
        with _quietly():  # The job has told of these changes in its time.
            data, state = restore(listed, saved)
        if earlier is None:
            data = data.as_new()
            state = data.beginning()
        if later is None:
            return data, state
        return data, _with_what_came_later(state, listed.decode_state(later.saved))

    def _open(self, keys: PastKeys, listed_by: Checkpoint) -> ListedSources:
        """Lists the data once for each set of keys and files that the run has had."""
        name = _describe(keys.settings, listed_by.state)
        assert self._last
        if name == _describe(self.today.settings, self._last.state):
            return self.today
        if name not in self._opened:
            with _quietly():
                self._opened[name] = open_sources(keys.settings, SingleHost(), listed_by.state)
        return self._opened[name]

    def _check_arrival(self, reached: Checkpoint | None, interval: Interval) -> None:
        later = interval.later
        assert later
        if reached is None or _places(reached.state) != _places(later.state):
            changed_at = later.state.overrides.known_from
            cause = "Either a key was another, or the run called reset()."
            if len(_legs_of(interval)) > 1:
                cause = f"Its config changed at batch {changed_at}, where no checkpoint is kept."
            raise StateError(f"A replay does not arrive at the next checkpoint. {cause}")

    @contextlib.contextmanager
    def _asking_for_the_config(
        self, interval: Interval, only: type[PipelineError] = PipelineError
    ) -> Iterator[None]:
        try:
            yield
        except (ConfigError, StateError) as error:
            if interval.later is None or not isinstance(error, only):
                raise
            step = interval.later.batches // self.per_step
            raise ConfigError(
                f"The run before step {step:,} cannot be replayed with this config. {error} Give "
                "the config of that time. If later checkpoints do not fit that, leave them out."
            ) from None


def _legs_of(interval: Interval) -> list[_Leg]:
    """Cuts an interval at the last change of keys, if the checkpoint of that resume is gone."""
    earlier, later = interval
    if later is None:
        return [_Leg(keys_of=None, until_step=None)]
    last_leg = _Leg(keys_of=later, until_step=None)
    changed_at = later.state.overrides.known_from
    if changed_at <= (earlier.state.position.step if earlier else 0):
        return [last_leg]
    if changed_at == later.state.position.step:  # It was saved before the new keys gave a batch.
        last_leg = last_leg._replace(until_step=changed_at)
    return [_Leg(keys_of=earlier, until_step=changed_at), last_leg]


def _ends(leg: _Leg, batch: ReplayedBatch, later: Checkpoint | None) -> bool:
    if leg.until_step is not None:
        return batch.loop.totals.position.step >= leg.until_step
    return later is not None and batch.number + 1 >= later.batches


def _with_what_came_later(state: State, later: State) -> State:
    """Takes the calls of `set_weights` from a later state, and the seeds of sources that are new.

    A source's seed comes from the name that it had when it began.
    """
    names = saved_names(state.present_sources, later.sources)
    seeded = {}
    for name, saved_name in names.items():
        source = state.sources[name]
        seed = later.sources[saved_name].progress.source_seed
        seeded[name] = source._replace(
            progress=dataclasses.replace(source.progress, source_seed=seed)
        )
    overrides = later.overrides.renamed({saved: name for name, saved in names.items()})
    return dataclasses.replace(state.with_sources(seeded), overrides=overrides)


def _places(state: State) -> list[tuple[object, ...]]:
    """Says where each source stands that has given a row, whatever it is called."""
    sources = [source for source in state.sources.values() if source.delivered.rows]
    return sorted(
        (each.progress.source_seed, each.progress.epoch, each.delivered.rows, each.delivered.tokens)
        for each in sources
    )


def _describe(settings: DataSettings, listed_by: State) -> str:
    """Returns a fingerprint of all that `past_keys` may change, and of a state's files."""
    sources = [
        (
            spec.name,
            spec.filters,
            spec.lengths,
            spec.long_records or "auto",
            spec.exclusions,
            spec.exact_share,
        )
        for spec in settings.sources
    ]
    files = [
        (name, source.identity.files, source.identity.access, source.identity.revision)
        for name, source in listed_by.sources.items()
    ]
    return order.fingerprint(sources, settings.fixed_keys, settings.schedule, files)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
