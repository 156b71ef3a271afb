"""Deals a step's rows to devices and to calls of the exchange, so that every stage has room.

The program has no loop, since on a GPU the host would wait for the device to learn its count. But
every host knows the step's plan, so each works out by itself where every row will be after every
stage. A row for which some pair of devices has no room waits for another call.
"""

from typing import NamedTuple

import numpy as np

from .routes import Routes


class Deal(NamedTuple):
    """Each array has an entry for each row of the step."""

    calls: np.ndarray  # the call of the program that moves it
    devices: np.ndarray  # which of its reader's devices takes it


class Dealer(NamedTuple):
    """Deals the rows of one size of batch."""

    routes: Routes
    shard_rows: int
    copies: int  # of each shard
    # [hosts, devices of a host]: each device's number, which is `shard * copies + copy`.
    device_numbers: np.ndarray

    def deal(self, hosts: np.ndarray, destinations: np.ndarray) -> Deal:
        """Takes the reader of each row, and its place in the batch.

        A reader's rows are sorted by the peer that they go to first, and dealt to its devices in
        turn. So each device has the same number for each of its peers, as nearly as can be.
        """
        targets = destinations // self.shard_rows
        sort_keys = hosts
        if self.routes.stages:
            first = self.routes.stages[0]
            sort_keys = hosts * first.peers + first.peer_of(targets)
        waiting = sort_keys.argsort(kind="stable")
        deal = Deal(calls=np.zeros_like(targets), devices=np.zeros_like(targets))
        call = 0
        while len(waiting):
            readers = hosts[waiting]
            devices = _ranks_in_sorted(readers) % self.device_numbers.shape[1]
            deal.calls[waiting] = call
            deal.devices[waiting] = devices
            fitting = self._fitting(self.device_numbers[readers, devices], targets[waiting])
            waiting = np.delete(waiting, fitting)
            call += 1
        return deal

    def _fitting(self, origins: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns the indices of the rows that one call can take from these devices to shards."""
        rows = np.arange(len(origins))
        at = origins.copy()  # the device on which each row is
        for stage in self.routes.stages:
            peers = stage.peer_of(targets)
            pairs = at * stage.peers + peers
            rows = _first_of_each(rows, pairs[rows], most=stage.capacity)
            own_digits = stage.peer_of(at // self.copies)
            at += (peers - own_digits) * stage.stride * self.copies
        return _first_of_each(rows, origins[rows], most=self.routes.slab_rows)


def ranks_among_equals(keys: np.ndarray) -> np.ndarray:
    """Counts, for each key, the equal ones before it.

    >>> ranks_among_equals(np.array([2, 0, 2, 2])).tolist()
    [0, 0, 1, 2]
    """
    by_key = keys.argsort(kind="stable")
    ranks = np.empty(len(keys), np.int64)
    ranks[by_key] = _ranks_in_sorted(keys[by_key])
    return ranks


def _ranks_in_sorted(keys: np.ndarray) -> np.ndarray:
    return np.arange(len(keys)) - keys.searchsorted(keys)


def _first_of_each(rows: np.ndarray, keys: np.ndarray, most: int) -> np.ndarray:
    """Keeps the first `most` of the rows that have the same key."""
    in_order = np.sort(keys)
    has_too_many = (in_order[most:] == in_order[:-most]).any()
    if not has_too_many:  # as in nearly every step
        return rows
    return rows[ranks_among_equals(keys) < most]
