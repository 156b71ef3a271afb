"""The compiled program that makes a batch of the hosts' slabs. Building it needs no device of this process."""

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


class BatchProgram(NamedTuple):
    mesh: Mesh
    layout: SlabLayout
    axes: BatchAxes
    rows: int
    height: int  # of the arrays: the real rows, then any placeholders

    @property
    def row_axes(self) -> tuple[str, ...]:
        return dividing(self.axes.rows, self.mesh.shape, self.height)

    @property
    def shard_rows(self) -> int:
        return self.height // math.prod(self.mesh.shape[axis] for axis in self.row_axes)

    def by_shard(self, values: np.ndarray) -> np.ndarray:
        """An array in the mesh's shape, as `[shards, copies of a shard]`."""
        first = [self.mesh.axis_names.index(axis) for axis in self.row_axes]
        return np.moveaxis(values, first, range(len(first))).reshape(
            self.height // self.shard_rows, -1
        )

    def compile_alone(self) -> jax.stages.Compiled:
        """For a single host, whose slab is the batch."""
        sharding = NamedSharding(self.mesh, spec_of(self.row_axes))
        whole = jax.ShapeDtypeStruct((self.height, self.layout.words), np.int32, sharding=sharding)
        return compile_for(self.mesh, self._columns, self._specs(), whole)

    def compile_exchange(self, routes: Routes, status_words: int) -> jax.stages.Compiled:
        """From a slab, the rows that have arrived and a status table, to the batch, its rows and the tables' sum."""

        def exchange(
            slab: jax.Array, arrived: jax.Array, table: jax.Array
        ) -> tuple[Batch, jax.Array, jax.Array]:
            arrived += self._routed(slab, routes.stages) if routes.stages else self._summed(slab)
            return self._columns(arrived), arrived, lax.psum(table, shared_axes(self.mesh))

        slab, arrived = (
            struct_over(self.mesh, (rows, self.layout.words), np.int32)
            for rows in (routes.slab_rows, self.shard_rows)
        )
        table = struct_over(self.mesh, (2, status_words), np.uint32)
        specs = self._specs(), arrived.sharding.spec, PartitionSpec()
        return compile_for(self.mesh, exchange, specs, slab, arrived, table)

    def _summed(self, slab: jax.Array) -> jax.Array:
        whole = lax.psum(
            _placed(slab, self.layout.read(slab, DESTINATION), self.rows), shared_axes(self.mesh)
        )
        return whole.at[self._own_rows()].get(mode="fill", fill_value=0)

    def _routed(self, slab: jax.Array, stages: Sequence[Stage]) -> jax.Array:
        """Each copy of the shards routes the rows that its own devices were given, and then the copies are summed."""
        own = self._route(slab, stages, jnp.zeros((self.shard_rows, self.layout.words), np.int32))
        copies = tuple(axis for axis in shared_axes(self.mesh) if axis not in self.row_axes)
        return lax.psum(own, copies) if copies else own

    def _route(self, rows: jax.Array, stages: Sequence[Stage], own: jax.Array) -> jax.Array:
        destinations = self.layout.read(rows, DESTINATION)
        is_real = destinations >= 0
        if not stages:
            return own + _placed(
                rows, jnp.where(is_real, destinations % self.shard_rows, -1), self.shard_rows
            )
        stage, axes = stages[0], tuple(axis for axis in self.row_axes if self.mesh.shape[axis] > 1)
        peers = stage.peer_of(destinations // self.shard_rows)
        goes_to = (peers[:, None] == jnp.arange(stage.peers)) & is_real[:, None]
        turns, places = jnp.divmod(
            (jnp.cumsum(goes_to, axis=0) * goes_to).sum(axis=1) - 1, stage.capacity
        )

        def send(turn: jax.Array, own: jax.Array) -> jax.Array:
            slots = jnp.where(turns == turn, peers * stage.capacity + places, -1)
            groups = stage.groups(self.height // self.shard_rows)
            sent = _placed(rows, slots, stage.peers * stage.capacity)
            return self._route(
                lax.all_to_all(sent, axes, 0, 0, axis_index_groups=groups, tiled=True),
                stages[1:],
                own,
            )

        return lax.fori_loop(0, lax.pmax(turns.max() + 1, shared_axes(self.mesh)), send, own)

    def _own_rows(self) -> jax.Array:
        return (
            lax.axis_index(self.row_axes) if self.row_axes else 0
        ) * self.shard_rows + jnp.arange(self.shard_rows)

    def _token_axes(self, name: str, column: jax.ShapeDtypeStruct | jax.Array) -> tuple[str, ...]:
        is_for_row = any(
            field.name == name and field.per == "row" for field in self.layout.row_format.fields
        )
        return (
            dividing(self.axes.tokens, self.mesh.shape, column.shape[1])
            if column.ndim > 1 and not is_for_row
            else ()
        )

    def _specs(self) -> dict[str, PartitionSpec]:
        return {
            name: spec_of(self.row_axes, self._token_axes(name, column))
            for name, column in column_shapes(self.layout).items()
        }

    def _columns(self, own: jax.Array) -> Batch:
        batch = self.layout.columns(own)
        for name, column in batch.items():
            if self.height > self.rows:
                is_real = (self._own_rows() < self.rows).reshape(-1, *[1] * (column.ndim - 1))
                column = jnp.where(is_real, column, np.array(-1).astype(column.dtype))
            if along := self._token_axes(name, column):
                part = column.shape[1] // math.prod(self.mesh.shape[axis] for axis in along)
                column = lax.dynamic_slice_in_dim(
                    column, lax.axis_index(along) * part, part, axis=1
                )
            batch[name] = column
        return batch


def column_shapes(layout: SlabLayout) -> dict[str, jax.ShapeDtypeStruct]:
    return jax.eval_shape(layout.columns, jax.ShapeDtypeStruct((1, layout.words), np.int32))


def _placed(rows: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    """`size` rows of zeros, with these in their slots. Those whose slot is -1 are left out."""
    chosen = (
        jnp.full(size, len(rows))
        .at[jnp.where(slots < 0, size, slots)]
        .set(jnp.arange(len(rows)), mode="drop")
    )
    return rows.at[chosen].get(mode="fill", fill_value=0)
