"""Hands a host's slab to its devices, and starts the program that makes the global batch."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from ..stream import BatchRows, Sent, Slab, SlabLayout
from .collectives import DeviceTransport, join_int64
from .dealing import Dealer, ranks_among_equals
from .programs import BatchProgram
from .routes import Cluster, plan_routes

_WORD_BYTES = 4
_ALIGNMENT = 64  # bytes. The CPU backend takes an array that is so aligned without a copy.


class LocalExchange:
    """The `BatchExchange` of a single host, whose slab is the batch."""

    def __init__(self, layout: SlabLayout, programs: dict[int, BatchProgram]) -> None:
        self.layout = layout
        self._programs = programs
        self._compiled = {rows: program.compile_alone() for rows, program in programs.items()}

    def new_slab(self, rows: BatchRows, destinations: np.ndarray) -> Slab:
        """Returns a slab of zeros, in which each row's slot is its place in the batch."""
        height = self._programs[rows.batch].height
        return Slab(rows=_aligned_zeros(height, self.layout.words), slots=destinations)

    def send(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Sent:
        """Starts the program that makes the batch's columns, and does not wait for it."""
        batch = self._compiled[rows.batch](slab.rows)
        return Sent(batch=batch, total=lambda: status)


class Outcome(NamedTuple):
    """What the last call of a step's program gives."""

    batch: dict[str, jax.Array]
    arrived: jax.Array  # each device's shard of the batch, as words
    total: jax.Array  # of the hosts' status tables


class DeviceExchange:
    """The `BatchExchange` of several hosts.

    A slab is cut into parts of equal size, and each device takes one part in a call of the program.
    Nearly every step takes one call. Making the exchange compiles it, and runs no collective.

    Args:
      programs: One for each size of batch, by its rows.
      way: A value of the key `data_exchange`.
    """

    def __init__(
        self,
        hosts: DeviceTransport,
        layout: SlabLayout,
        programs: dict[int, BatchProgram],
        status_words: int,
        way: str,
    ) -> None:
        self.layout = layout
        self.programs = programs
        self.status_words = status_words
        self.dealers: dict[int, Dealer] = {}
        self.compiled: dict[int, jax.stages.Compiled] = {}
        self._hosts = hosts
        self._devices = hosts.fewest_devices  # that take parts, on each host
        for rows, program in programs.items():
            self.dealers[rows] = self._new_dealer(program, way)
            self.compiled[rows] = program.compile_exchange(self.dealers[rows].routes, status_words)

    def new_slab(self, rows: BatchRows, destinations: np.ndarray) -> Slab:
        """Returns a slab of zeros, and a slot in it for each of this host's rows."""
        dealer = self.dealers[rows.batch]
        deal = dealer.deal(rows.hosts, rows.destinations)
        is_own = rows.hosts == self._hosts.index
        own_calls = deal.calls[is_own]
        parts = own_calls * self._devices + deal.devices[is_own]
        part_rows = dealer.routes.slab_rows
        own_parts = self._devices * (int(own_calls.max(initial=-1)) + 1)
        return Slab(
            rows=_aligned_zeros(own_parts * part_rows, self.layout.words),
            slots=parts * part_rows + ranks_among_equals(parts),
            calls=int(deal.calls.max(initial=0)) + 1,
        )

    def send(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Sent:
        """Starts the exchange of rows and the sum of the status tables, and waits for neither."""
        outcome = self.start(slab, rows, status)
        total = outcome.total
        total.copy_to_host_async()
        return Sent(batch=outcome.batch, total=functools.cache(lambda: join_int64(total)))

    def start(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Outcome:
        """Makes the step's calls of the program."""
        hosts = self._hosts
        dealer = self.dealers[rows.batch]
        part_shape = (dealer.routes.slab_rows, self.layout.words)
        parts = slab.rows.reshape(-1, *part_shape)

        arrived = hosts.spread([], (dealer.shard_rows, self.layout.words), np.int32)
        table = hosts.spread_table(status)
        for call in range(slab.calls):
            own_parts = parts[call * self._devices : (call + 1) * self._devices]  # may be none
            given = hosts.spread(list(own_parts), part_shape, np.int32)
            outcome = Outcome(*self.compiled[rows.batch](given, arrived, table))
            arrived = outcome.arrived
        return outcome

    def _new_dealer(self, program: BatchProgram, way: str) -> Dealer:
        """Plans the routes for one size of batch."""
        hosts = self._hosts
        owners = hosts.hosts_of_devices
        cluster = Cluster(
            hosts=program.by_shard(owners), slices=hosts.slices, readers=hosts.readers
        )
        row_bytes = _WORD_BYTES * self.layout.words
        routes = plan_routes(cluster, program.rows, program.shard_rows, row_bytes, way)

        # A host counts its devices in the mesh's order, and the routes count them by shard.
        ranks = ranks_among_equals(owners.ravel()).reshape(owners.shape)
        ranks = program.by_shard(ranks).ravel()
        numbers = np.zeros((len(hosts.slices), ranks.max() + 1), np.int64)
        numbers[cluster.hosts.ravel(), ranks] = np.arange(owners.size)
        return Dealer(
            routes=routes,
            shard_rows=program.shard_rows,
            copies=cluster.hosts.shape[1],
            device_numbers=numbers[:, : self._devices],
        )


def _aligned_zeros(rows: int, words: int) -> np.ndarray:
    """Returns `[rows, words]` of int32, at an address that is a multiple of `_ALIGNMENT`."""
    memory = np.zeros(rows * words + _ALIGNMENT // _WORD_BYTES, np.int32)
    bytes_to_skip = -memory.ctypes.data % _ALIGNMENT
    start = bytes_to_skip // _WORD_BYTES
    return memory[start : start + rows * words].reshape(rows, words)
