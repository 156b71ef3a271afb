"""What a host needs of the other hosts and the devices, and how hosts succeed or fail together."""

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
from .slab import Batch, BatchRows, Slab, SlabLayout

T = TypeVar("T")
POLL_S = 2.0
"""No host waits longer between two collectives, so no runtime takes a slow reader for a hang."""
_ERRORS = {kind.__name__: kind for kind in (ConfigError, DataError, StateError)}
_BUSY = "busy"


class Transport(Protocol):
    """The hosts of a run. Both methods are collectives: all hosts call them in the same order."""

    count: int
    index: int  # of this host
    processes: list[int]  # each host's number in JAX
    readers: list[int]

    def total(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of every host's integers."""

    def gather(self, value: Json) -> list[Json]:
        """Returns every host's value."""


class Sent(NamedTuple):
    """A batch that may still be on its way."""

    batch: Batch
    total: Callable[[], np.ndarray]  # waits for the sum of the hosts' status tables


class BatchExchange(Protocol):
    """Makes one global batch of the hosts' slabs."""

    layout: SlabLayout

    def new_slab(self, rows: BatchRows, destinations: np.ndarray) -> Slab:
        """Returns an empty slab for this host's rows, which go to these places in the batch."""

    def send(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Sent:
        """Starts the collective that makes the batch and sums the status tables."""


class SingleHost:
    """The transport of a command that needs no devices."""

    def __init__(self) -> None:
        self.count = 1
        self.index = 0
        self.processes = [0]
        self.readers = [0]

    def total(self, values: np.ndarray) -> np.ndarray:
        return values

    def gather(self, value: Json) -> list[Json]:
        return [value]


@dataclass
class NoExchange:
    """The exchange of a command that follows the schedule and needs no batches."""

    layout: SlabLayout

    def __post_init__(self) -> None:
        self.layout.loads_late = False

    def new_slab(self, rows: BatchRows, destinations: np.ndarray) -> Slab:
        return Slab(np.zeros((rows.batch, self.layout.words), np.int32), destinations)

    def send(self, slab: Slab, rows: BatchRows, status: np.ndarray) -> Sent:
        return Sent({}, lambda: status)


def choose_readers(slices: Sequence[int], expansion: float) -> list[int]:
    """Spaces the readers evenly through the hosts of each slice. `slices` has each host's slice.

    >>> choose_readers([0, 0, 0, 0, 1, 1, 1, 1], 4)
    [0, 4]
    """
    hosts = sorted(range(len(slices)), key=lambda host: slices[host])
    count = max(1, int(len(hosts) // max(expansion, 1)))
    return sorted(hosts[i * len(hosts) // count] for i in range(count))


def reader_for(transport: Transport, number: int) -> int:
    """Returns the host that does one of many numbered tasks, which the readers share in turn."""
    return transport.readers[number % len(transport.readers)]


def on_all_hosts(transport: Transport, attempt: Callable[[], T], quick: bool = False) -> T:
    """Returns the result of `attempt`. If it raises on any host, all raise. It is a collective.

    Unless it is `quick`, it runs on another thread, so that this one can stay in touch.
    """
    work: Future[T] = Future()
    if transport.count > 1 and not quick:
        pool = threads.Pool("attempt", 1)
        work = pool.submit(attempt)
        pool.close()
    else:
        try:
            work.set_result(attempt())
        except Exception as error:
            work.set_exception(error)

    def is_done() -> bool:
        if concurrent.futures.wait([work], POLL_S).not_done:
            return False
        work.result()
        return True

    wait_on_all_hosts(transport, is_done)
    return work.result()


def wait_on_all_hosts(transport: Transport, is_done: Callable[[], bool]) -> None:
    """Returns once `is_done` is true on every host. If it raises on any host, all raise.

    It is a collective. `is_done` may wait for up to `POLL_S`.
    """
    while True:
        failure = None
        news: Json = None
        try:
            if not is_done():
                news = _BUSY
        except Exception as error:
            failure = error
            news = encode_error(error)
        all_news = transport.gather(news)
        for host, each in enumerate(all_news):
            if each not in (None, _BUSY):
                raise error_from(transport, host, each) from cause_of(failure)
        if _BUSY not in all_news:
            return


def raise_on_all_hosts(transport: Transport, error: BaseException | None) -> None:
    """Raises the error of the first host that has one. It is a collective."""
    encoded = None
    if error is not None:
        encoded = encode_error(error)
    for host, each in enumerate(transport.gather(encoded)):
        if each:
            raise error_from(transport, host, each) from cause_of(error)


def encode_error(error: BaseException) -> Json:
    """Returns the kind and the message of an error, for the other hosts."""
    kind = type(error).__name__
    if kind not in _ERRORS:
        kind = DataError.__name__
    return [kind, redact(describe(error))]


def error_from(transport: Transport, host: int, encoded: Json) -> PipelineError:
    kind, message = encoded
    if transport.count > 1:
        message += f" (on host {transport.processes[host]})"
    return _ERRORS[kind](message)


def require_same_config(transport: Transport, keys: list[Keys]) -> None:
    """Raises on all hosts, and names the key, if any has other keys. It is a collective."""
    digests = transport.gather(order.seed_of(keys))
    others = [host for host, digest in enumerate(digests) if digest != digests[0]]
    if not others:
        return
    other = others[0]
    is_compared = transport.index in (0, other)
    all_keys = transport.gather(keys if is_compared else None)
    for ours, theirs in zip(all_keys[0], all_keys[other], strict=False):
        for key in ours:
            if ours[key] != theirs.get(key):
                raise ConfigError(
                    f"Hosts {transport.processes[0]} and {transport.processes[other]} have "
                    f"different configs: {key} is {json.dumps(ours[key])} on one and "
                    f"{json.dumps(theirs.get(key))} on the other. Start every host with the same "
                    "keys."
                )
    raise ConfigError("The hosts have different configs. Start every host with the same keys.")
