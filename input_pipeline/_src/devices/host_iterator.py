"""Gives whole batches as NumPy arrays, in one process, with no devices and no collective.

It is the stream that `create_data_iterator` gives, over another transport and another exchange.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..base import HostMetrics
from ..config import Config, DataSettings, as_config, resolve, sides_of, warn_of_idle_keys
from ..rows import RowFormat, object_column
from ..sources import row_format_of
from ..stream import Batch, BatchRows, Sent, SingleHost, Slab, SlabLayout, TakenRows
from .stream_iterator import Iterators, StreamIterator, checked_together, make_streams, refuse_fork
from .synthetic import synthetic_iterators, with_placeholders


def create_host_iterator(config: Any) -> Iterators:
    """Returns the iterators of `create_data_iterator`, with batches of NumPy arrays.

    The batches and the states are the same. Prompts also have their text, and extra columns may be
    of any type. This process reads all the data by itself, and any thread may call `next`.

    Example:
        train, evaluation = ip.create_host_iterator(config)
        batch = next(train)
    """
    refuse_fork()
    config = as_config(config)
    devices = _devices_for_sizes(config)
    if config.dataset_type == "synthetic":
        warn_of_idle_keys(config, sources=[], token_formats=())
        return synthetic_iterators(config, devices, writer=0, place=np.asarray)
    host = SingleHost()
    sides = [resolve(config, train, devices) for train in sides_of(config)]
    iterators = [
        StreamIterator(stream, NumpyExchange(stream.settings, config.add_source_column), writer=0)
        for stream in make_streams(sides, host, HostMetrics())
    ]
    return checked_together(config, iterators, host)


def _devices_for_sizes(config: Config) -> int:
    """Counts JAX's devices if a key gives a size for each. Otherwise it leaves them alone."""
    has_size_per_device = (
        config.global_batch_size is None
        or config.enable_rampup_batch_size
        or config.batch_layout == "loaded"
        or (config.eval_interval > 0 and config.eval_per_device_batch_size > 0)
    )
    if has_size_per_device:
        return jax.device_count()
    return 1


class _LayoutWithObjects(SlabLayout):
    """Sets aside the fields that hold objects when it fills a slab, which has no room for them."""

    def __init__(self, row_format: RowFormat, with_source: int) -> None:
        super().__init__(row_format, with_source)
        self._pickles: dict[tuple[str, int], bytes] = {}  # by field, and row of the batch

    def fill(self, slab: Slab, takes: Sequence[TakenRows], destinations: np.ndarray) -> None:
        super().fill(slab, takes, destinations)
        for field in self.row_format.object_fields:
            stored = [
                take.rows.field(field.name)[row]
                for take in takes
                for row in range(take.first, take.stop)
            ]
            for destination, pickled in zip(destinations.tolist(), stored, strict=True):
                self._pickles[field.name, destination] = bytes(pickled)

    def take_objects(self, height: int) -> Batch:
        """Returns those columns of the slab that was filled last, and forgets them."""
        columns = {}
        for field in self.row_format.object_fields:
            stored = [self._pickles.pop((field.name, row), b"") for row in range(height)]
            columns[field.name] = object_column(field, stored)
        return columns


class NumpyExchange:
    """The `BatchExchange` that makes the batch's columns in this process."""

    def __init__(self, settings: DataSettings, with_source: bool) -> None:
        row_format = row_format_of(settings.task, settings.sources)
        self._with_objects = _LayoutWithObjects(row_format, int(with_source))
        self.layout: SlabLayout = self._with_objects
        self._heights = settings.schedule.batching.shapes()
        self._columns: Callable[[np.ndarray], Batch] = self.layout.columns
        has_user_task = any(source.has_user_task for source in settings.sources)
        if has_user_task and row_format.finishes:
            self._columns = _traced_on_the_cpu(self.layout.columns)

    def new_slab(self, rows: BatchRows, destinations: np.ndarray) -> Slab:
        """Returns a slab of zeros, in which each row's slot is its place in the batch."""
        return Slab(rows=np.zeros((rows.batch, self.layout.words), np.int32), slots=destinations)

    def send(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Sent:
        """Makes the batch. Each column is an array of its own, which the caller may change."""
        height = self._heights[rows.batch]
        columns = self._columns(slab.rows)
        batch = {name: with_placeholders(columns[name], height) for name in sorted(columns)}
        batch |= self._with_objects.take_objects(height)
        return Sent(batch=batch, total=lambda: status)


def _traced_on_the_cpu(columns: Callable[[Any], Batch]) -> Callable[[np.ndarray], Batch]:
    """Has JAX run it, since the method `columns` of a user's task is written for JAX's arrays."""
    compiled = jax.jit(columns)
    cpu = jax.local_devices(backend="cpu")[0]
    return lambda rows: jax.device_get(compiled(jax.device_put(rows, cpu)))
