"""The sources of one iterator, once they are listed."""

from typing import NamedTuple

import numpy as np

from ..base import order
from ..config import DataSettings, Shuffle, SourceSpec, TokenFileSettings
from ..formats import Listing, ReadOptions
from ..schedule import Position, SavedSource, Schedule, ScheduledSource, SourceIdentity, SourceProgress, State, codec
from ..tasks import Task, format_1_fingerprint, tokenizer_fingerprint
from ..windows import (
    Geometry,
    Resources,
    SourceFiles,
    SourceLayout,
    WindowEncoder,
    WindowExecutor,
    WindowKey,
    WindowMaker,
    WindowPlan,
    row_rules,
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


def identities_of(task: Task, listing: Listing, token_files: TokenFileSettings) -> Identities:
    spec, reading = task.inputs.spec, f"{listing.format} {'text' if task.inputs.tokenizes else 'ids'}"
    if not task.inputs.file_class.ids_only:
        reading += f" from {','.join(spec.columns)}"
    elif listing.is_token_file:
        reading += "".join(f" {key}={value}" for key, value in token_files.changed().items())

    def identity(listing: Listing, tokenizer: str) -> SourceIdentity:
        files, count, size = listing.fingerprint(), len(listing.files), sum(file.size for file in listing.files)
        return SourceIdentity(files, listing.sample, count, size, reading, tokenizer, listing.revision, spec.share_text)

    now = identity(listing, tokenizer_fingerprint(task))
    if spec.dataset is not None:  # Its placeholder path has the source's name, so only its length counts.
        now = now._replace(files=order.fingerprint(now.bytes))
    return Identities(now, identity(listing.with_excluded or listing, format_1_fingerprint(task)))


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


class ListedSources:
    """The listed sources and their layouts. A state with another `Geometry` needs a new instance."""

    def __init__(
        self, settings: DataSettings, sources: list[ListedSource], geometry: Geometry, tokenizer_revision: str
    ) -> None:
        if all(source.listing.is_token_file for source in sources):
            settings = settings._replace(schedule=settings.schedule._replace(unit=settings.token_file_unit))
        self.settings, self.sources, self.geometry = settings, sources, geometry
        self.tokenizer_revision = tokenizer_revision
        self.scheduled: list[ScheduledSource] = []
        self.makers: list[WindowMaker] = []
        for spec, options, listing, _, task in sources:
            layout = layout_of(spec, listing, settings, geometry)
            counted = spec.repetitions is not None and settings.packing.one_row_each and not spec.transforms
            rows = layout.records if counted and not any(file.excluded for file in listing.files) else 0
            self.scheduled.append(
                ScheduledSource(
                    spec.name,
                    layout.bundles,
                    layout.span,
                    spec.weight,
                    spec.repetitions,
                    exact_rows=rows,
                    window_rows=layout.window_rows,
                    bundle_windows=layout.bundle_windows,
                    row_length=settings.task.row_length,
                    least_rows=0
                    if settings.packing.method == "none" or listing.format == "npy"
                    else geometry.least_rows,
                )
            )
            if task:
                files, rules = SourceFiles(listing, layout, options), row_rules(settings, task, listing)
                limit, skips = settings.vocabulary_limit, settings.schedule.max_bad_records > 0
                encoder = WindowEncoder(task, rules, options.columns, bool(layout.shuffle), files.excluded, limit)
                self.makers.append(WindowMaker(files, encoder, skips))

    def beginning(self) -> State:
        saved = {s.spec.name: SavedSource(s.identities.now, SourceProgress(salt_of(s.spec))) for s in self.sources}
        position, batching = Position(tuple(each.progress for each in saved.values())), self.settings.schedule.batching
        keys = self.settings.fixed_keys
        return State(position, keys, self.geometry, batching.rows, batching.ramp, self.tokenizer_revision, saved)

    def new_schedule(self) -> Schedule:
        return Schedule(self.scheduled, self.settings.schedule, self.geometry.open_bundles)

    def new_loop(self, state: State, transport: Transport, exchange: BatchExchange, resources: Resources) -> HostLoop:
        saved, metrics = list(state.sources.values())[: len(self.sources)], self.sources[0].options.storage.metrics

        def plan(key: WindowKey) -> WindowPlan:
            source = saved[key.source]
            seed = order.seed_of(self.settings.seed, source.progress.salt, key.epoch)
            return WindowPlan(key, seed, source.delivered_rows(key))

        schedule = self.new_schedule()
        totals = Totals(state.position, np.array([source.delivered for source in saved], np.int64))
        reader = Reader(
            WindowExecutor(self.makers, resources), plan, self.settings, transport.processes[transport.index], metrics
        )
        return HostLoop(schedule, totals, order.seed_of(codec.encode(state)), transport, exchange, reader, metrics)

    def close(self) -> None:
        for maker in self.makers:
            maker.files.kept_open.clear()
