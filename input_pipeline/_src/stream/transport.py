"""What a host needs of the other hosts and of the devices, and how hosts succeed or fail together."""

import concurrent.futures
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..base import (
    ConfigError,
    DataError,
    Json,
    PipelineError,
    StateError,
    cause_of,
    describe,
    order,
    redact,
    threads,
)
from ..config import Keys
from .slab import Batch, Slab, SlabLayout, SlabSize

T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (ConfigError, DataError, StateError)}
POLL_S = (
    2.0  # Hosts never sit in a collective for longer, so no runtime takes a slow reader for a hang.
)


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

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        """With room for this host's rows, which go to these places in the batch."""

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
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

    def __post_init__(self) -> None:
        self.layout.loads_late = False

    def new_slab(self, size: SlabSize, destinations: np.ndarray) -> Slab:
        return Slab(np.zeros((size.batch, self.layout.words), np.int32), destinations)

    def send(self, slab: Slab, size: SlabSize, status: np.ndarray) -> Sent:
        return Sent({}, lambda: status)


def choose_readers(slices: Sequence[int], expansion: float) -> list[int]:
    """`slices` has each host's slice. The readers are evenly spaced through the hosts of each slice.

    >>> choose_readers([0, 0, 0, 0, 1, 1, 1, 1], 4)
    [0, 4]
    """
    hosts = sorted(range(len(slices)), key=slices.__getitem__)
    count = max(1, int(len(hosts) // max(expansion, 1)))
    return sorted(hosts[i * len(hosts) // count] for i in range(count))


def on_all_hosts(transport: Transport, attempt: Callable[[], T], quick: bool = False) -> T:
    """If `attempt` raises on any host, all raise.

    Unless it is `quick`, it runs on another thread, while the hosts tell each other every few seconds if they are done.
    """
    work: Future[T] = Future()
    if transport.count > 1 and not quick:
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


def encode_error(error: BaseException) -> Json:
    """The kind and message of an error, for the other hosts."""
    name = type(error).__name__
    return [name if name in _ERRORS else "DataError", redact(describe(error))]


def error_from(transport: Transport, host: int, encoded: Json) -> PipelineError:
    kind, message = encoded
    return _ERRORS[kind](
        f"{message} (on host {transport.processes[host]})" if transport.count > 1 else message
    )


def require_same_config(transport: Transport, keys: list[Keys]) -> None:
    digests = transport.gather(order.seed_of(keys))
    if other := next((host for host, digest in enumerate(digests) if digest != digests[0]), None):
        said = transport.gather(keys if transport.index in (0, other) else None)
        key, one, another = next(
            (k, a[k], b[k])
            for a, b in zip(said[0], said[other], strict=False)
            for k in a
            if a[k] != b[k]
        )
        raise ConfigError(
            f"Hosts {transport.processes[0]} and {transport.processes[other]} have different configs: {key} is "
            f"{json.dumps(one)} on one and {json.dumps(another)} on the other. Start every host with the same keys."
        )
