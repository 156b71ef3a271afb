"""Chooses the exchange, and tries it on the real mesh before any batch depends on it.

The staged exchange uses collectives that a compiler may refuse, or get wrong, on hardware that we
cannot test. The all-reduce moves more bytes, but every trainer relies on it.
"""

import numpy as np

from ..base import DataError, describe, log, order, redact
from ..config import DataSettings
from ..stream import DESTINATION, BatchRows, SlabLayout, status_size
from .collectives import DeviceTransport, join_int64
from .exchange import DeviceExchange, LocalExchange
from .mesh import BatchAxes
from .programs import BatchProgram

_MOST_REASON_CHARACTERS = 300
_PATTERN_LIMIT = 1_000_003  # a prime


class _Unfit(Exception):
    """An exchange does not work on some host. All hosts raise it, with the same reason."""


def make_exchange(
    hosts: DeviceTransport, layout: SlabLayout, settings: DataSettings, axes: BatchAxes
) -> LocalExchange | DeviceExchange:
    """Returns an exchange that has moved a known pattern rightly. It is a collective."""
    batching = settings.schedule.batching
    programs = {
        rows: BatchProgram(mesh=hosts.mesh, layout=layout, axes=axes, rows=rows, height=height)
        for rows, height in batching.shapes().items()
    }
    if hosts.count == 1:
        return LocalExchange(layout, programs)
    status_words = status_size(len(settings.sources), batching.rows)
    hosts.compile_total(status_words)

    way = settings.exchange
    if way == "auto":
        try:
            return _tried(hosts, layout, programs, status_words, way)
        except _Unfit as unfit:
            log.warning("Rows travel by all-reduce, since the usual exchange %s.", unfit)
        way = "all_reduce"
    try:
        return _tried(hosts, layout, programs, status_words, way)
    except _Unfit as unfit:
        cure = "Check the mesh, and the versions of JAX and its plug-in."
        if way == "staged":
            cure = "Set data_exchange=auto or all_reduce."
        raise DataError(f"The exchange of rows ({way}) {unfit}. {cure}") from None


def _tried(
    hosts: DeviceTransport,
    layout: SlabLayout,
    programs: dict[int, BatchProgram],
    status_words: int,
    way: str,
) -> DeviceExchange:
    """Compiles an exchange and tries it. No host runs it unless all have compiled it."""
    fault = None
    try:
        exchange = DeviceExchange(hosts, layout, programs, status_words, way)
    except Exception as error:
        fault = f"does not compile ({_first_line(error)})"
    _raise_on_all_hosts(hosts, fault)
    for program in programs.values():
        try:
            if not _moves_a_pattern(exchange, hosts, program):
                fault = "gives wrong rows"
        except Exception as error:
            fault = f"fails ({_first_line(error)})"
        _raise_on_all_hosts(hosts, fault)
    return exchange


def _raise_on_all_hosts(hosts: DeviceTransport, own_fault: str | None) -> None:
    for host, fault in enumerate(hosts.gather(own_fault)):
        if fault:
            raise _Unfit(f"{fault} on host {hosts.processes[host]}")


def _first_line(error: Exception) -> str:
    return redact(describe(error).splitlines()[0][:_MOST_REASON_CHARACTERS])


def _moves_a_pattern(
    exchange: DeviceExchange, hosts: DeviceTransport, program: BatchProgram
) -> bool:
    """Sends a whole batch from the readers, and checks every word on this host's devices."""
    readers = np.resize(hosts.readers, program.rows)
    destinations = order.permutation(program.rows, seed=0)
    rows = BatchRows(batch=program.rows, hosts=readers, destinations=destinations)
    own = destinations[readers == hosts.index]
    slab = exchange.new_slab(rows, own)
    slab.rows[slab.slots] = _pattern(own, exchange.layout)
    status = np.arange(exchange.status_words)
    outcome = exchange.start(slab, rows, status)

    shard_numbers = np.arange(program.shards).repeat(hosts.mesh.size // program.shards)
    shard_of = dict(zip(program.by_shard(hosts.mesh.devices).flat, shard_numbers, strict=True))
    for part in outcome.arrived.addressable_shards:
        places = shard_of[part.device] * program.shard_rows + np.arange(program.shard_rows)
        expected = _pattern(places, exchange.layout)
        expected[places >= program.rows] = 0  # placeholders
        if not np.array_equal(part.data, expected):
            return False
    return np.array_equal(join_int64(outcome.total), status * hosts.count)


def _pattern(destinations: np.ndarray, layout: SlabLayout) -> np.ndarray:
    """Returns a row for each destination, whose words depend on that and on their places."""
    row_parts = ((destinations + 1) * 7919 % _PATTERN_LIMIT).astype(np.int32)
    words = row_parts[:, None] + np.arange(layout.words, dtype=np.int32)
    words[:, -1] = DESTINATION.to_words(destinations)  # It is a row's last field.
    return words
