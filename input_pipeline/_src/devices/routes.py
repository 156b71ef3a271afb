"""Plans the fixed collectives that can take any reader's row to any device. It needs no device.

The shards of a batch are numbered, and a number is written with up to three digits. Each stage is an all-to-all among
the devices that differ in one digit, which gives every row that digit of its destination. A pair of devices has room
for the rows that it will almost always have, and a stage is repeated in a step in which some pair has more.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

STAGE_BYTES = 1 << 20  # what a stage is taken to cost beyond its bytes
LEAST_SLAB_BYTES = 1 << 20
_MOST_STAGES = 3
_BETWEEN_SLICES = 4  # how much dearer a byte is in a stage that leaves its slice
_REPEATED_SHARE = 0.05  # of the steps, for each stage
_USUAL_LOAD, _SLAB_LOAD = 1.05, 1.5  # of the fullest reader, over a fair share


class Stage(NamedTuple):
    stride: int
    peers: int
    capacity: int  # rows for each pair of devices

    def peer_of(self, shards: Any) -> Any:
        return shards // self.stride % self.peers

    def groups(self, shards: int) -> list[list[int]]:
        return (
            np.arange(shards)
            .reshape(-1, self.peers, self.stride)
            .swapaxes(1, 2)
            .reshape(-1, self.peers)
            .tolist()
        )


class Routes(NamedTuple):
    slab_rows: int  # that a device hands over in one call
    stages: tuple[Stage, ...]  # With none, one all-reduce of the batch is cheaper.


class Cluster(NamedTuple):
    hosts: np.ndarray  # [shards, copies of a shard]: each device's host
    slices: Sequence[int]  # of each host
    readers: Sequence[int]

    @property
    def fewest_devices(self) -> int:
        return int(np.bincount(self.hosts.ravel()).min())


def plan_routes(cluster: Cluster, rows: int, shard_rows: int, row_bytes: int) -> Routes:
    """The batch's first `rows` are real, and the others are never sent."""
    shards, devices = len(cluster.hosts), cluster.fewest_devices
    fair = max(
        rows / len(cluster.readers), min(rows, 4)
    )  # A bundle gives about four rows, all from one reader.
    slab_rows = min(
        -(-rows // devices),
        max(math.ceil(_SLAB_LOAD * fair / devices), LEAST_SLAB_BYTES // row_bytes),
    )
    given = (
        np.isin(cluster.hosts, cluster.readers) / np.bincount(cluster.hosts.ravel())[cluster.hosts]
    )
    given /= given.sum()
    wanted = np.clip(rows - shard_rows * np.arange(shards), 0, shard_rows)
    slices = np.asarray(cluster.slices)[cluster.hosts]

    def stages_of(digits: tuple[int, ...], turns: tuple[int, ...]) -> Iterator[Stage]:
        for done, digit in enumerate(turns):
            peers, arriving = digits[digit], wanted.reshape(digits).sum(turns[done + 1 :])
            if done:
                leaving = given.reshape(*digits, -1).sum(turns[:done])
                pairs = int(np.count_nonzero(leaving) * np.count_nonzero(arriving))
                capacity = _likely_most(leaving.max() * arriving.max(), pairs)
            else:  # A reader deals its rows for each peer evenly to its devices.
                most = _likely_most(
                    _USUAL_LOAD * fair * arriving.max() / rows, len(cluster.readers) * peers
                )
                capacity = min(slab_rows, -(-most // devices))
            yield Stage(math.prod(digits[digit + 1 :]), peers, min(capacity, int(arriving.max())))

    def cost(stages: tuple[Stage, ...]) -> int:
        def price(peers: int, stride: int) -> int:
            return (
                _BETWEEN_SLICES
                if np.ptp(slices.reshape(-1, peers, stride, slices.shape[1]), axis=1).any()
                else 1
            )

        if not stages:
            return rows * row_bytes * price(shards, 1)
        sent = sum(each.peers * each.capacity * price(each.peers, each.stride) for each in stages)
        return (sent + shard_rows * (slices.shape[1] > 1)) * row_bytes + STAGE_BYTES * len(stages)

    choices = (
        tuple(stages_of(digits, turns))
        for digits in _factorizations(shards, _MOST_STAGES)
        for turns in itertools.permutations(range(len(digits)))
    )
    return Routes(slab_rows, min([(), *choices], key=cost))


def _factorizations(number: int, most: int) -> Iterator[tuple[int, ...]]:
    if number > 1:
        yield (number,)
    for factor in range(2, number // 2 + 1) if most > 1 else ():
        if number % factor == 0:
            yield from ((factor, *rest) for rest in _factorizations(number // factor, most - 1))


def _likely_most(mean: float, counts: int) -> int:
    """What the largest of some Poisson counts seldom exceeds."""
    values = np.arange(1, int(mean + 12 * mean**0.5) + 30)
    chances = np.exp(np.cumsum(np.log(mean / values)) - mean)
    at_least = np.cumsum(chances[::-1])[::-1]
    return max(1, int((at_least * counts > _REPEATED_SHARE).sum()))
