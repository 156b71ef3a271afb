"""The sources of one iterator, once they are listed."""

from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import DataSettings, Shuffle, SourceSpec
from ..formats import Listing, ReadOptions
from ..schedule import Position, SavedSource, Schedule, ScheduledSource, SourceProgress, State, codec
from ..tasks import Task
from ..windows import Geometry, SourceFiles, SourceLayout, WindowExecutor, WindowKey, WindowMaker, WindowPlan, row_rules
from .identities import Identities
from .loop import HostLoop, Totals
from .reader import Reader
from .transport import BatchExchange, Transport


class ListedSource(NamedTuple):
    spec: SourceSpec
    options: ReadOptions
    listing: Listing
    identities: Identities
    task: Task | None  # only on a reader


def salt_of(spec: SourceSpec) -> int:
    return order.seed_of(spec.salt) >> 32


def layout_of(spec: SourceSpec, listing: Listing, settings: DataSettings, geometry: Geometry) -> SourceLayout:
    shuffle: Shuffle = "global" if settings.shuffle and spec.dataset is not None else settings.shuffle
    return SourceLayout(listing, settings.task.row_length, shuffle, geometry)


class OpenData:
    """Holds no position. A state with other sizes or files gets another of these."""

    def __init__(
        self, settings: DataSettings, sources: list[ListedSource], geometry: Geometry, tokenizer_revision: str
    ) -> None:
        if all(source.listing.is_token_file for source in sources):
            settings = settings._replace(schedule=settings.schedule._replace(unit=settings.token_file_unit))
        self.settings, self.sources, self.geometry, self.tokenizer_revision = (
            settings,
            sources,
            geometry,
            tokenizer_revision,
        )
        self.scheduled: list[ScheduledSource] = []
        self.makers: list[WindowMaker] = []
        for spec, options, listing, _, task in sources:
            layout = layout_of(spec, listing, settings, geometry)
            counted = spec.repetitions is not None and settings.packing.one_row_each and not spec.transforms
            rows = layout.records if counted and not any(file.muted for file in listing.files) else 0
            guesses = layout.window_rows, layout.bundle_windows
            self.scheduled.append(
                ScheduledSource(spec.name, layout.bundles, layout.span, spec.weight, spec.repetitions, rows, *guesses)
            )
            if task:
                files, rules = SourceFiles(listing, layout, options), row_rules(settings, task, listing)
                skips = settings.schedule.max_bad_records > 0
                self.makers.append(WindowMaker(files, task, rules, skips, settings.vocabulary_limit))

    def beginning(self) -> State:
        saved = {s.spec.name: SavedSource(s.identities.now, SourceProgress(salt_of(s.spec))) for s in self.sources}
        position, batching = Position(tuple(each.progress for each in saved.values())), self.settings.schedule.batching
        keys = self.settings.fixed_keys
        return State(position, keys, self.geometry, batching.rows, batching.ramp, self.tokenizer_revision, saved)

    def new_executor(self) -> WindowExecutor:
        return WindowExecutor(self.makers, self.sources[0].options.storage.pools)

    def new_loop(self, state: State, transport: Transport, exchange: BatchExchange) -> HostLoop:
        saved, metrics = list(state.sources.values())[: len(self.sources)], self.sources[0].options.storage.metrics

        def plan(key: WindowKey) -> WindowPlan:
            source = saved[key.source]
            carried = (each for each in source.carried if (source.progress.epoch, *each[:2]) == key[1:])
            return WindowPlan(
                key, order.seed_of(self.settings.seed, source.progress.salt, key.epoch), next(carried, None)
            )

        schedule = Schedule(self.scheduled, self.settings.schedule, self.geometry.open_bundles)
        totals = Totals(state.position, np.array([source.delivered for source in saved], np.int64))
        reader = Reader(self.new_executor(), plan, self.settings, metrics, transport.processes[transport.index])
        return HostLoop(schedule, totals, order.seed_of(codec.encode(state)), transport, exchange, reader, metrics)

    def close(self) -> None:
        for maker in self.makers:
            maker.source.everlasting.clear()
