"""Turns the readers' slabs into one global batch, with one reduce-scatter."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.devices.columns import Columns
from input_pipeline.devices.hosts import Hosts, compile_for, from_words, to_words
from input_pipeline.devices.mesh import dividing, spec_of
from input_pipeline.devices.readers import slab_sizes

CHUNK_BYTES = 32 << 20  # of the batch, on one device at a time


class Exchange:
    """`shapes` maps each batch size to the rows of its arrays, and `axes` are those of `data_sharding`."""

    def __init__(
        self, hosts: Hosts, columns: Columns, shapes: Mapping[int, int], axes: list[list[str]], table_size: int
    ) -> None:
        self.hosts, self.width = hosts, columns.width
        self._columns, self._shapes, self._axes, self._table_size = columns, shapes, axes, table_size
        self._words = 2 * columns.width + 2
        self._sizes = {
            rows: slab_sizes(rows, len(hosts.readers), hosts.fewest_devices) if hosts.count > 1 else [shapes[rows]]
            for rows in shapes
        }
        self._programs = {(rows, size): self._compile(rows, size) for rows in shapes for size in self._sizes[rows]}
        hosts.compile_total(table_size)

    def _compile(self, rows: int, size: int) -> Any:
        hosts, shape = self.hosts, self.hosts.mesh.shape
        axes = dividing(self._axes[0], shape, self._shapes[rows])
        one_row = jax.eval_shape(self._columns.derive, jax.ShapeDtypeStruct((1, self._words), np.int32))
        along = {name: dividing(self._axes[1], shape, a.shape[1]) if a.ndim > 1 else () for name, a in one_row.items()}
        specs = {name: spec_of(axes, along[name]) for name in along}

        def finish(local: jax.Array) -> dict[str, jax.Array]:
            batch = self._columns.derive(local)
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
                (size, self._words), np.int32, sharding=NamedSharding(hosts.mesh, spec_of(axes))
            )
            return compile_for(hosts.mesh, finish, specs, whole)

        def exchange(slab: jax.Array, table: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
            return finish(self._move(slab, self._shapes[rows], axes)), lax.psum(table, hosts.axes)

        arguments = hosts.struct((size, self._words), np.int32), hosts.struct((2, self._table_size), np.uint32)
        return compile_for(hosts.mesh, exchange, (specs, PartitionSpec()), *arguments)

    def _move(self, slab: jax.Array, rows: int, axes: tuple[str, ...]) -> jax.Array:
        """Scatters this device's rows into zeros and sums over all devices, which is right for any device order."""
        places = jnp.where(slab[:, -1] > 0, slab[:, -1] - 1, rows)  # Placeholder rows point past the end.
        scattered = tuple(axis for axis in axes if axis in self.hosts.axes)
        others = tuple(axis for axis in self.hosts.axes if axis not in axes)

        def move(part: jax.Array) -> jax.Array:
            moved = jnp.zeros((rows, part.shape[1]), part.dtype).at[places].set(part, mode="drop")
            moved = lax.psum_scatter(moved, scattered, tiled=True) if scattered else moved
            return lax.psum(moved, others) if others else moved

        chunks = -(-rows * self._words * 4 // CHUNK_BYTES)
        if chunks == 1:
            return move(slab)
        parts = jnp.pad(slab, ((0, 0), (0, -self._words % chunks))).reshape(len(slab), chunks, -1)
        moved = lax.map(move, parts.swapaxes(0, 1)).swapaxes(0, 1)
        return moved.reshape(len(moved), -1)

    def _size(self, rows: int, most: int) -> int:
        return next(size for size in self._sizes[rows] if size * self.hosts.fewest_devices >= most)

    def slab(self, rows: int, most: int, mine: int) -> np.ndarray:
        """Zeros for this host's `mine` rows, when the fullest reader has `most`. One host lays out the whole batch."""
        size = self._size(rows, most)
        height = size if self.hosts.count == 1 else -(-mine // size) * size
        # The CPU backend takes an aligned array without a copy.
        memory = np.zeros(height * self._words + 16, np.int32)
        start = -memory.ctypes.data % 64 // 4
        return memory[start : start + height * self._words].reshape(height, self._words)

    def send(
        self, slab: np.ndarray, rows: int, most: int, table: np.ndarray
    ) -> tuple[dict[str, jax.Array], Callable[[], np.ndarray]]:
        """Starts the exchange. Returns the batch, and a function that waits for the sum of the hosts' tables."""
        hosts, size = self.hosts, self._size(rows, most)
        program = self._programs[rows, size]
        if hosts.count == 1:
            return program(slab), lambda: table
        parts = [slab[start : start + size] for start in range(0, len(slab), size)]
        batch, total = program(
            hosts.spread(parts, (size, self._words), np.int32),
            hosts.spread([to_words(table)], (2, len(table)), np.uint32),
        )
        total.copy_to_host_async()
        return batch, functools.cache(lambda: from_words(total))
