"""Turns the readers' slabs into one global batch, with one reduce-scatter."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ..config import DataSettings
from ..host import DESTINATION, Batch, Sent, SlabLayout, SlabSize, slab_sizes, status_size
from .collectives import DeviceTransport, compile_for, join_int64, split_int64
from .mesh import BatchAxes, dividing, spec_of

CHUNK_BYTES = 32 << 20  # of the batch, on one device at a time


class DeviceExchange:
    """Compiles a program for each size of batch and of slab, all at the start."""

    def __init__(self, hosts: DeviceTransport, layout: SlabLayout, settings: DataSettings, axes: BatchAxes) -> None:
        self.hosts, self.layout, self._axes = hosts, layout, axes
        self._shapes = shapes = settings.schedule.batching.shapes()
        self._status_words = status_size(len(settings.sources), settings.schedule.batching.rows)
        self._sizes = {
            rows: slab_sizes(rows, len(hosts.readers), hosts.fewest_devices) if hosts.count > 1 else [shapes[rows]]
            for rows in shapes
        }
        self._programs = {(rows, size): self._compile(rows, size) for rows in shapes for size in self._sizes[rows]}
        hosts.compile_total(self._status_words)

    def _compile(self, rows: int, size: int) -> jax.stages.Compiled:
        hosts, shape = self.hosts, self.hosts.mesh.shape
        axes = dividing(self._axes.rows, shape, self._shapes[rows])
        one_row = jax.eval_shape(self.layout.columns, jax.ShapeDtypeStruct((1, self.layout.words), np.int32))
        along = {
            name: dividing(self._axes.tokens, shape, a.shape[1]) if a.ndim > 1 else () for name, a in one_row.items()
        }
        specs = {name: spec_of(axes, along[name]) for name in along}

        def finish(local: jax.Array) -> Batch:
            batch = self.layout.columns(local)
            for name, column in batch.items():
                if self._shapes[rows] > rows:
                    numbers = (lax.axis_index(axes) if axes else 0) * len(local) + jnp.arange(len(local))
                    column = jnp.where((numbers < rows).reshape(-1, *[1] * (column.ndim - 1)), column, -1)
                if along[name]:
                    part = column.shape[1] // math.prod(shape[axis] for axis in along[name])
                    column = lax.dynamic_slice_in_dim(column, lax.axis_index(along[name]) * part, part, axis=1)
                batch[name] = column
            return batch

        if hosts.count == 1:
            whole = jax.ShapeDtypeStruct(
                (size, self.layout.words), np.int32, sharding=NamedSharding(hosts.mesh, spec_of(axes))
            )
            return compile_for(hosts.mesh, finish, specs, whole)

        def exchange(slab: jax.Array, table: jax.Array) -> tuple[Batch, jax.Array]:
            return finish(self._move(slab, self._shapes[rows], axes)), lax.psum(table, hosts.axes)

        arguments = hosts.struct((size, self.layout.words), np.int32), hosts.struct((2, self._status_words), np.uint32)
        return compile_for(hosts.mesh, exchange, (specs, PartitionSpec()), *arguments)

    def _move(self, slab: jax.Array, rows: int, axes: tuple[str, ...]) -> jax.Array:
        """Scatters this device's rows into zeros and sums over all devices, which is right for any device order."""
        destinations = self.layout.read(slab, DESTINATION)
        destinations = jnp.where(destinations < 0, rows, destinations)  # Placeholder rows point past the end.
        scattered = tuple(axis for axis in axes if axis in self.hosts.axes)
        others = tuple(axis for axis in self.hosts.axes if axis not in axes)

        def move(part: jax.Array) -> jax.Array:
            moved = jnp.zeros((rows, part.shape[1]), part.dtype).at[destinations].set(part, mode="drop")
            moved = lax.psum_scatter(moved, scattered, tiled=True) if scattered else moved
            return lax.psum(moved, others) if others else moved

        chunks = -(-rows * self.layout.words * 4 // CHUNK_BYTES)
        if chunks == 1:
            return move(slab)
        parts = jnp.pad(slab, ((0, 0), (0, -self.layout.words % chunks))).reshape(len(slab), chunks, -1)
        moved = lax.map(move, parts.swapaxes(0, 1)).swapaxes(0, 1)
        return moved.reshape(len(moved), -1)

    def _device_rows(self, size: SlabSize) -> int:
        return next(rows for rows in self._sizes[size.batch] if rows * self.hosts.fewest_devices >= size.fullest)

    def new_slab(self, size: SlabSize) -> np.ndarray:
        each, words = self._device_rows(size), self.layout.words
        height = each if self.hosts.count == 1 else -(-size.own // each) * each
        # The CPU backend takes an aligned array without a copy.
        memory = np.zeros(height * words + 16, np.int32)
        start = -memory.ctypes.data % 64 // 4
        return memory[start : start + height * words].reshape(height, words)

    def send(self, slab: np.ndarray, size: SlabSize, status: np.ndarray) -> Sent:
        hosts, each = self.hosts, self._device_rows(size)
        program = self._programs[size.batch, each]
        if hosts.count == 1:
            return Sent(program(slab), lambda: status)
        parts = [slab[start : start + each] for start in range(0, len(slab), each)]
        batch, total = program(
            hosts.spread(parts, (each, self.layout.words), np.int32),
            hosts.spread([split_int64(status)], (2, len(status)), np.uint32),
        )
        total.copy_to_host_async()
        return Sent(batch, functools.cache(lambda: join_int64(total)))
