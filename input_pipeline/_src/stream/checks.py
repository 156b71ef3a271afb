"""Reads a little of each source that is not in use yet, so that its faults show near the start of a run."""

import functools
import threading
from collections.abc import Callable, Sequence

from ..base import ConfigError, DataError, threads
from ..formats import Block, RecordBatch
from ..windows import Fetched, WindowMaker
from .transport import Transport

_THREADS = 2
_TELLING_RECORDS = 16  # If so many records all fail to fit the config, the config is wrong.


class SourceChecks:
    """Runs this reader's share of the checks in the background, and keeps the first fault."""

    def __init__(self, transport: Transport) -> None:
        self.fault: Exception | None = None
        self._transport = transport
        self._pool = threads.Pool("check", _THREADS)
        self._is_closed = threading.Event()

    def start(self, trained: Sequence[WindowMaker], evaluated: Sequence[WindowMaker]) -> None:
        """A host that does not read has no makers, and so nothing to do."""
        checks = [functools.partial(check_source, maker) for maker in (*trained, *evaluated)]
        if evaluated and all(maker.spec.is_held_out for maker in evaluated):
            checks.append(functools.partial(_check_something_is_held_out, evaluated))
        readers = self._transport.readers
        for index, check in enumerate(checks):
            if readers[index % len(readers)] == self._transport.index:
                self._pool.submit(self._run, check)

    def close(self) -> None:
        self._is_closed.set()

    def _run(self, check: Callable[[], None]) -> None:
        if self.fault or self._is_closed.is_set():
            return
        try:
            check()
        except Exception as error:
            self.fault = self.fault or error


def check_source(maker: WindowMaker) -> None:
    """Makes rows of the source's first block, and raises what a run would raise there."""
    records = _first_records(maker)
    if records is None:
        return
    encoded = maker.encode(Fetched(records, span=0))
    bad = encoded.summary.bad
    limit = maker.settings.schedule.max_bad_records
    if encoded.bad.are_mismatches and bad > min(limit, _TELLING_RECORDS):
        raise ConfigError(maker.problems(encoded)[0])
    if bad > limit:
        raise DataError(
            f"{maker.problems(encoded)[0]} Mend the data, or raise max_bad_records from {limit}."
        )
    maker.pack(encoded, seed=None)


def _check_something_is_held_out(makers: Sequence[WindowMaker]) -> None:
    if all(_first_records(maker) is None for maker in makers):
        raise ConfigError(
            "The holdout is too small to hold a record, so evaluation has no data. Raise holdout."
        )


def _first_records(maker: WindowMaker) -> RecordBatch | None:
    """Those of the first block that has any, or None if there is no such file."""
    for index, file in enumerate(maker.files.listing.files):
        block = None if file.left_out else _first_block(maker, index)
        if block:
            return RecordBatch.of_file(index, block.numbers, block.columns)
    return None


def _first_block(maker: WindowMaker, file: int) -> Block | None:
    files = maker.files.unfiltered
    opened = files.open(file)
    if opened.file.sequential_parts:
        blocks = opened.scan_subset(0, 1, files.layout.inflated_block_bytes, None, 0)
    else:
        count = int(files.layout.blocks[file])
        blocks = (opened.block(index, count) for index in range(count))
    return next((block for block in blocks if len(block.numbers)), None)
