"""Hands a host's slab to its devices, and starts the program that makes the global batch."""

import functools
import math

import numpy as np

from ..config import DataSettings
from ..stream import Sent, Slab, SlabLayout, SlabSize, status_size
from .collectives import DeviceTransport, join_int64, split_int64
from .mesh import BatchAxes
from .programs import BatchProgram
from .routes import Cluster, plan_routes


def make_exchange(
    hosts: DeviceTransport, layout: SlabLayout, settings: DataSettings, axes: BatchAxes
) -> "LocalExchange | DeviceExchange":
    """It compiles a program for each size of batch, all at the start."""
    batching = settings.schedule.batching
    programs = {
        rows: BatchProgram(hosts.mesh, layout, axes, rows, size)
        for rows, size in batching.shapes().items()
    }
    if hosts.count == 1:
        return LocalExchange(layout, programs)
    return DeviceExchange(
        hosts, layout, programs, status_size(len(settings.sources), batching.rows)
    )


class LocalExchange:
    """On a single host, every row is written straight to its place."""

    def __init__(self, layout: SlabLayout, programs: dict[int, BatchProgram]) -> None:
        self.layout, self._programs = layout, programs
        self._compiled = {rows: program.compile_alone() for rows, program in programs.items()}

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        return Slab(_zeros(self._programs[size.batch].height, self.layout.words), destinations)

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
        return Sent(self._compiled[size.batch](slab.rows), lambda: status)


class DeviceExchange:
    """If a reader has more rows than its devices take in one call, all hosts make several calls."""

    def __init__(
        self,
        hosts: DeviceTransport,
        layout: SlabLayout,
        programs: dict[int, BatchProgram],
        status_words: int,
    ) -> None:
        self.layout, self._hosts, self._programs, self._devices = (
            layout,
            hosts,
            programs,
            hosts.fewest_devices,
        )
        self._routes, self._compiled = {}, {}
        for rows, program in programs.items():
            cluster = Cluster(program.by_shard(hosts.hosts_of_devices), hosts.slices, hosts.readers)
            self._routes[rows] = plan_routes(cluster, rows, program.shard_rows, 4 * layout.words)
            self._compiled[rows] = program.compile_exchange(self._routes[rows], status_words)
        hosts.compile_total(status_words)

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        """Each device gets the same number of rows for each of its peers, as nearly as can be."""
        (each, stages), shards = (
            self._routes[size.batch],
            destinations // self._programs[size.batch].shard_rows,
        )
        ranks = (stages[0].peer_of(shards) if stages else shards).argsort(kind="stable").argsort()
        parts = self._devices * math.ceil(len(ranks) / (each * self._devices))
        places, part = np.divmod(ranks, max(parts, 1))
        return Slab(_zeros(parts * each, self.layout.words), part * each + places)

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
        hosts, shape = self._hosts, (self._routes[size.batch].slab_rows, self.layout.words)
        calls = slab.rows.reshape(-1, self._devices, *shape)
        arrived = hosts.spread(
            [], (self._programs[size.batch].shard_rows, self.layout.words), np.int32
        )
        table = hosts.spread([split_int64(status)], (2, len(status)), np.uint32)
        for call in range(max(1, math.ceil(size.fullest / (shape[0] * self._devices)))):
            given = hosts.spread(list(calls[call]) if call < len(calls) else [], shape, np.int32)
            batch, arrived, total = self._compiled[size.batch](given, arrived, table)
        total.copy_to_host_async()
        return Sent(batch, functools.cache(lambda: join_int64(total)))


def _zeros(rows: int, words: int) -> np.ndarray:
    """The CPU backend takes an aligned array without a copy."""
    memory = np.zeros(rows * words + 16, np.int32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + rows * words].reshape(rows, words)
