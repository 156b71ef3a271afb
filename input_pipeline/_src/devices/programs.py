"""The compiled program that makes a batch of the hosts' slabs.

Building it needs no device of this process. The methods that take arrays run under `shard_map`, so
each sees one device's part. A *shard* is the consecutive rows of the batch that a device holds. If
the batch is not sharded over every axis of the mesh, several devices hold *copies* of a shard.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..stream import DESTINATION, Batch, SlabLayout
from .collectives import compile_for, shared_axes, struct_over
from .mesh import BatchAxes, dividing, spec_of
from .routes import Routes, Stage

_NO_SLOT = -1  # It is also the destination that an empty row of a slab has.


class BatchProgram(NamedTuple):
    """Describes the program for one size of batch."""

    mesh: Mesh
    layout: SlabLayout
    axes: BatchAxes
    rows: int
    height: int  # of the arrays: the real rows, then any placeholders

    @property
    def row_axes(self) -> tuple[str, ...]:
        """The axes of the mesh over which the rows are sharded."""
        return dividing(self.axes.rows, self.mesh.shape, self.height)

    @property
    def shards(self) -> int:
        return self._devices_along(self.row_axes)

    @property
    def shard_rows(self) -> int:
        return self.height // self.shards

    def by_shard(self, values: np.ndarray) -> np.ndarray:
        """Rearranges an array in the mesh's shape as `[shards, copies of a shard]`."""
        indices = [self.mesh.axis_names.index(axis) for axis in self.row_axes]
        row_axes_first = np.moveaxis(values, indices, range(len(indices)))
        return row_axes_first.reshape(self.shards, -1)

    def compile_alone(self) -> jax.stages.Compiled:
        """Compiles `slab -> batch` for a single host, whose slab has every row in its place."""
        sharding = NamedSharding(self.mesh, spec_of(self.row_axes))
        slab = jax.ShapeDtypeStruct((self.height, self.layout.words), np.int32, sharding=sharding)
        return compile_for(self.mesh, self._columns, self._column_specs(), slab)

    def compile_exchange(self, routes: Routes, status_words: int) -> jax.stages.Compiled:
        """Compiles `slab, arrived, status table -> batch, arrived, sum of the tables`.

        `arrived` is each device's shard so far. It starts as zeros, and goes from call to call if
        a step takes several.
        """

        def exchange(
            slab: jax.Array, arrived: jax.Array, table: jax.Array
        ) -> tuple[Batch, jax.Array, jax.Array]:
            if routes.stages:
                arrived += self._shard_by_stages(slab, routes.stages)
            else:
                arrived += self._shard_by_all_reduce(slab)
            return self._columns(arrived), arrived, lax.psum(table, shared_axes(self.mesh))

        slab = struct_over(self.mesh, (routes.slab_rows, self.layout.words), np.int32)
        arrived = struct_over(self.mesh, (self.shard_rows, self.layout.words), np.int32)
        table = struct_over(self.mesh, (2, status_words), np.uint32)
        out_specs = (self._column_specs(), arrived.sharding.spec, PartitionSpec())
        return compile_for(self.mesh, exchange, out_specs, slab, arrived, table)

    # From slabs to shards.

    def _shard_by_all_reduce(self, slab: jax.Array) -> jax.Array:
        """Sums the whole batch on every device, and keeps this device's shard of it."""
        destinations = self.layout.read(slab, DESTINATION)
        batch = lax.psum(_placed(slab, destinations, self.rows), shared_axes(self.mesh))
        return batch.at[self._shard_indices()].get(mode="fill", fill_value=0)

    def _shard_by_stages(self, slab: jax.Array, stages: Sequence[Stage]) -> jax.Array:
        """Routes the rows within each copy of the batch, and then sums the copies."""
        rows = slab
        for stage in stages:
            rows = self._through(stage, rows)
        destinations = self.layout.read(rows, DESTINATION)
        slots = jnp.where(destinations >= 0, destinations % self.shard_rows, _NO_SLOT)
        shard = _placed(rows, slots, self.shard_rows)
        copy_axes = tuple(axis for axis in shared_axes(self.mesh) if axis not in self.row_axes)
        if not copy_axes:
            return shard
        return lax.psum(shard, copy_axes)

    def _through(self, stage: Stage, rows: jax.Array) -> jax.Array:
        """Sends each row to its peer, and returns the rows that come. dealing.py makes them fit."""
        destinations = self.layout.read(rows, DESTINATION)
        is_real = destinations >= 0
        peers = stage.peer_of(destinations // self.shard_rows)
        places = _places_in_queues(peers, is_real, stage.peers)
        slots = jnp.where(is_real, peers * stage.capacity + places, _NO_SLOT)
        sent = _placed(rows, slots, stage.peers * stage.capacity)
        axes = tuple(axis for axis in self.row_axes if self.mesh.shape[axis] > 1)
        groups = stage.groups(self.shards)
        return lax.all_to_all(sent, axes, 0, 0, axis_index_groups=groups, tiled=True)

    def _shard_indices(self) -> jax.Array:
        """Returns where in the batch each row of this device's shard is."""
        shard = lax.axis_index(self.row_axes) if self.row_axes else 0
        return shard * self.shard_rows + jnp.arange(self.shard_rows)

    # From shards to columns.

    def _columns(self, shard: jax.Array) -> Batch:
        """Unpacks a shard into this device's part of each column."""
        batch = {}
        for name, column in self.layout.columns(shard).items():
            marked = self._mark_placeholders(column)
            batch[name] = self._own_tokens(marked, self._token_axes(name, column))
        return batch

    def _mark_placeholders(self, column: jax.Array) -> jax.Array:
        """Fills the placeholder rows with -1, as MaxText does."""
        if self.height <= self.rows:
            return column
        is_real = self._shard_indices() < self.rows
        is_real = jnp.expand_dims(is_real, tuple(range(1, column.ndim)))
        return jnp.where(is_real, column, np.array(-1).astype(column.dtype))

    def _own_tokens(self, column: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        """Keeps this device's part of each row, if the tokens are sharded over `axes`."""
        if not axes:
            return column
        length = column.shape[1] // self._devices_along(axes)
        return lax.dynamic_slice_in_dim(column, lax.axis_index(axes) * length, length, axis=1)

    def _token_axes(self, name: str, column: jax.ShapeDtypeStruct | jax.Array) -> tuple[str, ...]:
        """Returns the axes of the mesh that shard a column's tokens, if it has any tokens."""
        fields = self.layout.row_format.fields
        is_per_row = any(field.name == name and field.per == "row" for field in fields)
        if is_per_row or column.ndim == 1:
            return ()
        return dividing(self.axes.tokens, self.mesh.shape, column.shape[1])

    def _column_specs(self) -> dict[str, PartitionSpec]:
        return {
            name: spec_of(self.row_axes, self._token_axes(name, column))
            for name, column in column_shapes(self.layout).items()
        }

    def _devices_along(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)


def column_shapes(layout: SlabLayout) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the columns' shapes and types, for a batch of one row."""
    return jax.eval_shape(layout.columns, jax.ShapeDtypeStruct((1, layout.words), np.int32))


def _places_in_queues(peers: jax.Array, is_real: jax.Array, peer_count: int) -> jax.Array:
    """Numbers the real rows that go to each peer from 0. The others get -1.

    For real rows that go to the peers `[2, 0, 2, 2]`, that is `[0, 0, 1, 2]`.
    """
    goes_to = (peers[:, None] == jnp.arange(peer_count)) & is_real[:, None]
    so_far = jnp.cumsum(goes_to, axis=0)
    return jnp.where(goes_to, so_far, 0).sum(axis=1) - 1


def _placed(rows: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    """Puts `rows` in their slots among `size` rows of zeros. Those with `_NO_SLOT` are left out.

    Only indices are scattered, and the rows are then gathered. An index out of range is dropped by
    the first, and gives zeros in the second.
    """
    targets = jnp.where(slots < 0, size, slots)
    origins = jnp.full(size, len(rows))
    origins = origins.at[targets].set(jnp.arange(len(rows)), mode="drop")
    return rows.at[origins].get(mode="fill", fill_value=0)
