"""What the feed needs of the other hosts and of the devices, and a stand-alone host for tools that have neither."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np


class Peers(Protocol):
    count: int
    index: int
    processes: list[int]  # each host's number in JAX
    readers: list[int]

    def total(self, values: np.ndarray) -> np.ndarray: ...

    def gather(self, value: Any) -> list[Any]: ...


class Outlet(Protocol):
    """A row of a slab is `width` tokens, as many marks, its source plus one, and its place in the batch plus one."""

    width: int

    def slab(self, rows: int, most: int, mine: int) -> np.ndarray: ...

    def send(
        self, slab: np.ndarray, rows: int, most: int, table: np.ndarray
    ) -> tuple[Any, Callable[[], np.ndarray]]: ...


class Alone:
    """One host with no devices. Its batches are its slabs."""

    def __init__(self, width: int = 0) -> None:
        self.width, self.count, self.index, self.processes, self.readers = width, 1, 0, [0], [0]

    def total(self, values: np.ndarray) -> np.ndarray:
        return values

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def slab(self, rows: int, most: int, mine: int) -> np.ndarray:
        return np.zeros((rows, 2 * self.width + 2), np.int32)

    def send(self, slab: np.ndarray, rows: int, most: int, table: np.ndarray) -> tuple[Any, Callable[[], np.ndarray]]:
        return slab, lambda: table
