"""The iterators that users hold. The config is resolved here, and only synthetic data and the mesh read it too."""

import functools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from ..base import ConfigError, HostMetrics, Json
from ..config import (
    Config,
    DataSettings,
    Keys,
    as_config,
    never_ends,
    resolve,
    sides_of,
    warn_of_idle_keys,
)
from ..sources import row_format_of
from ..storage import Storage
from ..stream import (
    Batch,
    BatchExchange,
    HostStream,
    ListedSources,
    SingleHost,
    SlabLayout,
    StarvationWarning,
    check_overlap,
    make_tasks,
    on_all_hosts,
    open_sources,
    require_same_config,
    steps_until_the_end,
)
from ..tokenizers import RunTokenizer
from ..workers import Resources
from .checkpointable import CheckpointableIterator
from .collectives import DeviceTransport
from .exchange import make_exchange
from .mesh import BatchAxes, create_mesh, sharded_axes
from .programs import column_shapes
from .synthetic import SyntheticIterator

_first_process: int | None = None  # to make an iterator


class _Plan(NamedTuple):
    config: Config
    settings: list[DataSettings]  # for training, then for evaluation; none for synthetic data
    axes: BatchAxes
    shared: list[Keys]  # what must be the same on all hosts


Iterators = tuple[CheckpointableIterator, CheckpointableIterator | None]


def create_data_iterator(config: Any, mesh: Mesh | None = None) -> Iterators:
    """The training iterator, and that for evaluation if `eval_interval` is above 0.

    Every host of the mesh must call this, and then `next` on the same thread. `config` is a `Config` or MaxText's.
    Without a mesh, it uses that of `create_mesh`.
    """
    return create_iterators(config, create_mesh(config) if mesh is None else mesh)


def estimate_steps(config: Any) -> int | None:
    """The optimizer steps until the data ends, or None if it never does.

    It reads a sample of each source on the host that calls it, and gives the same number on every host.
    """
    config = as_config(config)
    if never_ends(config):
        return None
    return steps_until_the_end(
        open_sources(resolve(config, True, jax.device_count()), SingleHost())
    )


def create_iterators(config: Any, mesh: Mesh, source_of_each_token: bool = False) -> Iterators:
    _refuse_fork()
    hosts = DeviceTransport(mesh)
    with hosts.exchanging():
        plan = on_all_hosts(hosts, functools.partial(_plan, config, hosts), quick=True)
        require_same_config(hosts, plan.shared)
        metrics, streams = HostMetrics(jax.profiler.TraceAnnotation), []
        if plan.settings:
            tasks, sides = make_tasks(
                plan.settings, hosts, Storage(plan.settings[0].storage, metrics)
            )
            resources = Resources.of(plan.settings[0])
            streams = [HostStream(each, hosts, tasks, resources) for each in sides]

        def make(train: bool) -> CheckpointableIterator:
            if not streams:
                return SyntheticIterator(plan.config, hosts, train)
            stream = streams[0 if train else 1]
            layout = SlabLayout(
                row_format_of(stream.settings.task, stream.settings.sources),
                2 if source_of_each_token else plan.config.add_source_column,
            )
            return DataIterator(
                stream, hosts, make_exchange(hosts, layout, stream.settings, plan.axes)
            )

        training = make(train=True)
        evaluation = make(train=False) if plan.config.eval_interval > 0 else None
        listed = [stream.data for stream in streams]
        if listed:
            check_overlap(listed, hosts)
        if len(streams) == 2:
            streams[0].also_check(streams[1])
    if hosts.index == 0:
        _warn_of_idle_keys(plan.config, listed)
    return training, evaluation


def _plan(given: object, hosts: DeviceTransport) -> _Plan:
    config = as_config(given)
    hosts.choose_readers(config.expansion_factor_real_data)
    sides, is_real = sides_of(config), config.dataset_type != "synthetic"
    settings = [resolve(config, train, hosts.mesh.size) for train in sides if is_real]
    axes = sharded_axes(config, hosts.mesh.shape)
    shared: Keys = {"data_sharding": axes, "add_source_column": config.add_source_column}
    shared |= {
        "dataset_type or eval_interval": [is_real, sides],
        "readers": is_real and hosts.readers,
    }
    shared["allow_eval_overlap"] = config.allow_eval_overlap
    return _Plan(config, settings, axes, [shared, *(each.shared() for each in settings)])


def _refuse_fork() -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise ConfigError(
            "This process is a fork of one that had made an iterator, and neither its threads nor JAX's survive a "
            "fork. Start it with multiprocessing's method `spawn`."
        )


def _warn_of_idle_keys(config: Config, sides: Sequence[ListedSources]) -> None:
    sources = [source for side in sides for source in side.sources]
    token_formats = {source.listing.format for source in sources if source.listing.is_token_file}
    warn_of_idle_keys(config, [source.spec for source in sources], token_formats)


class DataIterator(CheckpointableIterator):
    def __init__(self, stream: HostStream, hosts: DeviceTransport, exchange: BatchExchange) -> None:
        super().__init__(hosts.processes[0], stream.settings.is_training)
        self.source_names = [source.name for source in stream.settings.sources]
        self.metrics = stream.metrics
        self._stream, self._hosts, self._thread = stream, hosts, threading.get_ident()
        self._close_stream = weakref.finalize(self, stream.close)
        feeds_training = self._is_training and hosts.index in hosts.readers
        self._watch = StarvationWarning(stream.metrics) if feeds_training else None
        self._layout = exchange.layout
        stream.open(exchange)

    @property
    def column_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of a batch of one row."""
        return column_shapes(self._layout)

    def __next__(self) -> Batch:
        self._assert_not_closed()
        _refuse_fork()
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a collective, whose "
                "order among the trainer's must be the same on every host. It prefetches by itself."
            )
        self._has_moved = True
        with self._hosts.exchanging():
            batch = self._stream.next()
        if batch is None:
            raise StopIteration(self._stream.loop.end_reason or None)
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
        self._has_moved = True

    def reset(self) -> None:
        with self._hosts.exchanging():
            self._stream.reset()
        self._has_moved = False

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        with self._hosts.exchanging():
            self._stream.set_weights(weights)

    @property
    def tokenizer(self) -> RunTokenizer:
        return RunTokenizer(self._stream.tasks.tokenizer)

    def stats(self) -> dict[str, float]:
        with self._hosts.exchanging():
            return self._stream.stats()

    def worker_ids(self) -> list[int]:
        """The process ids of this host's workers."""
        return self._stream.resources.workers.pids()

    def start_prefetch(self) -> None:
        if not self._closed:
            self._stream.start_prefetch()

    def close(self) -> None:
        super().close()
        self._close_stream()
