"""The iterators that users hold, and how they are put together from a config and a mesh.

The config is resolved here. Of the later stages, only synthetic data and the mesh read it again.
"""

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

_first_process: int | None = None  # the id of the first process that made an iterator


class _Plan(NamedTuple):
    """What a host works out from the config, before it opens any data."""

    config: Config
    settings: list[DataSettings]  # for training, then for evaluation; none for synthetic data
    axes: BatchAxes
    shared: list[Keys]  # what must be the same on all hosts


Iterators = tuple[CheckpointableIterator, CheckpointableIterator | None]


def create_data_iterator(config: Any, mesh: Mesh | None = None) -> Iterators:
    """Returns the training iterator, and that for evaluation if `eval_interval` is above 0.

    Every host of the mesh must call this, and then `next` on the same thread. `config` is a
    `Config` or MaxText's. Without a mesh, it uses that of `create_mesh`.
    """
    if mesh is None:
        mesh = create_mesh(config)
    return create_iterators(config, mesh)


def estimate_steps(config: Any) -> int | None:
    """Estimates the optimizer steps until the data ends, or returns None if it never does.

    It reads a sample of each source on the host that calls it, and gives the same number on every
    host.
    """
    config = as_config(config)
    if never_ends(config):
        return None
    settings = resolve(config, True, jax.device_count())
    return steps_until_the_end(open_sources(settings, SingleHost()))


def create_iterators(config: Any, mesh: Mesh, source_of_each_token: bool = False) -> Iterators:
    """Does the work of `create_data_iterator`.

    With `source_of_each_token`, batches have a column `source` with an entry for each token.
    """
    _refuse_fork()
    hosts = DeviceTransport(mesh)
    with hosts.exchanging():
        plan = on_all_hosts(hosts, functools.partial(_plan, config, hosts), quick=True)
        require_same_config(hosts, plan.shared)
        if plan.config.dataset_type == "synthetic":
            streams = []
            iterators = _synthetic_iterators(plan.config, hosts)
        else:
            streams = _make_streams(plan, hosts)
            iterators = _data_iterators(plan, streams, hosts, source_of_each_token)
    if hosts.index == 0:
        _warn_of_idle_keys(plan.config, [stream.data for stream in streams])
    return iterators


def _plan(given: object, hosts: DeviceTransport) -> _Plan:
    """Checks and resolves the config, and chooses the readers."""
    config = as_config(given)
    hosts.choose_readers(config.expansion_factor_real_data)
    is_real = config.dataset_type != "synthetic"
    train_flags = sides_of(config)
    settings = []
    if is_real:
        settings = [resolve(config, train, hosts.mesh.size) for train in train_flags]
    axes = sharded_axes(config, hosts.mesh.shape)
    shared: Keys = {
        "data_sharding": axes,
        "add_source_column": config.add_source_column,
        "dataset_type or eval_interval": [is_real, train_flags],
        "readers": is_real and hosts.readers,
        "allow_eval_overlap": config.allow_eval_overlap,
    }
    all_shared = [shared, *(each.shared() for each in settings)]
    return _Plan(config=config, settings=settings, axes=axes, shared=all_shared)


def _synthetic_iterators(config: Config, hosts: DeviceTransport) -> Iterators:
    training = SyntheticIterator(config, hosts, train=True)
    if config.eval_interval <= 0:
        return training, None
    return training, SyntheticIterator(config, hosts, train=False)


def _make_streams(plan: _Plan, hosts: DeviceTransport) -> list[HostStream]:
    """Makes the stream for training, then any for evaluation. They share tasks and workers."""
    training = plan.settings[0]
    storage = Storage(training.storage, HostMetrics(jax.profiler.TraceAnnotation))
    tasks, all_settings = make_tasks(plan.settings, hosts, storage)
    resources = Resources(training)
    return [HostStream(settings, hosts, tasks, resources) for settings in all_settings]


def _data_iterators(
    plan: _Plan, streams: list[HostStream], hosts: DeviceTransport, source_of_each_token: bool
) -> Iterators:
    """Gives each stream an exchange and an iterator, and checks them against each other."""
    source_axes = 2 if source_of_each_token else int(plan.config.add_source_column)
    iterators = []
    for stream in streams:
        settings = stream.settings
        layout = SlabLayout(row_format_of(settings.task, settings.sources), source_axes)
        exchange = make_exchange(hosts, layout, settings, plan.axes)
        iterators.append(DataIterator(stream, hosts, exchange))
    check_overlap([stream.data for stream in streams], hosts)
    if len(streams) == 1:
        return iterators[0], None
    streams[0].also_check(streams[1])
    return iterators[0], iterators[1]


def _refuse_fork() -> None:
    """Raises in a process that was forked after an iterator had been made."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
    if _first_process != os.getpid():
        raise ConfigError(
            "This process is a fork of one that had made an iterator, and neither its threads nor "
            "JAX's survive a fork. Start it with multiprocessing's method `spawn`."
        )


def _warn_of_idle_keys(config: Config, listed: Sequence[ListedSources]) -> None:
    """Warns of keys that have no effect on the sources as they were found."""
    sources = [source for each in listed for source in each.sources]
    token_formats = {source.listing.format for source in sources if source.listing.is_token_file}
    warn_of_idle_keys(config, [source.spec for source in sources], token_formats)


class DataIterator(CheckpointableIterator):
    """Gives a host's stream as global batches, and keeps its collectives in order."""

    def __init__(self, stream: HostStream, hosts: DeviceTransport, exchange: BatchExchange) -> None:
        super().__init__(hosts.processes[0], stream.settings.is_training)
        self.source_names = [source.name for source in stream.settings.sources]
        self.metrics = stream.metrics
        self._stream = stream
        self._hosts = hosts
        self._layout = exchange.layout
        self._thread = threading.get_ident()
        self._close_stream = weakref.finalize(self, stream.close)
        self._starvation: StarvationWarning | None = None
        if self._is_training and hosts.index in hosts.readers:
            self._starvation = StarvationWarning(stream.metrics)
        stream.open(exchange)

    @property
    def column_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The columns' shapes and types, for a batch of one row."""
        return column_shapes(self._layout)

    def __next__(self) -> Batch:
        self._assert_not_closed()
        _refuse_fork()
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a "
                "collective, whose order among the trainer's must be the same on every host. "
                "It prefetches by itself."
            )
        self._has_moved = True
        with self._hosts.exchanging():
            batch = self._stream.next()
        if batch is None:
            raise StopIteration(self._stream.loop.end_reason or None)
        if self._starvation:
            self._starvation.tick()
        return batch

    def get_state(self) -> dict[str, Json]:
        """Returns a small JSON dict that is equal on all hosts, and resumes on any cluster."""
        with self._hosts.exchanging():
            return self._stream.get_state()

    def set_state(self, state: dict[str, Json]) -> None:
        """Goes to a saved state. Every host must call it at the same step.

        If it raises, the iterator stays as it was.
        """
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
        """Returns the process ids of this host's workers."""
        return self._stream.resources.workers.pids()

    def start_prefetch(self) -> None:
        """Starts reading now, and not at the first `next`."""
        if not self._closed:
            self._stream.start_prefetch()

    def close(self) -> None:
        """Stops reading. It also happens when the iterator is collected."""
        super().close()
        self._close_stream()
