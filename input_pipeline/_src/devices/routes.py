"""Plans the fixed collectives that can take any reader's row to any device. It needs no device.

The shards of a batch are numbered, and a number is written with up to three digits. Each stage is
an all-to-all among the devices that differ in one digit, which gives every row that digit of its
destination. With 100 shards and two decimal digits, a row on device 27 that belongs on 64 may go to
67 and then to 64. So a device has 10 peers in each of two stages, and not 100 in one.

A pair of devices has room for the rows that it will almost always have, and the exchange is
called again in a step in which some pair has more.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

STAGE_BYTES = 1 << 20  # what a stage is taken to cost beyond its bytes
LEAST_SLAB_BYTES = 1 << 20
_MOST_STAGES = 3
_BETWEEN_SLICES = 4  # how much dearer a byte is in a stage that leaves its TPU slice
_REPEATED_SHARE = 0.05  # of the steps, for each stage
_USUAL_LOAD = 1.05  # the fullest reader's rows in a step, over a fair share
_SLAB_LOAD = 1.5  # and the load for which a slab has room
_BUNDLE_ROWS = 4  # A bundle gives about so many rows to a step, all from one reader.


class Stage(NamedTuple):
    """An all-to-all among the devices whose shards' numbers differ in one digit."""

    stride: int  # the place value of that digit
    peers: int  # its base
    capacity: int  # rows for each pair of devices

    def peer_of(self, shards: Any) -> Any:
        """Returns this stage's digit of some shards' numbers, in NumPy or in JAX."""
        return shards // self.stride % self.peers

    def groups(self, shards: int) -> list[list[int]]:
        """Lists the shards that exchange rows with each other.

        For 4 shards, 2 peers and a stride of 2, that is `[[0, 2], [1, 3]]`.
        """
        numbers = np.arange(shards).reshape(-1, self.peers, self.stride)
        return numbers.swapaxes(1, 2).reshape(-1, self.peers).tolist()


class Routes(NamedTuple):
    """How the rows of one size of batch travel."""

    slab_rows: int  # that a device hands over in one call
    stages: tuple[Stage, ...]  # With none, one all-reduce of the batch is cheaper.


class Cluster(NamedTuple):
    """Which host has each device, and which hosts read."""

    hosts: np.ndarray  # [shards, copies of a shard]: each device's host
    slices: Sequence[int]  # the TPU slice of each host
    readers: Sequence[int]

    @property
    def fewest_devices(self) -> int:
        """The devices of the host that has fewest."""
        return int(np.bincount(self.hosts.ravel()).min())


def plan_routes(
    cluster: Cluster, rows: int, shard_rows: int, row_bytes: int, way: str = "auto"
) -> Routes:
    """Chooses the cheapest of one all-reduce and all the ways to write the shards' numbers.

    The batch's first `rows` are real, and the others are never sent. `way` is a value of the key
    `data_exchange`. A batch of one shard has no stages, whatever that says.
    """
    traffic = _Traffic(cluster, rows, shard_rows, row_bytes)
    if way == "all_reduce":
        return Routes(slab_rows=traffic.slab_rows, stages=())
    choices: list[tuple[Stage, ...]] = []
    if way == "auto":
        choices.append(())
    for bases in _factorizations(len(cluster.hosts), _MOST_STAGES):
        for digits in itertools.permutations(range(len(bases))):
            choices.append(traffic.stages(bases, digits))
    return Routes(slab_rows=traffic.slab_rows, stages=min(choices, key=traffic.cost, default=()))


class _Traffic:
    """A model of where a step's rows start and end, by which routes are sized and priced."""

    def __init__(self, cluster: Cluster, rows: int, shard_rows: int, row_bytes: int) -> None:
        self._rows = rows
        self._shard_rows = shard_rows
        self._row_bytes = row_bytes
        self._readers = len(cluster.readers)
        self._devices = cluster.fewest_devices
        self._shards, self._copies = cluster.hosts.shape
        self._slices = np.asarray(cluster.slices)[cluster.hosts]  # of each device

        self._reader_rows = max(rows / self._readers, min(rows, _BUNDLE_ROWS))  # a fair share
        ample_rows = math.ceil(_SLAB_LOAD * self._reader_rows / self._devices)
        most_rows = math.ceil(rows / self._devices)
        self.slab_rows = min(max(ample_rows, LEAST_SLAB_BYTES // row_bytes), most_rows)

        host_devices = np.bincount(cluster.hosts.ravel())[cluster.hosts]
        given = np.where(np.isin(cluster.hosts, cluster.readers), 1 / host_devices, 0)
        self._given = given / given.sum()  # the share of all rows that starts on each device
        first_rows = shard_rows * np.arange(self._shards)
        self._wanted = np.clip(rows - first_rows, 0, shard_rows)  # each shard's real rows

    def stages(self, bases: tuple[int, ...], digits: tuple[int, ...]) -> tuple[Stage, ...]:
        """Sizes the stages that set these digits in turn, of numbers written in `bases`."""
        stages = []
        for turn, digit in enumerate(digits):
            # The real rows of the whole batch, by the digits that are set after this stage.
            arriving = self._wanted.reshape(bases).sum(axis=digits[turn + 1 :])
            if turn == 0:
                capacity = self._first_capacity(arriving, peers=bases[digit])
            else:
                # The share of the rows, by the digits of their origin that are still unchanged.
                leaving = self._given.reshape(*bases, -1).sum(axis=digits[:turn])
                pairs = int(np.count_nonzero(leaving) * np.count_nonzero(arriving))
                # The busiest pair expects its origin's share of its destination's rows.
                capacity = _likely_most(leaving.max() * arriving.max(), pairs)
            stage = Stage(
                stride=math.prod(bases[digit + 1 :]),
                peers=bases[digit],
                capacity=min(capacity, int(arriving.max())),
            )
            stages.append(stage)
        return tuple(stages)

    def _first_capacity(self, arriving: np.ndarray, peers: int) -> int:
        """Sizes a first stage, for which a reader deals each peer's rows evenly to its devices."""
        mean = _USUAL_LOAD * self._reader_rows * arriving.max() / self._rows
        most = _likely_most(mean, self._readers * peers)
        return min(self.slab_rows, math.ceil(most / self._devices))

    def cost(self, stages: tuple[Stage, ...]) -> int:
        """Estimates the bytes that pass through a device, those between slices counting more."""
        if not stages:
            return self._rows * self._row_bytes * self._price(peers=self._shards, stride=1)
        rows = 0
        for stage in stages:
            rows += stage.peers * stage.capacity * self._price(stage.peers, stage.stride)
        if self._copies > 1:  # They are summed at the end.
            rows += self._shard_rows
        return rows * self._row_bytes + STAGE_BYTES * len(stages)

    def _price(self, peers: int, stride: int) -> int:
        """Returns what a byte counts for, in a stage among such peers."""
        slices = self._slices.reshape(-1, peers, stride, self._copies)
        leaves_a_slice = np.ptp(slices, axis=1).any()
        return _BETWEEN_SLICES if leaves_a_slice else 1


def _factorizations(number: int, most: int) -> Iterator[tuple[int, ...]]:
    """Yields each product of at most `most` factors above 1: for 6, `(6,)`, `(2, 3)`, `(3, 2)`."""
    if number > 1:
        yield (number,)
    if most == 1:
        return
    for factor in range(2, number // 2 + 1):
        if number % factor == 0:
            for rest in _factorizations(number // factor, most - 1):
                yield (factor, *rest)


def _likely_most(mean: float, counts: int) -> int:
    """Returns what the largest of so many Poisson counts exceeds in `_REPEATED_SHARE` of steps."""
    values = np.arange(1, int(mean + 12 * mean**0.5) + 30)
    chance_of_exactly = np.exp(np.cumsum(np.log(mean / values)) - mean)
    chance_of_at_least = np.cumsum(chance_of_exactly[::-1])[::-1]
    is_likely = chance_of_at_least * counts > _REPEATED_SHARE
    return max(1, int(np.count_nonzero(is_likely)))
