"""What the feed needs of the other hosts and of the devices, and a stand-alone host for tools that have neither."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from input_pipeline.errors import PipelineError, cause_of, from_wire, to_wire

T = TypeVar("T")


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


def together(peers: Peers, attempt: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
    """Returns the first of `attempt`'s results, and every host's second. If it raises on any host, all raise."""
    try:
        (mine, shared), failure = attempt(), None
    except Exception as error:
        failure = error
    said = peers.gather({"error": to_wire(failure)} if failure else None if shared is None else {"value": shared})
    for host, message in enumerate(said):
        if message and "error" in message:
            raise error_of(peers, host, message["error"]) from cause_of(failure)
    return mine, [message and message["value"] for message in said]


def error_of(peers: Peers, host: int, wire: list[str]) -> PipelineError:
    kind, text = wire
    return from_wire([kind, f"{text} (on host {peers.processes[host]})" if peers.count > 1 else text])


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
