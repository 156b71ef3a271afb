"""The iterators that users hold."""

import json
import os
import threading
import weakref
from typing import Any

import jax
from jax.sharding import Mesh

from input_pipeline import order
from input_pipeline.checkpointable import Iterator
from input_pipeline.config.idle_keys import warn_of_idle_keys
from input_pipeline.config.keys import Config
from input_pipeline.config.loading import as_config
from input_pipeline.devices.columns import Columns
from input_pipeline.devices.exchange import Exchange
from input_pipeline.devices.hosts import Hosts
from input_pipeline.devices.mesh import sharded_axes
from input_pipeline.errors import ConfigError, log
from input_pipeline.feed.feed import Feed
from input_pipeline.feed.links import together
from input_pipeline.feed.pipeline import Pipeline, storage_for
from input_pipeline.feed.stats import WaitWatch, stats_of
from input_pipeline.feed.table import Table
from input_pipeline.meter import Meter
from input_pipeline.rows.recipe import Recipe, prompt_length, row_width
from input_pipeline.schedule import codec
from input_pipeline.schedule.state import State
from input_pipeline.sources.formats import READERS
from input_pipeline.synthetic import Synthetic

_first_process: int | None = None  # to make an iterator


def create_data_iterator(config: Any, mesh: Mesh) -> tuple[Iterator, Iterator | None]:
    """The training iterator, and that for evaluation if `eval_interval` is above 0.

    Every host of the mesh must call this, and then `next` on the same thread. `config` is a `Config` or MaxText's.
    """
    _refuse_fork()
    hosts = Hosts(mesh)

    def plan() -> tuple[tuple[Config, list[Pipeline], list[Any]], int]:
        checked = as_config(config)
        hosts.choose_readers(checked.expansion_factor_real_data)
        sides = (True, False) if checked.eval_interval > 0 else (True,)
        meter = Meter(jax.profiler.TraceAnnotation)
        recipe = Recipe(checked, storage_for(checked, meter))
        real = checked.dataset_type != "synthetic"
        pipelines = [Pipeline(checked, train, mesh.size, hosts, recipe, meter) for train in sides if real]
        layout = {"data_sharding": sharded_axes(checked, mesh.shape), "add_source_column": checked.add_source_column}
        terms = [layout | {"dataset_type or eval_interval": [real, sides]}, *(each.agreement() for each in pipelines)]
        return (checked, pipelines, terms), order.seed_of(terms)

    with hosts.exchanging():
        (checked, pipelines, terms), digests = together(hosts, plan)
        if len(set(digests)) > 1:
            raise _disagreement(hosts, terms, digests)
        for pipeline in pipelines:
            pipeline.start_listing()
        train, evaluation = DataIterator(pipelines[0], hosts) if pipelines else Synthetic(checked, hosts), None
        if checked.eval_interval > 0:
            evaluation = DataIterator(pipelines[1], hosts, train) if pipelines else Synthetic(checked, hosts, train)
    if hosts.index == 0:
        _warn_of_likely_mistakes(checked, pipelines)
    return train, evaluation


def _refuse_fork() -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise ConfigError(
            "This process is a fork of one that had made an iterator, and neither its threads nor JAX's survive a "
            "fork. Start it with multiprocessing's method `spawn`."
        )


def _warn_of_likely_mistakes(config: Config, pipelines: list[Pipeline]) -> None:
    listings = [listing for pipeline in pipelines for listing in pipeline.listings]
    token_formats = {each.format for each in listings if READERS[each.format].ids_only and not each.manifest}
    warn_of_idle_keys(config, [spec for pipeline in pipelines for spec in pipeline.specs], token_formats)
    for spec, listing in zip(pipelines[1].specs, pipelines[1].listings, strict=True) if pipelines[1:] else ():
        if any(listing.files == trained.files for trained in pipelines[0].listings):
            log.warning("%s gives evaluation the same data as training has.", spec.key)


def _disagreement(hosts: Hosts, terms: list[Any], digests: list[int]) -> ConfigError:
    other = next(host for host, digest in enumerate(digests) if digest != digests[0])
    said = hosts.gather(terms if hosts.index in (0, other) else None)
    differences = [
        f"{key} is {json.dumps(one[key])} on one and {json.dumps(another[key])} on the other"
        for one, another in zip(said[0], said[other], strict=False)
        for key in one
        if one[key] != another[key]
    ]
    return ConfigError(
        f"Hosts {hosts.processes[0]} and {hosts.processes[other]} have different configs: {differences[0]}. "
        "Start every host with the same keys."
    )


class DataIterator(Iterator):
    def __init__(self, pipeline: Pipeline, hosts: Hosts, training: Iterator | None = None) -> None:
        super().__init__(hosts.processes[0], training)
        self.source_names = [spec.name for spec in pipeline.specs]
        self.meter = pipeline.meter
        self._pipeline, self._hosts = pipeline, hosts
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._watch = WaitWatch(pipeline.meter)
        config, batching = pipeline.config, pipeline.rules.batching
        columns = Columns(config.max_target_length, row_width(config), prompt_length(config), config.add_source_column)
        table = Table(len(pipeline.specs), batching.rows)
        self._exchange = Exchange(hosts, columns, batching.shapes(), sharded_axes(config, hosts.mesh.shape), table.size)
        self._feeds: list[Feed] = []  # the one that the other hosts know of, then one that is to replace it
        self._stop = weakref.finalize(self, _close_all, self._feeds)
        pipeline.open()
        self._go(pipeline.beginning())

    def _go(self, state: State) -> None:
        feed = self._pipeline.feed(state, self._exchange)
        self._leave()
        self._feeds.append(feed)
        self._now = state, feed

    def _leave(self) -> None:
        """Keeps the feed that the other hosts know of, which must tell them that this host has left it."""
        kept = min(len(self._feeds), self._hosts.count > 1)
        _close_all(self._feeds[kept:])
        del self._feeds[kept:]
        self._must_hand_over = bool(kept)
        for feed in self._feeds:
            feed.leave()
        self._ended, self._loops = False, []
        self._pinned: State | None = None  # a state that waits for `next` to list its revision of the Hub

    def __next__(self) -> dict[str, jax.Array]:
        self._assert_not_closed()
        _refuse_fork()
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a collective, whose "
                "order among the trainer's must be the same on every host. It prefetches by itself."
            )
        with self._lock, self._hosts.exchanging():
            if self._must_hand_over:
                if (batch := self._feeds[0].hand_over()) is not None:
                    return batch
                self._feeds.pop(0).close()
                self._must_hand_over = False
            pipeline = self._pipeline
            # Evaluation follows training to the revision of the tokenizer that training's state has.
            if self._pinned or (not pipeline.train and pipeline.tokenizer_revision != pipeline.recipe.revision):
                self._reopen()
            batch = self._now[1].next()
            self._ended = batch is None or self._now[1].at_limit()
        if batch is None:
            raise StopIteration
        self._given += 1
        if pipeline.reads and pipeline.train:
            self._watch.tick()
        return batch

    def _reopen(self) -> None:
        pipeline, saved, loops = self._pipeline, self._pinned, self._loops
        pipeline.start_listing(saved)
        pipeline.open()
        state = pipeline.restore(saved) if saved else pipeline.beginning()
        _close_all(self._feeds)
        self._feeds.clear()
        self._go(state)
        self._loops = loops

    def _state(self) -> State:
        start, feed = self._now
        with self._hosts.exchanging():
            progress = feed.totals()
        return start.advanced(progress.position, progress.delivered.tolist())

    def get_state(self) -> dict[str, Any]:
        """A small JSON dict that is equal on all hosts, and resumes on any cluster."""
        return codec.encode(self._pinned or self._state())

    def set_state(self, state: dict[str, Any]) -> None:
        """Every host must call it at the same step. If it raises, the iterator stays as it was."""
        saved = codec.decode(state)
        saved.check_settings(self._pipeline.settings)
        with self._lock:
            if self._pipeline.has_other_revisions(saved):
                self._leave()
                self._pinned = saved
            else:
                self._go(self._pipeline.restore(saved))

    def reset(self) -> None:
        with self._lock:
            if not self._pipeline.train:
                return self._go(self._pipeline.beginning())
            if self._pinned:
                raise RuntimeError("This state is of an earlier revision on the Hub. Call next() before reset().")
            state, feed = self._state(), self._now[1]
            before = feed.totals()
            self._go(state.advanced(feed.schedule.next_pass(state.position), before.delivered.tolist()))
            new = self._now[1]
            new.progress = new.progress._replace(waited_s=before.waited_s, synchronous=before.synchronous)
            return None

    def stats(self) -> dict[str, float]:
        feed = self._now[1]
        with self._hosts.exchanging():
            return stats_of(feed.schedule.streams, feed.totals(), self._exchange.width)

    def start_prefetch(self) -> None:
        with self._lock:
            if not self._closed and not self._pinned:
                self._now[1].start()

    def close(self) -> None:
        super().close()
        self._stop()
        self._pipeline.close()


def _close_all(feeds: list[Feed]) -> None:
    for feed in feeds:
        feed.close()
