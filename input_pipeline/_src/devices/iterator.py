"""The iterators that users hold. This is where a config is read for the last time."""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from ..base import ConfigError, HostMetrics, Json, log
from ..config import Config, as_config, resolve, warn_of_idle_keys
from ..host import (
    Batch,
    HostStream,
    ListedSource,
    SlabLayout,
    WaitWatch,
    on_all_hosts,
    require_same_config,
    status_size,
)
from ..storage import Storage
from ..tasks import TaskFactory
from .checkpointable import CheckpointableIterator
from .collectives import DeviceTransport
from .exchange import DeviceExchange
from .mesh import sharded_axes
from .synthetic import SyntheticIterator

_first_process: int | None = None  # to make an iterator


def create_data_iterator(config: Any, mesh: Mesh) -> tuple[CheckpointableIterator, CheckpointableIterator | None]:
    """The training iterator, and that for evaluation if `eval_interval` is above 0.

    Every host of the mesh must call this, and then `next` on the same thread. `config` is a `Config` or MaxText's.
    """
    _refuse_fork()
    hosts = DeviceTransport(mesh)
    with hosts.exchanging():
        config = on_all_hosts(hosts, functools.partial(as_config, config))
        sides = (True, False) if config.eval_interval > 0 else (True,)
        real_sides = () if config.dataset_type == "synthetic" else sides
        settings, axes = on_all_hosts(
            hosts,
            lambda: ([resolve(config, train, mesh.size) for train in real_sides], sharded_axes(config, mesh.shape)),
        )
        hosts.choose_readers(config.expansion_factor_real_data)
        shared = {"data_sharding": axes, "add_source_column": config.add_source_column}
        shared |= {"dataset_type or eval_interval": [real_sides, sides], "readers": real_sides and hosts.readers}
        require_same_config(hosts, [shared, *(each.shared() for each in settings)])
        if not settings:
            train = SyntheticIterator(config, hosts)
            return train, SyntheticIterator(config, hosts, train) if sides[1:] else None
        metrics = HostMetrics(jax.profiler.TraceAnnotation)
        tasks = TaskFactory(settings[0].task, Storage(settings[0].storage, metrics))
        streams = [HostStream(each, hosts, tasks, metrics) for each in settings]
        layout = SlabLayout(tasks.row_format, config.add_source_column)
        training = DataIterator(streams[0], hosts, layout, axes)
        evaluation = DataIterator(streams[1], hosts, layout, axes, training) if sides[1:] else None
    if hosts.index == 0:
        _warn_of_likely_mistakes(config, *(stream.data.sources for stream in streams))
    return training, evaluation


def _refuse_fork() -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise ConfigError(
            "This process is a fork of one that had made an iterator, and neither its threads nor JAX's survive a "
            "fork. Start it with multiprocessing's method `spawn`."
        )


def _warn_of_likely_mistakes(
    config: Config, trained: Sequence[ListedSource], evaluated: Sequence[ListedSource] = ()
) -> None:
    token_formats = {source.listing.format for source in (*trained, *evaluated) if source.listing.is_token_file}
    warn_of_idle_keys(config, [source.spec for source in (*trained, *evaluated)], token_formats)
    for source in evaluated:
        if any(source.listing.files == other.listing.files for other in trained):
            log.warning("%s gives evaluation the same data as training has.", source.spec.key)


class DataIterator(CheckpointableIterator):
    def __init__(
        self,
        stream: HostStream,
        hosts: DeviceTransport,
        layout: SlabLayout,
        axes: list[list[str]],
        training: CheckpointableIterator | None = None,
    ) -> None:
        super().__init__(hosts.processes[0], training)
        self.source_names = [source.name for source in stream.settings.sources]
        self.metrics = stream.metrics
        self._stream, self._hosts, self._thread = stream, hosts, threading.get_ident()
        self._close_stream = weakref.finalize(self, stream.close)
        self._watch = WaitWatch(stream.metrics) if training is None and hosts.index in hosts.readers else None
        batching = stream.settings.schedule.batching
        status_words = status_size(len(self.source_names), batching.rows)
        stream.open(DeviceExchange(hosts, layout, batching.shapes(), axes, status_words))

    def __next__(self) -> Batch:
        self._assert_not_closed()
        _refuse_fork()
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a collective, whose "
                "order among the trainer's must be the same on every host. It prefetches by itself."
            )
        with self._hosts.exchanging():
            batch = self._stream.next()
        self._ended = batch is None or self._stream.loop.at_limit()
        if batch is None:
            raise StopIteration
        self._given += 1
        if self._watch:
            self._watch.tick()
        return batch

    def get_state(self) -> dict[str, Json]:
        """A small JSON dict that is equal on all hosts, and resumes on any cluster."""
        with self._hosts.exchanging():
            return self._stream.get_state()

    def set_state(self, state: dict[str, Json]) -> None:
        """Every host must call it at the same step. If it raises, the iterator stays as it was."""
        self._stream.set_state(state)
        self._ended, self._loops = False, []

    def reset(self) -> None:
        with self._hosts.exchanging():
            self._stream.reset()
        self._ended, self._loops = False, []

    def stats(self) -> dict[str, float]:
        with self._hosts.exchanging():
            return self._stream.stats()

    def start_prefetch(self) -> None:
        if not self._closed:
            self._stream.start_prefetch()

    def close(self) -> None:
        super().close()
        self._close_stream()
