"""The iterators of global `jax.Array` batches, and how they are made from a config and a mesh.

The config is resolved here. Of the later stages, only synthetic data and the mesh read it again.
"""

import functools
import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ..base import HostMetrics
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
from ..stream import (
    Batch,
    BatchExchange,
    HostStream,
    SingleHost,
    SlabLayout,
    StarvationWarning,
    on_all_hosts,
    open_sources,
    require_same_config,
    steps_until_the_end,
)
from .choosing import make_exchange
from .collectives import DeviceTransport
from .mesh import BatchAxes, create_mesh, dividing, sharded_axes, spec_of
from .programs import column_shapes
from .stream_iterator import Iterators, StreamIterator, checked_together, make_streams, refuse_fork
from .synthetic import synthetic_iterators


class _Plan(NamedTuple):
    """What a host works out from the config, before it opens any data."""

    config: Config
    settings: list[DataSettings]  # for training, then for evaluation; none for synthetic data
    axes: BatchAxes
    shared: list[Keys]  # what must be the same on all hosts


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
    refuse_fork()
    hosts = DeviceTransport(mesh)
    with hosts.exchanging():
        plan = on_all_hosts(hosts, functools.partial(_plan, config, hosts), quick=True)
        require_same_config(hosts, plan.shared)
        if plan.config.dataset_type == "synthetic":
            if hosts.index == 0:
                warn_of_idle_keys(plan.config, sources=[], token_formats=())
            place = functools.partial(_on_devices, mesh=mesh, axes=plan.axes)
            return synthetic_iterators(plan.config, mesh.size, hosts.processes[0], place)
        return _data_iterators(plan, hosts, source_of_each_token)


def _plan(given: object, hosts: DeviceTransport) -> _Plan:
    """Checks and resolves the config, and chooses the readers."""
    config = as_config(given)
    hosts.choose_readers(config.expansion_factor_real_data)
    is_real = config.dataset_type != "synthetic"
    train_flags = sides_of(config)
    settings = []
    if is_real:
        resolved = [resolve(config, train, hosts.mesh.size) for train in train_flags]
        settings = [
            each._replace(task=each.task._replace(is_for_devices=True)) for each in resolved
        ]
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


def _on_devices(column: np.ndarray, mesh: Mesh, axes: BatchAxes) -> jax.Array:
    """Shards a column that every host has whole."""
    row_axes = dividing(axes.rows, mesh.shape, len(column))
    token_axes: tuple[str, ...] = ()
    if column.ndim > 1:
        token_axes = dividing(axes.tokens, mesh.shape, column.shape[1])
    sharding = NamedSharding(mesh, spec_of(row_axes, token_axes))
    return jax.make_array_from_callback(column.shape, sharding, column.__getitem__)


def _data_iterators(plan: _Plan, hosts: DeviceTransport, source_of_each_token: bool) -> Iterators:
    """Makes the streams, and gives each an exchange and an iterator."""
    source_axes = 2 if source_of_each_token else int(plan.config.add_source_column)
    iterators = []
    for stream in make_streams(plan.settings, hosts, HostMetrics(jax.profiler.TraceAnnotation)):
        settings = stream.settings
        layout = SlabLayout(row_format_of(settings.task, settings.sources), source_axes)
        exchange = make_exchange(hosts, layout, settings, plan.axes)
        iterators.append(DataIterator(stream, hosts, exchange))
    return checked_together(plan.config, iterators, hosts)


class DataIterator(StreamIterator):
    """Gives a host's stream as global batches, and keeps its collectives in order."""

    def __init__(self, stream: HostStream, hosts: DeviceTransport, exchange: BatchExchange) -> None:
        super().__init__(stream, exchange, writer=hosts.processes[0])
        self._hosts = hosts
        self._layout = exchange.layout
        self._thread = threading.get_ident()
        self._starvation: StarvationWarning | None = None
        if self._is_training and hosts.index in hosts.readers:
            self._starvation = StarvationWarning(stream.metrics, stream.situation)

    @property
    def column_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The columns' shapes and types, for a batch of one row."""
        return column_shapes(self._layout)

    def _exchanging(self) -> AbstractContextManager:
        return self._hosts.exchanging()

    def __next__(self) -> Batch:
        if self._hosts.count > 1 and threading.get_ident() != self._thread:
            raise RuntimeError(
                "With several hosts, call next() on the thread that made the iterator: it runs a "
                "collective, whose order among the trainer's must be the same on every host. "
                "It prefetches by itself."
            )
        batch = super().__next__()
        if self._starvation:
            self._starvation.tick()
        return batch
