"""What a host needs of the other hosts and of the devices, and how hosts succeed or fail together."""

import concurrent.futures
import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..base import ConfigError, Json, PipelineError, cause_of, decode_error, encode_error, order, threads
from ..config import Keys
from .slab import Batch, SlabLayout, SlabSize

T = TypeVar("T")
POLL_S = 2.0  # Hosts never sit in a collective for longer, so no runtime takes a slow reader for a hang.


class Transport(Protocol):
    """Both methods are collectives: every host must call them in the same order."""

    count: int
    index: int
    processes: list[int]  # each host's number in JAX
    readers: list[int]

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of every host's integers."""

    def gather(self, value: Json) -> list[Json]:
        """Every host's value."""


class Sent(NamedTuple):
    batch: Batch
    total: Callable[[], np.ndarray]  # waits for the sum of the hosts' status tables


class BatchExchange(Protocol):
    layout: SlabLayout

    def new_slab(self, size: SlabSize) -> np.ndarray:
        """Zeros with room for this host's rows; on a single host, for the whole batch."""

    def send(self, slab: np.ndarray, size: SlabSize, status: np.ndarray) -> Sent:
        """Starts the collective that makes one batch of all the hosts' slabs."""


class SingleHost:
    """The transport of a command that needs no devices."""

    def __init__(self) -> None:
        self.count, self.index, self.processes, self.readers = 1, 0, [0], [0]

    def total(self, values: np.ndarray) -> np.ndarray:
        return values

    def gather(self, value: Json) -> list[Json]:
        return [value]


@dataclass
class NoExchange:
    """For a command that follows the schedule and needs no batches."""

    layout: SlabLayout

    def new_slab(self, size: SlabSize) -> np.ndarray:
        return np.zeros((size.batch, self.layout.words), np.int32)

    def send(self, slab: np.ndarray, size: SlabSize, status: np.ndarray) -> Sent:
        return Sent({}, lambda: status)


def on_all_hosts(transport: Transport, attempt: Callable[[], T]) -> T:
    """If `attempt` raises on any host, all raise. While it runs, they tell each other every few seconds."""
    work: Future[T] = Future()
    if transport.count > 1:
        work = threads.Pool("attempt", 1).submit(attempt)
    else:
        try:
            work.set_result(attempt())
        except Exception as error:
            work.set_exception(error)
    while True:
        busy = bool(concurrent.futures.wait([work], POLL_S).not_done)
        failure = None if busy else work.exception()
        said = transport.gather("busy" if busy else failure and encode_error(failure))
        for host, each in enumerate(said):
            if each not in (None, "busy"):
                raise error_from(transport, host, each) from cause_of(failure)
        if not any(said):
            return work.result()


def error_from(transport: Transport, host: int, encoded: Json) -> PipelineError:
    return decode_error(encoded, f" (on host {transport.processes[host]})" if transport.count > 1 else "")


def require_same_config(transport: Transport, keys: list[Keys]) -> None:
    digests = transport.gather(order.seed_of(keys))
    if other := next((host for host, digest in enumerate(digests) if digest != digests[0]), None):
        said = transport.gather(keys if transport.index in (0, other) else None)
        key, one, another = next(
            (k, a[k], b[k]) for a, b in zip(said[0], said[other], strict=False) for k in a if a[k] != b[k]
        )
        raise ConfigError(
            f"Hosts {transport.processes[0]} and {transport.processes[other]} have different configs: {key} is "
            f"{json.dumps(one)} on one and {json.dumps(another)} on the other. Start every host with the same keys."
        )
