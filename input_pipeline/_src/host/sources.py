"""The sources of one iterator, once they are listed."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import MLPERF, DataSettings, Shuffle, SourceSpec, TokenFileSettings
from ..formats import LazyDataset, Listing, ReadOptions
from ..schedule import (
    UNSTEERED,
    Position,
    SavedSource,
    Schedule,
    ScheduledSource,
    SourceIdentity,
    SourceProgress,
    State,
    Steering,
    codec,
)
from ..storage import Storage
from ..tasks import Task, format_1_fingerprint, tokenizer_fingerprint
from ..windows import (
    Change,
    ExcludedValues,
    Geometry,
    Recipe,
    Resources,
    SourceFiles,
    SourceLayout,
    WindowExecutor,
    WindowKey,
    WindowMaker,
    WindowPlan,
    delivered_at,
    wanted_columns,
)
from .loop import HostLoop, Totals
from .reader import Reader
from .transport import BatchExchange, Transport


class Identities(NamedTuple):
    now: SourceIdentity
    format_1: SourceIdentity

    def updated(self, saved: SourceIdentity) -> SourceIdentity:
        """A saved identity, with the fingerprints that have only changed their method replaced."""
        if saved.tokenizer == self.format_1.tokenizer:
            saved = saved._replace(tokenizer=self.now.tokenizer)
        if saved.files == self.format_1.files and saved.reading.startswith("dataset"):
            saved = saved._replace(files=self.now.files)
        return saved


def with_files(identity: SourceIdentity, listing: Listing) -> SourceIdentity:
    count, size = len(listing.files), sum(file.size for file in listing.files)
    return identity._replace(files=listing.fingerprint(), sample=listing.sample, file_count=count, bytes=size)


def identities_of(task: Task, listing: Listing, token_files: TokenFileSettings, usual_task: str) -> Identities:
    spec, reading = task.inputs.spec, f"{listing.format} {'text' if task.inputs.tokenizes else 'ids'}"
    if not task.inputs.file_class.ids_only:
        reading += f" from {','.join(spec.columns)}"
    elif listing.is_token_file:
        reading += "".join(f" {key}={value}" for key, value in token_files.changed().items())

    reading += spec.selection_text + f" for {task.inputs.settings.name}" * (task.inputs.settings.name != usual_task)

    if plan := spec.megatron:
        weights, has_blend = [part.weight for part in plan.parts], bool(plan.blend_folder)
        reading += (
            f" with seed {plan.seed}, split {list(plan.split)}, weights {weights}" + ", blend_index_dir" * has_blend
        )
    if plan or spec.olmo:  # Their records are rows, so a new length would make other records.
        reading += f" at max_target_length={task.row_length}"
    if task.inputs.settings.name == MLPERF:
        reading += f" for {MLPERF} with use_stream_chunking={spec.is_one_stream}"

    def identity(listing: Listing, tokenizer: str) -> SourceIdentity:
        return with_files(SourceIdentity("", "", 0, 0, reading, tokenizer, listing.revision, spec.share_text), listing)

    now = identity(listing, tokenizer_fingerprint(task))
    if spec.dataset is not None:  # Its placeholder path has the source's name, so only its length counts.
        now = now._replace(files=order.fingerprint(now.bytes))
    return Identities(now, identity(listing.with_excluded or listing, format_1_fingerprint(task)))


class ListedSource(NamedTuple):
    spec: SourceSpec
    options: ReadOptions  # Its row length is the one that the source is laid out for.
    listing: Listing
    identities: Identities
    task: Task | None  # only on a reader
    excluded: ExcludedValues | None = None  # the same
    change: Change | None = None  # the last one of its recipe
    successor: "tuple[int, ListedSource] | None" = None  # with its first epoch, if it is then laid out anew


def salt_of(spec: SourceSpec) -> int:
    return order.seed_of(spec.salt) >> 32


def options_of(spec: SourceSpec, settings: DataSettings, storage: Storage) -> ReadOptions:
    task = settings.task.of(spec)
    dataset = LazyDataset(spec.dataset, spec.key)
    return ReadOptions(
        storage, wanted_columns(spec, task), task.row_length, settings.token_files, dataset, spec.filters
    )


def files_of(
    spec: SourceSpec, listing: Listing, options: ReadOptions, settings: DataSettings, geometry: Geometry
) -> SourceFiles:
    shuffle: Shuffle = "global" if settings.shuffle and spec.dataset is not None else settings.shuffle
    return SourceFiles(listing, SourceLayout(listing, options.row_length, shuffle, geometry), options)


class ListedSources:
    """The listed sources and their layouts. A state with another `Geometry` needs a new instance."""

    def __init__(
        self, settings: DataSettings, sources: list[ListedSource], geometry: Geometry, tokenizer_revision: str
    ) -> None:
        if all(source.listing.is_token_file for source in sources):
            settings = settings._replace(schedule=settings.schedule._replace(unit=settings.token_file_unit))
        self.settings, self.sources, self.geometry = settings, sources, geometry
        self.tokenizer_revision = tokenizer_revision
        laid_out = list(map(self._lay_out, sources))
        self.scheduled = [scheduled for scheduled, _ in laid_out]
        self.makers = [maker for _, maker in laid_out if maker]

    def _lay_out(self, source: ListedSource) -> tuple[ScheduledSource, WindowMaker | None]:
        settings, spec, listing = self.settings, source.spec, source.listing
        files = files_of(spec, listing, source.options, settings, self.geometry)
        layout, is_relaid = files.layout, source.options.row_length != settings.task.row_length
        is_flat, is_random = listing.format == "npy", spec.transforms or spec.filters or spec.has_user_task
        counted = spec.repetitions is not None and settings.packing.one_row_each and not is_random
        scheduled = ScheduledSource(
            spec.name,
            layout.bundles,
            layout.span,
            spec.weight,
            spec.repetitions,
            exact_rows=layout.records if counted and not files.excluded else 0,
            window_rows=max(1, layout.window_rows * source.options.row_length // settings.task.row_length),
            bundle_windows=layout.bundle_windows,
            row_length=settings.task.row_length,
            least_rows=0
            if settings.packing.method == "none" or (is_flat and not is_relaid)
            else self.geometry.least_rows,
            joins_eagerly=is_relaid or bool(spec.filters),
            change=source.change,
        )
        maker = WindowMaker.of(source.task, files, settings, source.excluded) if source.task else None
        if source.successor:
            epoch, (later, later_maker) = source.successor[0], self._lay_out(source.successor[1])
            scheduled = dataclasses.replace(scheduled, successor=(epoch, later))
            maker = maker and later_maker and dataclasses.replace(maker, successor=(epoch, later_maker))
        return scheduled, maker

    def beginning(self) -> State:
        task, saved = self.settings.task, {}
        for spec, _, _, identities, *_ in self.sources:
            recipe = Recipe(task.row_length, task.prompt_length, spec.filters)
            saved[spec.name] = SavedSource(identities.now, SourceProgress(salt_of(spec)), recipe, task.row_length)
        position, batching = Position(tuple(each.progress for each in saved.values())), self.settings.schedule.batching
        keys = self.settings.fixed_keys
        return State(position, keys, self.geometry, batching.rows, batching.ramp, self.tokenizer_revision, saved)

    def as_new(self) -> "ListedSources":
        """The files that a restored run has now, as a run from the beginning reads them."""
        length = self.settings.task.row_length
        sources = [
            s._replace(options=s.options._replace(row_length=length), change=None, successor=None) for s in self.sources
        ]
        return ListedSources(self.settings, sources, self.geometry, self.tokenizer_revision)

    def epoch_seed(self, salt: int, epoch: int) -> int:
        return order.seed_of(self.settings.seed, salt, epoch)

    def new_schedule(self, steering: Steering = UNSTEERED) -> Schedule:
        return Schedule(self.scheduled, self.settings.schedule, self.geometry.open_bundles, steering)

    def new_loop(
        self,
        state: State,
        transport: Transport,
        exchange: BatchExchange,
        resources: Resources,
        before: HostLoop | None = None,
    ) -> HostLoop:
        """It keeps the windows of the loop `before`, which must stand at the same place in the same data."""
        saved, metrics = list(state.sources.values())[: len(self.sources)], self.sources[0].options.storage.metrics

        def plan(key: WindowKey) -> WindowPlan:
            source = saved[key.source]
            carried = source.carried if key.epoch == source.progress.epoch else ()
            seed = self.epoch_seed(source.progress.salt, key.epoch)
            return WindowPlan(key, seed, delivered_at(carried, key.bundle, key.window), source.changes)

        totals = Totals(state.position, np.array([source.delivered for source in saved], np.int64))
        reader = Reader(
            WindowExecutor(self.makers, resources), plan, self.settings, transport.processes[transport.index], metrics
        )
        digest = order.seed_of(codec.encode(state), before is not None)
        schedule = self.new_schedule(state.steering)
        return HostLoop(schedule, totals, digest, transport, exchange, before or reader, metrics)

    def close(self) -> None:
        for maker in self.makers:
            maker.files.kept_open.clear()
