"""The iterators that users hold."""

import json
import threading
import weakref
from typing import Any

import jax
from jax.sharding import Mesh

from input_pipeline import order
from input_pipeline.checkpointable import Iterator
from input_pipeline.config.keys import Config
from input_pipeline.config.loading import as_config
from input_pipeline.devices.columns import Columns
from input_pipeline.devices.exchange import Exchange
from input_pipeline.devices.hosts import Hosts
from input_pipeline.devices.mesh import sharded_axes
from input_pipeline.errors import ConfigError
from input_pipeline.feed.feed import Feed, Progress
from input_pipeline.feed.links import together
from input_pipeline.feed.pipeline import Pipeline, storage_for
from input_pipeline.feed.stats import WaitWatch, stats_of
from input_pipeline.feed.table import Table
from input_pipeline.meter import Meter
from input_pipeline.rows.recipe import Recipe, prompt_length, row_width
from input_pipeline.schedule import state as states
from input_pipeline.synthetic import Synthetic


def create_data_iterator(config: Any, mesh: Mesh) -> tuple[Iterator, Iterator | None]:
    """The training iterator, and that for evaluation if `eval_interval` is above 0.

    Every host of the mesh must call this, and then `next` on the same thread. `config` is a `Config` or MaxText's.
    """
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

    (checked, pipelines, terms), digests = together(hosts, plan)
    if len(set(digests)) > 1:
        raise _disagreement(hosts, terms, digests)
    if not pipelines:
        return Synthetic(checked, True, hosts), Synthetic(checked, False, hosts) if checked.eval_interval > 0 else None
    for pipeline in pipelines:
        pipeline.start_listing()
    train, *evaluation = (DataIterator(pipeline, hosts, pipeline is pipelines[0]) for pipeline in pipelines)
    return train, evaluation[0] if evaluation else None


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
    def __init__(self, pipeline: Pipeline, hosts: Hosts, train: bool) -> None:
        super().__init__(hosts.processes[0])
        self.source_names = [spec.name for spec in pipeline.specs]
        self.meter = pipeline.meter
        self._pipeline, self._hosts, self._train = pipeline, hosts, train
        self._stop: Any = lambda: None
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._watch = WaitWatch(pipeline.meter)
        config, batching = pipeline.config, pipeline.rules.batching
        columns = Columns(config.max_target_length, row_width(config), prompt_length(config), config.add_source_column)
        table = Table(len(pipeline.specs), batching.rows)
        self._exchange = Exchange(hosts, columns, batching.shapes(), sharded_axes(config, hosts.mesh.shape), table.size)
        pipeline.open()
        self._go(*pipeline.beginning())

    def _go(self, frame: states.Frame, progress: Progress) -> None:
        feed = self._pipeline.feed(frame, progress, self._exchange)
        self._stop()
        self._stop = weakref.finalize(self, feed.close)
        self._now: tuple[states.Frame, Feed] = frame, feed
        self._ended = False
        self._pinned: dict[str, Any] | None = None  # a state that waits for `next` to list its revision of the Hub

    def __iter__(self) -> "DataIterator":
        """Rewinds evaluation that has ended, so that a second loop over it does not silently see nothing."""
        if self._ended and not self._train:
            self.reset()
        return self

    def __next__(self) -> dict[str, jax.Array]:
        self._assert_not_closed()
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a collective, whose "
                "order among the trainer's must be the same on every host. It prefetches by itself."
            )
        with self._lock:
            if state := self._pinned:
                self._pipeline.start_listing(self._pipeline.other_revisions(state))
                self._pipeline.open()
                self._go(*self._pipeline.restore(state))
            batch = self._now[1].next()
            self._ended = batch is None or self._now[1].at_limit()
        if batch is None:
            raise StopIteration
        if self._pipeline.reads and self._train:
            self._watch.tick()
        return batch

    def get_state(self) -> dict[str, Any]:
        """A small JSON dict that is equal on all hosts, and resumes on any cluster."""
        if state := self._pinned:
            return states.seal(state)
        frame, feed = self._now
        progress = feed.totals()
        return states.to_state(frame, progress.position, progress.delivered.tolist())

    def set_state(self, state: dict[str, Any]) -> None:
        """Every host must call it at the same step. If it raises, the iterator stays as it was."""
        state = states.verify(state)
        states.check_settings(self._pipeline.settings, state)
        with self._lock:
            if self._pipeline.other_revisions(state):
                self._pinned = state
            else:
                self._go(*self._pipeline.restore(state))

    def reset(self) -> None:
        with self._lock:
            frame, feed = self._now
            if self._train and self._pinned:
                raise RuntimeError("This state is of an earlier revision on the Hub. Call next() before reset().")
            if self._train:
                progress = feed.totals()
                self._go(frame, progress._replace(position=feed.schedule.next_pass(progress.position)))
            else:
                self._go(*self._pipeline.beginning())

    def stats(self) -> dict[str, float]:
        feed = self._now[1]
        return stats_of(feed.schedule.streams, feed.totals(), self._exchange.width)

    def start_prefetch(self) -> None:
        with self._lock:
            if not self._closed and not self._pinned:
                self._now[1].start()

    def close(self) -> None:
        super().close()
        self._stop()
        self._pipeline.close()
