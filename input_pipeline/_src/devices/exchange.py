"""Hands a host's slab to its devices, and starts the program that makes the global batch."""

import functools
import math

import numpy as np

from ..config import DataSettings
from ..stream import Sent, Slab, SlabLayout, SlabSize, status_size
from .collectives import DeviceTransport, join_int64
from .mesh import BatchAxes
from .programs import BatchProgram
from .routes import Cluster, Routes, plan_routes

_WORD_BYTES = 4
_ALIGNMENT = 64  # bytes. The CPU backend takes an array that is so aligned without a copy.


def make_exchange(
    hosts: DeviceTransport, layout: SlabLayout, settings: DataSettings, axes: BatchAxes
) -> "LocalExchange | DeviceExchange":
    """Makes the exchange for these hosts, and compiles its program for each size of batch."""
    batching = settings.schedule.batching
    programs = {
        rows: BatchProgram(mesh=hosts.mesh, layout=layout, axes=axes, rows=rows, height=height)
        for rows, height in batching.shapes().items()
    }
    if hosts.count == 1:
        return LocalExchange(layout, programs)
    status_words = status_size(len(settings.sources), batching.rows)
    return DeviceExchange(hosts, layout, programs, status_words)


class LocalExchange:
    """The `BatchExchange` of a single host, whose slab is the batch."""

    def __init__(self, layout: SlabLayout, programs: dict[int, BatchProgram]) -> None:
        self.layout = layout
        self._programs = programs
        self._compiled = {rows: program.compile_alone() for rows, program in programs.items()}

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        """Returns a slab of zeros, in which each row's slot is its place in the batch."""
        height = self._programs[size.batch].height
        return Slab(rows=_aligned_zeros(height, self.layout.words), slots=destinations)

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
        """Starts the program that makes the batch's columns, and does not wait for it."""
        batch = self._compiled[size.batch](slab.rows)
        return Sent(batch=batch, total=lambda: status)


class DeviceExchange:
    """The `BatchExchange` of several hosts.

    A slab is cut into parts of equal size, and each device takes one part in a call of the program.
    If a reader has more parts than devices, all hosts make several calls.
    """

    def __init__(
        self,
        hosts: DeviceTransport,
        layout: SlabLayout,
        programs: dict[int, BatchProgram],
        status_words: int,
    ) -> None:
        self.layout = layout
        self._hosts = hosts
        self._devices = hosts.fewest_devices  # that take parts, on each host
        # These three go by the rows of the batch.
        self._programs = programs
        self._routes: dict[int, Routes] = {}
        self._compiled = {}
        for rows, program in programs.items():
            cluster = Cluster(
                hosts=program.by_shard(hosts.hosts_of_devices),
                slices=hosts.slices,
                readers=hosts.readers,
            )
            routes = plan_routes(cluster, rows, program.shard_rows, _WORD_BYTES * layout.words)
            self._routes[rows] = routes
            self._compiled[rows] = program.compile_exchange(routes, status_words)
        hosts.compile_total(status_words)

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        """Returns a slab of zeros, and a slot in it for each of this host's rows.

        The rows are sorted by the peer that they go to first, and dealt to the parts in turn. So
        each device has the same number of rows for each of its peers, as nearly as can be.
        """
        routes = self._routes[size.batch]
        targets = destinations // self._programs[size.batch].shard_rows
        if routes.stages:
            targets = routes.stages[0].peer_of(targets)
        ranks = targets.argsort(kind="stable").argsort()
        parts = self._devices * self._calls_for(len(destinations), routes)
        row_in_part, part = np.divmod(ranks, max(parts, 1))
        return Slab(
            rows=_aligned_zeros(parts * routes.slab_rows, self.layout.words),
            slots=part * routes.slab_rows + row_in_part,
        )

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
        """Starts the exchange of rows and the sum of the status tables, and waits for neither."""
        hosts = self._hosts
        routes = self._routes[size.batch]
        part_shape = (routes.slab_rows, self.layout.words)
        shard_shape = (self._programs[size.batch].shard_rows, self.layout.words)
        parts = slab.rows.reshape(-1, *part_shape)

        arrived = hosts.spread([], shard_shape, np.int32)
        table = hosts.spread_table(status)
        calls = max(1, self._calls_for(size.fullest, routes))
        for call in range(calls):
            own_parts = parts[call * self._devices : (call + 1) * self._devices]  # may be none
            given = hosts.spread(list(own_parts), part_shape, np.int32)
            batch, arrived, total = self._compiled[size.batch](given, arrived, table)
        total.copy_to_host_async()
        return Sent(batch=batch, total=functools.cache(lambda: join_int64(total)))

    def _calls_for(self, rows: int, routes: Routes) -> int:
        """Returns how many calls of the program a host needs to hand over so many rows."""
        return math.ceil(rows / (routes.slab_rows * self._devices))


def _aligned_zeros(rows: int, words: int) -> np.ndarray:
    """Returns `[rows, words]` of int32, at an address that is a multiple of `_ALIGNMENT`."""
    memory = np.zeros(rows * words + _ALIGNMENT // _WORD_BYTES, np.int32)
    bytes_to_skip = -memory.ctypes.data % _ALIGNMENT
    start = bytes_to_skip // _WORD_BYTES
    return memory[start : start + rows * words].reshape(rows, words)
