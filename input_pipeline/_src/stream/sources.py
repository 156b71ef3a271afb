"""All the sources of one iterator, once they are listed."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import DataSettings
from ..schedule import (
    NO_OVERRIDES,
    Position,
    Schedule,
    ScheduledSource,
    SourceProgress,
    WeightOverrides,
)
from ..sources import Layout, LayoutSizes, Source, source_seed_of
from ..state import Present, SavedSource, State, TokenizerFacts, codec
from ..storage import Storage
from ..windows import Recipe, WindowKey, WindowMaker, WindowPlan
from ..workers import Resources, WindowExecutor
from .checks import SourceChecks
from .loop import HostLoop, Totals
from .reader import Reader
from .summaries import WindowSummaries
from .transport import BatchExchange, Transport

_MOST_NARROW_IDS = 1 << 16
_BYTES_PER_NARROW_TOKEN = 2.5  # in a window, with its share of the segments
_BYTES_PER_WIDE_TOKEN = 4.5


class UsedTokenizer(NamedTuple):
    revision: str  # on the Hub, or ""
    facts: TokenizerFacts | None  # None if no source is tokenized


class ListedSources:
    """The sources, as the schedule sees them and as a reader makes their windows.

    Attributes:
      scheduled: What the schedule knows of each source.
      makers: The maker for each source's present layout. A host that does not read has none.
    """

    def __init__(
        self,
        settings: DataSettings,
        sources: Sequence[Source],
        tokenizer: UsedTokenizer,
        storage: Storage,
    ) -> None:
        if all(source.listing.is_token_file for source in sources):
            schedule = settings.schedule._replace(unit=settings.token_file_unit)
            settings = settings._replace(schedule=schedule)
        self.settings = settings
        self.sources = list(sources)
        self.tokenizer = tokenizer
        self.storage = storage
        self.metrics = storage.metrics
        self.scheduled = [_scheduled(source) for source in sources]
        read_here = [source for source in sources if source.task]
        self._makers = {
            (index, layout): WindowMaker(source, layout, storage)
            for index, source in enumerate(read_here)
            for layout in (source.layout, source.next_layout)
            if layout
        }
        self.makers = [self._makers[i, source.layout] for i, source in enumerate(read_here)]

    @property
    def layout_sizes(self) -> LayoutSizes:
        return self.sources[0].layout.sizes

    def maker_at(self, index: int, epoch: int) -> WindowMaker:
        return self._makers[index, self.sources[index].layout_at(epoch)]

    def with_sources(self, sources: Sequence[Source]) -> "ListedSources":
        if list(sources) == self.sources:
            return self
        return ListedSources(self.settings, sources, self.tokenizer, self.storage)

    def as_new(self) -> "ListedSources":
        """Returns the files that a restored run has now, as a run from the beginning reads them."""
        row_length = self.settings.task.row_length
        return self.with_sources([each.laid_out(row_length=row_length) for each in self.sources])

    def without_refusing_long_records(self) -> "ListedSources":
        """Truncates in the place of the rule `error`, so that such records can be counted."""
        sources = []
        for source in self.sources:
            if source.long_records == "error":
                source = dataclasses.replace(source, long_records="truncate")
            sources.append(source)
        return self.with_sources(sources)

    def beginning(self) -> State:
        """Returns the state of a run that has taken no step."""
        task = self.settings.task
        saved = {}
        for source in self.sources:
            spec = source.spec
            saved[spec.name] = SavedSource(
                identity=source.identity,
                progress=SourceProgress(source_seed_of(spec)),
                recipe=Recipe(
                    row_length=task.row_length,
                    prompt_length=task.prompt_length,
                    filters=spec.filters,
                    long_records=source.long_records,
                    lengths=spec.lengths,
                ),
                layout_length=task.row_length,
            )
        batching = self.settings.schedule.batching
        return State(
            position=Position(tuple(each.progress for each in saved.values())),
            fixed_keys=self.settings.fixed_keys,
            layout_sizes=self.layout_sizes,
            batch_rows=batching.rows,
            ramp=batching.ramp,
            tokenizer_revision=self.tokenizer.revision,
            schedule_keys=self.settings.schedule.saved_keys(),
            sources=saved,
        )

    def decode_state(self, saved: object) -> State:
        """Reads a saved state of any released format."""
        columns = [source.spec.columns for source in self.sources]
        return codec.decode(saved, Present(self.tokenizer.facts, self.tokenizer.revision, columns))

    def epoch_seed(self, source_seed: int, epoch: int) -> int:
        return order.seed_of(self.settings.seed, source_seed, epoch)

    def window_bytes(self) -> list[int]:
        """Guesses the size of each source's windows, from its files' sizes and the vocabulary."""
        return [_guess_window_bytes(maker) for maker in self.makers]

    def new_schedule(self, overrides: WeightOverrides = NO_OVERRIDES) -> Schedule:
        open_bundles = self.layout_sizes.open_bundles
        return Schedule(self.scheduled, self.settings.schedule, open_bundles, overrides)

    def new_executor(self, resources: Resources) -> WindowExecutor:
        return WindowExecutor(self.maker_at, resources)

    def new_loop(
        self,
        state: State,
        transport: Transport,
        exchange: BatchExchange,
        resources: Resources,
        checks: SourceChecks,
        windows_of: HostLoop | None = None,
    ) -> HostLoop:
        """Returns a loop that starts at `state`.

        It goes on with the windows of the loop `windows_of`, if that is given. That loop must stand
        at the same place in the same data.
        """
        saved = list(state.present_sources.values())
        if windows_of:
            summaries = windows_of.pass_on_windows()
        else:
            summaries = WindowSummaries(transport, self._new_reader(saved, transport, resources))
        return HostLoop(
            schedule=self.new_schedule(state.overrides),
            totals=Totals(state.position, np.array([each.delivered for each in saved], np.int64)),
            digest=order.seed_of(codec.encode(state), windows_of is not None),
            summaries=summaries,
            exchange=exchange,
            metrics=self.metrics,
            checks=checks,
            has_windows_of_last=windows_of is not None,
        )

    def close(self) -> None:
        for maker in self._makers.values():
            maker.close()

    def _new_reader(
        self, saved: list[SavedSource], transport: Transport, resources: Resources
    ) -> Reader:
        def plan_of(key: WindowKey) -> WindowPlan:
            progress = saved[key.source].progress
            seed = self.epoch_seed(progress.source_seed, key.epoch)
            return WindowPlan(key, seed, progress.remainders)

        return Reader(
            executor=self.new_executor(resources),
            plan_of=plan_of,
            window_bytes=self.window_bytes(),
            settings=self.settings,
            process=transport.processes[transport.index],
            metrics=self.metrics,
        )


def _scheduled(source: Source) -> ScheduledSource:
    scheduled = _scheduled_under(source, source.layout)
    if source.next_layout is None:
        return scheduled
    successor = _scheduled_under(source, source.next_layout)
    return dataclasses.replace(scheduled, successor=(source.next_layout_epoch, successor))


def _scheduled_under(source: Source, layout: Layout) -> ScheduledSource:
    spec = source.spec
    row_length = source.settings.task.row_length
    has_other_length = layout.row_length != row_length
    packs = source.settings.packing.method != "none"
    has_full_rows = layout.listing.format == "npy" and not has_other_length

    least_rows = 0  # Windows are joined only so that their last rows waste less.
    if packs and not has_full_rows:
        least_rows = layout.sizes.least_rows

    may_leave_records_out = (
        spec.transforms
        or spec.is_filtered
        or spec.has_user_task
        or any(file.left_out for file in layout.listing.files)
    )
    gives_a_row_each = not packs and spec.may_count_rows_by_records and not may_leave_records_out
    exact_rows = 0
    if spec.repetitions is not None and gives_a_row_each:
        exact_rows = layout.records

    return ScheduledSource(
        name=spec.name,
        bundles=layout.bundles,
        span=layout.span,
        weight=spec.weight,
        repetitions=spec.repetitions,
        exact_rows=exact_rows,
        window_rows=max(1, layout.window_rows * layout.row_length // row_length),
        bundle_windows=layout.bundle_windows,
        row_length=row_length,
        least_rows=least_rows,
        first_window_divisor=layout.sizes.first_window_divisor,
        joins_eagerly=has_other_length or spec.is_filtered,
        may_be_empty=spec.is_held_out,
    )


def _guess_window_bytes(maker: WindowMaker) -> int:
    layout = maker.layout
    inputs = maker.task.inputs
    vocabulary = maker.encoder.vocabulary_limit or 0
    if inputs.tokenizes:
        vocabulary = inputs.tokenizer.reference.size
    windows = layout.bundles * layout.bundle_windows
    fullness = layout.data_bytes / (windows * layout.window_bytes)  # A small source has less.
    tokens = layout.window_blocks * layout.sizes.block_tokens * fullness
    if vocabulary > _MOST_NARROW_IDS:
        return round(tokens * _BYTES_PER_WIDE_TOKEN)
    return round(tokens * _BYTES_PER_NARROW_TOKEN)
