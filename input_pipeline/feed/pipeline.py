"""Opens the training or the evaluation data of a config on every host, and starts feeds from states."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from input_pipeline import order, threads
from input_pipeline.config.datasets import SourceSpec, sources_of
from input_pipeline.config.keys import Config
from input_pipeline.errors import ConfigError, DataError
from input_pipeline.feed.feed import Feed, Progress
from input_pipeline.feed.links import Outlet, Peers, together
from input_pipeline.feed.terms import terms_of, warn_of_other_batches
from input_pipeline.feed.windows import Windows
from input_pipeline.meter import Meter
from input_pipeline.rows.recipe import Recipe, row_rules, tokenizes
from input_pipeline.rows.window import WindowMaker
from input_pipeline.schedule import state as states
from input_pipeline.schedule.schedule import Position
from input_pipeline.schedule.stream import Place, Stream
from input_pipeline.sources.formats import READERS
from input_pipeline.sources.listing import Listing, list_source
from input_pipeline.sources.map_dataset import LazyDataset
from input_pipeline.sources.reader import Indexed, Options
from input_pipeline.sources.runs import Geometry, Layout
from input_pipeline.sources.source import Source
from input_pipeline.sources.storage import Storage

T = TypeVar("T")
_TOKEN_FILE_KEYS = (
    *("mmap_eod_id", "reset_attention_mask", "eod_mask_loss", "mmap_split_sentences"),
    *("packing_max_segments_per_sample", "token_dtype"),
)


def storage_for(config: Config, meter: Meter) -> Storage:
    return Storage(meter, config.data_stall_timeout_s, config.hf_access_token.get_secret_value())


class Pipeline:
    """Making one touches no data. `open` does, on the readers."""

    def __init__(self, config: Config, train: bool, devices: int, peers: Peers, recipe: Recipe, meter: Meter) -> None:
        self.config, self.peers, self.recipe, self.meter = config, peers, recipe, meter
        self.specs = sources_of(config, train)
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
        )

    def agreement(self) -> dict[str, Any]:
        """What all hosts must have in common. Paths are not in it: a host may have its own copy of the data."""
        sources = [(spec.name, _weight_text(spec), spec.columns, spec.tokenize) for spec in self.specs]
        course = dataclasses.asdict(self.course) | {"stall_timeout_s": None}
        return (
            self.settings
            | dataclasses.asdict(self.rules)
            | course
            | {"mixture": sources, "readers": self.peers.readers}
        )

    def start_listing(self, revisions: Mapping[str, str] | None = None) -> None:
        """The readers share out the sources, and list them in the background."""
        readers = self.peers.readers
        self._listing = {
            i: threads.fetchers.submit(self._list, i, (revisions or {}).get(spec.name, ""))
            for i, spec in enumerate(self.specs)
            if readers[i % len(readers)] == self.peers.index
        }

    def _list(self, index: int, revision: str) -> Listing:
        spec = self.specs[index]
        fraction = spec.repetitions is not None and spec.repetitions.denominator > 1 and self._one_row_each()
        listing = list_source(spec, self._options[index], fraction or self._shuffle == "global", revision)
        if self._shuffle == "global" and not issubclass(READERS[listing.format], Indexed):
            raise ConfigError(
                f"data_shuffle=global needs an index of records, and the {listing.format} files of {spec.key} have "
                "none. Set data_shuffle=block, or convert them with `input-pipeline prepare`."
            )
        with contextlib.suppress(Exception):  # Loads the tokenizer early. `open` reports what goes wrong.
            self.recipe.task(spec, listing)
        return listing

    def _one_row_each(self) -> bool:
        return not self.config.packing and self.config.use_truncation

    def _await(self, future: Future[T], spec: SourceSpec) -> T:
        if concurrent.futures.wait([future], self.config.data_stall_timeout_s).not_done:
            raise DataError(
                f"Opening {self.meter.oldest_read() or spec.key} has taken more than "
                f"data_stall_timeout_s={self.config.data_stall_timeout_s:g}. Check the storage, or raise the timeout."
            )
        return future.result()

    def open(self) -> None:
        """Shares the listings, and has every reader make its tasks. A collective, after `start_listing`."""

        def listed() -> tuple[None, Any]:
            found = [(i, self.specs[i].paths, self._await(f, self.specs[i])) for i, f in self._listing.items()]
            return None, found or None

        shared = sorted((entry for said in together(self.peers, listed)[1] for entry in said or ()), key=lambda e: e[0])
        self.listings = [Listing.from_json(listing) for _, _, listing in shared]

        def made() -> tuple[list[Any], Any]:
            if not self.reads:
                return [], None
            for (i, paths, _), spec in zip(shared, self.specs, strict=True):
                if tuple(paths) != spec.paths:
                    self.listings[i] = self._await(
                        threads.fetchers.submit(self._list, i, self.listings[i].revision), spec
                    )
            pairs = list(zip(self.specs, self.listings, strict=True))
            return [self.recipe.task(*pair) for pair in pairs], [self._identity(*pair) for pair in pairs]

        self._tasks, identities = together(self.peers, made)
        first, *others = (identities[reader] for reader in self.peers.readers)
        for reader, other in zip(self.peers.readers[1:], others, strict=True):
            for spec, one, another in zip(self.specs, first, other, strict=True):
                if one != another:
                    raise ConfigError(
                        f"Hosts {self.peers.processes[self.peers.readers[0]]} and {self.peers.processes[reader]} see "
                        f"different files or tokenizers for {spec.key}. Give every reader the same ones."
                    )
        self.identities = [states.Identity(*identity) for identity in first]
        self._lay_out()

    def _identity(self, spec: SourceSpec, listing: Listing) -> states.Identity:
        reading = f"{listing.format} {'text' if tokenizes(spec, listing) else 'ids'}"
        if not READERS[listing.format].ids_only:
            reading += f" from {','.join(spec.columns)}"
        elif listing.manifest is None:
            defaults = Config.model_fields
            values = {key: getattr(self.config, key) for key in _TOKEN_FILE_KEYS}
            reading += "".join(f" {key}={value}" for key, value in values.items() if value != defaults[key].default)
        size, tokenizer = sum(file.size for file in listing.files), self.recipe.fingerprint(spec, listing)
        return states.Identity(
            listing.fingerprint(),
            listing.sample,
            len(listing.files),
            size,
            reading,
            tokenizer,
            listing.revision,
            _weight_text(spec),
        )

    def _lay_out(self) -> None:
        self.streams, self.makers = [], []
        for i, (spec, listing) in enumerate(zip(self.specs, self.listings, strict=True)):
            shuffle = "global" if self._shuffle and spec.dataset is not None else self._shuffle
            layout = Layout(listing, self.config.max_target_length, shuffle, self.geometry)
            counted = spec.repetitions is not None and self._one_row_each() and not spec.transforms
            self.streams.append(
                Stream(
                    spec.name,
                    layout.runs,
                    layout.span,
                    spec.weight,
                    spec.repetitions,
                    layout.records if counted else 0,
                    layout.window_rows,
                    layout.run_windows,
                )
            )
            rules = row_rules(self.config, spec, listing)
            if self.reads:
                source = Source(listing, layout, self._options[i])
                self.makers.append(WindowMaker(spec, source, self._tasks[i], rules, self.config.max_bad_records > 0))

    def close(self) -> None:
        self.storage.closed.set()
        for maker in self.makers:
            maker.source.everlasting.clear()

    def frame(self) -> states.Frame:
        batching = self.rules.batching
        return states.Frame(
            self.settings,
            dataclasses.asdict(self.geometry),
            {"rows": batching.rows, "ramp": states.write_ramp(batching.ramp)},
            [spec.name for spec in self.specs],
            self.identities,
            [order.seed_of(spec.salt) >> 32 for spec in self.specs],
        )

    def beginning(self) -> tuple[states.Frame, Progress]:
        frame = self.frame()
        delivered = np.zeros((len(self.specs), len(states.DELIVERED)), np.int64)
        return frame, Progress(Position(tuple(map(Place, frame.salts))), delivered)

    def other_revisions(self, state: dict[str, Any]) -> dict[str, str]:
        """The revisions of the Hub that a verified state is pinned to, if any is not the one that was listed."""
        listed = {spec.name: listing.revision for spec, listing in zip(self.specs, self.listings, strict=True)}
        saved = {
            name: state["sources"].get(name, {}).get("revision") or listed[name] for name in listed if listed[name]
        }
        return saved if any(saved[name] != listed[name] for name in saved) else {}

    def restore(self, state: dict[str, Any]) -> tuple[states.Frame, Progress]:
        """From a verified state. If this raises, nothing has changed."""
        frame, position, delivered = states.from_state(self.frame(), state)
        if state["geometry"] != frame.geometry:
            self.geometry = Geometry(**state["geometry"])
            self._lay_out()
        warn_of_other_batches(state, self.rules.batching)
        return dataclasses.replace(frame, geometry=state["geometry"]), Progress(position, np.array(delivered, np.int64))

    def feed(self, frame: states.Frame, progress: Progress, outlet: Outlet) -> Feed:
        position = progress.position
        windows = (
            Windows(self.makers, self.settings["data_shuffle_seed"], [place.salt for place in position.places])
            if self.reads
            else None
        )
        digest = order.seed_of(states.to_state(frame, position, progress.delivered.tolist()))
        rules = dataclasses.replace(self.rules, open_runs=self.geometry.open_runs)
        return Feed(self.streams, rules, self.course, progress, digest, self.peers, outlet, windows, self.meter)


def open_pipeline(config: Config, train: bool, devices: int, peers: Peers, revisions: Any = None) -> Pipeline:
    """For tools, which need no mesh."""
    if config.dataset_type == "synthetic":
        raise ConfigError("dataset_type=synthetic has no data to look at. Set dataset_type and name the data.")
    meter = Meter()
    pipeline = Pipeline(config, train, devices, peers, Recipe(config, storage_for(config, meter)), meter)
    pipeline.start_listing(revisions)
    pipeline.open()
    return pipeline


def _weight_text(spec: SourceSpec) -> str:
    return f"weight {spec.weight.text}" if spec.weight else f"{float(spec.repetitions or 0):g} repetitions"
