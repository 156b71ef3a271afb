"""The sources of one iterator, once they are listed."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import DataSettings, Shuffle, SourceSpec
from ..formats import LazyDataset, ReadOptions
from ..schedule import (
    NO_OVERRIDES,
    Position,
    Schedule,
    ScheduledSource,
    SourceProgress,
    WeightOverrides,
)
from ..sources import ExcludedValues, LayoutSizes, Listing, SourceIdentity, SourceLayout
from ..state import Present, SavedSource, State, TokenizerFacts, codec
from ..storage import Storage
from ..tasks import Task
from ..windows import Recipe, SourceFiles, WindowKey, WindowMaker, wanted_columns
from ..workers import Resources, WindowExecutor, WindowPlan
from .checks import SourceChecks
from .loop import HostLoop, Totals
from .reader import Reader
from .transport import BatchExchange, Transport


class ListedSource(NamedTuple):
    spec: SourceSpec
    options: ReadOptions  # Its row length is the one that the source is laid out for.
    listing: Listing
    identity: SourceIdentity
    long_records: str  # the rule that holds for it
    task: Task | None  # only on a reader
    excluded: Sequence[ExcludedValues] = ()  # the same
    successor: "tuple[int, ListedSource] | None" = (
        None  # with its first epoch, if it is then laid out anew
    )


class UsedTokenizer(NamedTuple):
    revision: str  # on the Hub, or ""
    facts: TokenizerFacts | None  # None if no source is tokenized


def source_seed_of(spec: SourceSpec) -> int:
    return order.seed_of(spec.source_seed) >> 32


def options_of(spec: SourceSpec, settings: DataSettings, storage: Storage) -> ReadOptions:
    task = settings.task.of(spec)
    dataset = LazyDataset(spec.dataset, spec.key)
    return ReadOptions(
        storage=storage,
        columns=wanted_columns(spec, task),
        row_length=task.row_length,
        token_files=settings.token_files,
        dataset=dataset,
        filters=spec.filters,
        file_options=spec.file_options,
    )


def files_of(
    spec: SourceSpec,
    listing: Listing,
    options: ReadOptions,
    settings: DataSettings,
    layout_sizes: LayoutSizes,
) -> SourceFiles:
    shuffle: Shuffle = (
        "global" if settings.shuffle and spec.dataset is not None else settings.shuffle
    )
    return SourceFiles(
        listing, SourceLayout(listing, options.row_length, shuffle, layout_sizes), options
    )


class ListedSources:
    """The listed sources and their layouts. A state with another `LayoutSizes` needs a new instance."""

    def __init__(
        self,
        settings: DataSettings,
        sources: list[ListedSource],
        layout_sizes: LayoutSizes,
        tokenizer: UsedTokenizer,
    ) -> None:
        if all(source.listing.is_token_file for source in sources):
            settings = settings._replace(
                schedule=settings.schedule._replace(unit=settings.token_file_unit)
            )
        self.settings, self.sources, self.layout_sizes = settings, sources, layout_sizes
        self.tokenizer = tokenizer
        self.metrics = sources[0].options.storage.metrics
        laid_out = list(map(self._lay_out, sources))
        self.scheduled = [scheduled for scheduled, _ in laid_out]
        self.makers = [maker for _, maker in laid_out if maker]

    def _lay_out(self, source: ListedSource) -> tuple[ScheduledSource, WindowMaker | None]:
        settings, spec, listing = self.settings, source.spec, source.listing
        files = files_of(spec, listing, source.options, settings, self.layout_sizes)
        layout, is_relaid = files.layout, source.options.row_length != settings.task.row_length
        is_flat, is_random = (
            listing.format == "npy",
            spec.transforms or spec.filters or spec.has_user_task,
        )
        one_row_each = settings.packing.method == "none" and spec.may_count_rows_by_records
        counted = spec.repetitions is not None and one_row_each and not is_random
        scheduled = ScheduledSource(
            spec.name,
            layout.bundles,
            layout.span,
            spec.weight,
            spec.repetitions,
            exact_rows=layout.records if counted and not files.left_out else 0,
            window_rows=max(
                1, layout.window_rows * source.options.row_length // settings.task.row_length
            ),
            bundle_windows=layout.bundle_windows,
            row_length=settings.task.row_length,
            least_rows=0
            if settings.packing.method == "none" or (is_flat and not is_relaid)
            else self.layout_sizes.least_rows,
            joins_eagerly=is_relaid or bool(spec.filters),
            may_be_empty=spec.is_held_out,
        )
        maker = None
        if source.task:
            maker = WindowMaker.of(
                source.task, files, settings, source.long_records, source.excluded
            )
        if source.successor:
            epoch, (later, later_maker) = source.successor[0], self._lay_out(source.successor[1])
            scheduled = dataclasses.replace(scheduled, successor=(epoch, later))
            maker = (
                maker and later_maker and dataclasses.replace(maker, successor=(epoch, later_maker))
            )
        return scheduled, maker

    def beginning(self) -> State:
        task, saved = self.settings.task, {}
        for source in self.sources:
            spec = source.spec
            recipe = Recipe(task.row_length, task.prompt_length, spec.filters, source.long_records)
            saved[spec.name] = SavedSource(
                source.identity, SourceProgress(source_seed_of(spec)), recipe, task.row_length
            )
        position, batching = (
            Position(tuple(each.progress for each in saved.values())),
            self.settings.schedule.batching,
        )
        keys = self.settings.fixed_keys
        return State(
            position,
            keys,
            self.layout_sizes,
            batching.rows,
            batching.ramp,
            self.tokenizer.revision,
            saved,
        )

    def decode_state(self, saved: object) -> State:
        columns = [source.spec.columns for source in self.sources]
        return codec.decode(saved, Present(self.tokenizer.facts, self.tokenizer.revision, columns))

    def as_new(self) -> "ListedSources":
        """The files that a restored run has now, as a run from the beginning reads them."""
        length = self.settings.task.row_length
        sources = [
            s._replace(options=s.options._replace(row_length=length), successor=None)
            for s in self.sources
        ]
        return ListedSources(self.settings, sources, self.layout_sizes, self.tokenizer)

    def without_refusing_long_records(self) -> "ListedSources":
        """For counting the records that the rule `error` would refuse."""
        sources = [
            s._replace(long_records="truncate") if s.long_records == "error" else s
            for s in self.sources
        ]
        return ListedSources(self.settings, sources, self.layout_sizes, self.tokenizer)

    def epoch_seed(self, source_seed: int, epoch: int) -> int:
        return order.seed_of(self.settings.seed, source_seed, epoch)

    def new_schedule(self, overrides: WeightOverrides = NO_OVERRIDES) -> Schedule:
        return Schedule(
            self.scheduled, self.settings.schedule, self.layout_sizes.open_bundles, overrides
        )

    def new_loop(
        self,
        state: State,
        transport: Transport,
        exchange: BatchExchange,
        resources: Resources,
        checks: SourceChecks,
        before: HostLoop | None = None,
    ) -> HostLoop:
        """It keeps the windows of the loop `before`, which must stand at the same place in the same data."""
        saved = list(state.present_sources.values())
        metrics = self.metrics

        def plan(key: WindowKey) -> WindowPlan:
            source = saved[key.source]
            seed = self.epoch_seed(source.progress.source_seed, key.epoch)
            return WindowPlan(key, seed, source.progress.remainders)

        totals = Totals(state.position, np.array([source.delivered for source in saved], np.int64))
        reader = Reader(
            WindowExecutor(self.makers, resources),
            plan,
            self.settings,
            transport.processes[transport.index],
            metrics,
        )
        digest = order.seed_of(codec.encode(state), before is not None)
        schedule = self.new_schedule(state.overrides)
        return HostLoop(
            schedule, totals, digest, transport, exchange, before or reader, metrics, checks
        )

    def close(self) -> None:
        for maker in self.makers:
            maker.files.kept_open.clear()
