"""Opens the training or the evaluation data of a config on every host, and starts feeds from states."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from input_pipeline import order
from input_pipeline.config.datasets import SourceSpec, mixture_unit, sources_of
from input_pipeline.config.keys import Config, vocabulary_limit
from input_pipeline.errors import ConfigError, DataError
from input_pipeline.feed.feed import Feed, Progress
from input_pipeline.feed.identities import Identities, identities_of, weight_text
from input_pipeline.feed.links import Outlet, Peers, together
from input_pipeline.feed.terms import terms_of, warn_of_corrections, warn_of_other_batches
from input_pipeline.feed.windows import Windows
from input_pipeline.meter import Meter
from input_pipeline.rows.format1 import first_release_maker
from input_pipeline.rows.recipe import Recipe, row_rules
from input_pipeline.rows.tasks import mask_of
from input_pipeline.rows.window import WindowMaker
from input_pipeline.schedule import codec
from input_pipeline.schedule.schedule import Position
from input_pipeline.schedule.state import Identity, SavedSource, State, resume
from input_pipeline.schedule.stream import Place, Stream
from input_pipeline.sources.formats import READERS
from input_pipeline.sources.fractions import check_fraction
from input_pipeline.sources.listing import Listing, list_source
from input_pipeline.sources.map_dataset import LazyDataset
from input_pipeline.sources.reader import Indexed, Options
from input_pipeline.sources.runs import Geometry, Layout
from input_pipeline.sources.source import Source
from input_pipeline.sources.storage import Storage, is_remote, local_path

T = TypeVar("T")


def storage_for(config: Config, meter: Meter) -> Storage:
    return Storage(meter, config.data_stall_timeout_s, config.hf_access_token.get_secret_value())


class Pipeline:
    """Making one touches no data. `open` does, on the readers."""

    def __init__(self, config: Config, train: bool, devices: int, peers: Peers, recipe: Recipe, meter: Meter) -> None:
        self.config, self.peers, self.recipe, self.meter = config, peers, recipe, meter
        self.train, self.specs = train, sources_of(config, train)
        self.reads = peers.index in peers.readers
        self.storage = storage_for(config, meter)
        self._options = [self._options_of(spec) for spec in self.specs]
        self._listing: dict[int, Future[Listing]] = {}
        self.geometry = Geometry()
        self.makers: list[WindowMaker] = []
        self.settings, self.rules, self.course = terms_of(config, train, devices)
        self._shuffle = self.settings["data_shuffle"] if self.settings["enable_data_shuffling"] else None

    def _options_of(self, spec: SourceSpec) -> Options:
        config = self.config
        all_columns = spec.transforms or (config.use_sft and config.formatting_func_path)
        return Options(
            self.storage,
            None if all_columns else spec.columns,
            spec.columns[0],
            config.max_target_length,
            config.token_dtype,
            config.mmap_split_sentences,
            None if spec.dataset is None else LazyDataset(spec.dataset, spec.key),
            () if spec.tokenize else tuple(dict.fromkeys(map(mask_of, spec.columns))),
        )

    def agreement(self) -> dict[str, Any]:
        """What all hosts must have in common. Paths are not in it: a host may have its own copy of the data."""
        sources = [(spec.name, weight_text(spec), spec.columns, spec.tokenize) for spec in self.specs]
        course = dataclasses.asdict(self.course) | {"stall_timeout_s": None}
        return (
            self.settings
            | dataclasses.asdict(self.rules)
            | course
            | {"mixture": sources, "readers": self.peers.readers}
        )

    def start_listing(self, state: State | None = None) -> None:
        """Lists in the background, at the revisions of the Hub that `state` has.

        The readers share out the sources. Each also lists those on its own disk, which may differ from the others'.
        """
        saved = {name: source.identity.revision for name, source in state.sources.items()} if state else {}
        self.recipe.pin(state.tokenizer_revision if state else "")
        self._listing = {
            i: self.storage.pools.fetchers.submit(self._list, i, saved.get(spec.name, ""))
            for i, spec in enumerate(self.specs)
            if self._shares(i) or (self.reads and _is_local(spec))
        }

    def _shares(self, index: int) -> bool:
        return self.peers.readers[index % len(self.peers.readers)] == self.peers.index

    def _list(self, index: int, revision: str) -> Listing:
        spec, options = self.specs[index], self._options[index]
        fraction = spec.repetitions is not None and spec.repetitions.denominator > 1
        listing = list_source(spec, options, (fraction and self._one_row_each()) or self._shuffle == "global", revision)
        if self._shuffle == "global" and not issubclass(READERS[listing.format], Indexed):
            raise ConfigError(
                f"data_shuffle=global needs an index of records, and the {listing.format} files of {spec.key} have "
                "none. Set data_shuffle=block, or convert them with `input-pipeline prepare`."
            )
        from_starts = listing.format != "parquet" and any(file.streams for file in listing.files)
        if fraction and from_starts and self._shuffle and self._shares(index):
            seed = order.seed_of(self.settings["data_shuffle_seed"], _salt(spec), int(spec.repetitions or 0))
            check_fraction(spec, Source(listing, self._layout(spec, listing), options), seed)
        with contextlib.suppress(Exception):  # Loads the tokenizer early. `open` reports what goes wrong.
            self.recipe.task(spec, listing)
        return listing

    def _one_row_each(self) -> bool:
        return not self.config.packing and self.config.use_truncation

    def _await(self, future: Future[T], spec: SourceSpec) -> T:
        progress = self.meter.progress()
        while concurrent.futures.wait([future], self.config.data_stall_timeout_s).not_done:
            if progress == (progress := self.meter.progress()):
                raise DataError(
                    f"Opening {self.meter.oldest_read() or spec.key} has made no progress for data_stall_timeout_s="
                    f"{self.config.data_stall_timeout_s:g}. Check the storage, or raise the timeout."
                )
        return future.result()

    def open(self) -> None:
        """Shares the listings, and has every reader make its tasks. A collective, after `start_listing`."""
        peers, specs = self.peers, self.specs

        def listed() -> tuple[None, Any]:
            found = [(i, specs[i].paths, self._await(f, specs[i])) for i, f in self._listing.items() if self._shares(i)]
            return None, (found, self.recipe.loaded_revision()) if found else None

        said = [each for each in together(peers, listed, slow=True)[1] if each]
        shared = sorted((entry for found, _ in said for entry in found), key=lambda entry: entry[0])
        self._listed = [Listing.from_json(listing) for _, _, listing in shared]
        self.recipe.pin(next((revision for _, revision in said if revision), ""))
        self.tokenizer_revision = self.recipe.revision

        def made() -> tuple[list[Any], Any]:
            if not self.reads:
                return [], None
            for i, paths, _ in shared:
                if i not in self._listing and tuple(paths) != specs[i].paths:
                    self._listing[i] = self.storage.pools.fetchers.submit(self._list, i, self._listed[i].revision)
                if i in self._listing:
                    self._listed[i] = self._await(self._listing[i], specs[i])
            pairs = list(zip(specs, self._listed, strict=True))
            tasks = [self.recipe.task(*pair) for pair in pairs]
            probes = [listing.probe(self.storage) if peers.readers[1:] else "" for listing in self._listed]
            return tasks, list(zip((identities_of(*pair, self.recipe) for pair in pairs), probes, strict=True))

        self._tasks, seen = together(peers, made, slow=True)
        first = seen[peers.readers[0]]
        for reader in peers.readers[1:]:
            for spec, (one, probe), (other, other_probe) in zip(specs, first, seen[reader], strict=True):
                if one[0] != other[0] or len({probe, other_probe} - {""}) > 1:
                    raise ConfigError(
                        f"Hosts {peers.processes[peers.readers[0]]} and {peers.processes[reader]} see "
                        f"different files or tokenizers for {spec.key}. Give every reader the same ones."
                    )
        self._identities = [Identities(Identity(*now), Identity(*old)) for (now, old), _ in first]
        self.identities = [each.now for each in self._identities]
        self._token_streams = all(READERS[each.format].ids_only and not each.manifest for each in self._listed)
        unit = mixture_unit(self.config, self.train, self._token_streams and self.config.packing)
        self.rules = dataclasses.replace(self.rules, unit=unit)
        self._lay_out(self._listed)

    def _layout(self, spec: SourceSpec, listing: Listing) -> Layout:
        shuffle = "global" if self._shuffle and spec.dataset is not None else self._shuffle
        return Layout(listing, self.config.max_target_length, shuffle, self.geometry)

    def _lay_out(self, listings: list[Listing]) -> None:
        self.listings, self.streams, self.makers = listings, [], []
        tolerant, vocabulary = self.config.max_bad_records > 0, vocabulary_limit(self.config)
        for i, (spec, listing) in enumerate(zip(self.specs, listings, strict=True)):
            layout = self._layout(spec, listing)
            counted = spec.repetitions is not None and self._one_row_each() and not spec.transforms
            self.streams.append(
                Stream(
                    spec.name,
                    layout.runs,
                    layout.span,
                    spec.weight,
                    spec.repetitions,
                    layout.records if counted and not any(file.muted for file in listing.files) else 0,
                    layout.window_rows,
                    layout.run_windows,
                )
            )
            rules = row_rules(self.config, spec, listing)
            if self.reads:
                source = Source(listing, layout, self._options[i])
                self.makers.append(WindowMaker(spec, source, self._tasks[i], rules, tolerant, vocabulary))

    def close(self) -> None:
        self.storage.close()
        for maker in self.makers:
            maker.source.everlasting.clear()

    def beginning(self, identities: list[Identity] | None = None) -> State:
        places, batching = tuple(Place(_salt(spec)) for spec in self.specs), self.rules.batching
        sources = zip(self.specs, identities or self.identities, places, strict=True)
        return State(
            Position(places),
            self.settings,
            self.geometry,
            batching.rows,
            batching.ramp,
            self.tokenizer_revision,
            {spec.name: SavedSource(identity, place) for spec, identity, place in sources},
        )

    def has_other_revisions(self, state: State) -> bool:
        """Whether a state is pinned to another revision of the Hub than the one that was listed."""
        pairs = [(state.tokenizer_revision, self.tokenizer_revision)] + [
            (state.sources[spec.name].identity.revision, listing.revision)
            for spec, listing in zip(self.specs, self.listings, strict=True)
            if spec.name in state.sources
        ]
        return any(saved and listed and saved != listed for saved, listed in pairs)

    def restore(self, saved: State) -> State:
        """The state to go on from. If this raises, nothing has changed."""
        identities, listings, sources = [each.now for each in self._identities], list(self._listed), dict(saved.sources)
        for i, each in enumerate(self._identities):
            sources = {name: old._replace(identity=each.updated(old.identity)) for name, old in sources.items()}
            # A state that began with files that are now left out keeps them in its layout, where they give nothing.
            if (muted := listings[i].with_muted) and each.format_1.files in {
                s.identity.files for s in sources.values()
            }:
                listings[i], identities[i] = muted, each.format_1._replace(tokenizer=each.now.tokenizer)
        state = resume(self.beginning(identities), dataclasses.replace(saved, sources=sources))
        if (state.geometry, listings) != (self.geometry, self.listings):
            self.geometry, self.identities = state.geometry, identities
            self._lay_out(listings)
        warn_of_other_batches(saved, self.rules.batching)
        if saved.from_format_1:
            old_unit = self.config.mixture_unit or ("rows" if self.config.mixture else "documents")
            other_specials = any(
                each.now.tokenizer != each.format_1.tokenizer
                or (self.config.use_dpo and spec.tokenize and spec.columns[2:])
                for spec, each in zip(self.specs, self._identities, strict=True)
            )
            warn_of_corrections(self.config, len(self.specs) > 1 and old_unit != self.rules.unit, other_specials)
        return state

    def feed(self, state: State, outlet: Outlet) -> Feed:
        sources = list(state.sources.values())[: len(self.specs)]
        progress = Progress(state.position, np.array([source.delivered for source in sources], np.int64))
        carried = {
            (i, source.place.epoch, run, window): (row, checksum)
            for i, source in enumerate(sources)
            for run, window, row, checksum in source.carried
        }
        makers, listings, windows = self.makers, self.listings, None
        if self.reads:
            former = functools.cache(lambda i: first_release_maker(makers[i], self.recipe, listings[i]))
            seed, salts = self.settings["data_shuffle_seed"], [source.place.salt for source in sources]
            windows = Windows(makers, seed, salts, self.storage.pools, carried, former)
        digest = order.seed_of(codec.encode(state))
        rules = dataclasses.replace(self.rules, open_runs=self.geometry.open_runs)
        return Feed(self.streams, rules, self.course, progress, digest, self.peers, outlet, windows, self.meter)


def open_pipeline(config: Config, train: bool, devices: int, peers: Peers, state: State | None = None) -> Pipeline:
    """For tools, which need no mesh. It lists the revisions of the Hub that `state` has."""
    if config.dataset_type == "synthetic":
        raise ConfigError("dataset_type=synthetic has no data to look at. Set dataset_type and name the data.")
    meter = Meter()
    pipeline = Pipeline(config, train, devices, peers, Recipe(config, storage_for(config, meter)), meter)
    pipeline.start_listing(state)
    pipeline.open()
    return pipeline


def _salt(spec: SourceSpec) -> int:
    return order.seed_of(spec.salt) >> 32


def _is_local(spec: SourceSpec) -> bool:
    if spec.dataset_type == "hf" and spec.paths:
        return os.path.isdir(local_path(spec.paths[0]))
    return not spec.paths or not all(map(is_remote, spec.paths))
