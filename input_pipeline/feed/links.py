"""What the feed needs of the other hosts and of the devices, and a stand-alone host for tools that have neither."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import numpy as np

from input_pipeline import threads
from input_pipeline.errors import PipelineError, cause_of, from_wire, to_wire

T = TypeVar("T")
POLL_S = 2.0  # Hosts never sit in a collective for longer, so no runtime takes a slow reader for a hang.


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


def together(peers: Peers, attempt: Callable[[], tuple[T, Any]], slow: bool = False) -> tuple[T, list[Any]]:
    """Returns the first of `attempt`'s results, and every host's second. If it raises on any host, all raise.

    A `slow` one runs on a thread, while the hosts tell each other every few seconds whether they are done.
    """
    work: Future[tuple[T, Any]] = Future()
    if slow and peers.count > 1:
        work = threads.Pool("together", 1).submit(attempt)
    else:
        try:
            work.set_result(attempt())
        except Exception as error:
            work.set_exception(error)
    values: list[Any] = [None] * peers.count
    busy, told = True, False
    while busy:
        message: dict[str, Any] | None = None
        failure = None
        if concurrent.futures.wait([work], POLL_S).not_done:
            message = {"busy": True}
        elif failure := work.exception():
            message = {"error": to_wire(failure)}
        elif not told and work.result()[1] is not None:
            message, told = {"value": work.result()[1]}, True
        said = [each or {} for each in peers.gather(message)]
        for host, each in enumerate(said):
            if "error" in each:
                raise error_of(peers, host, each["error"]) from cause_of(failure)
            values[host] = each.get("value", values[host])
        busy = any("busy" in each for each in said)
    return work.result()[0], values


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
