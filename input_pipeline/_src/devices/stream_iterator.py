"""What the iterators over real data share, whether their batches go to devices or stay here."""

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..base import ConfigError, HostMetrics, Json
from ..config import Config, DataSettings, warn_of_idle_keys
from ..storage import Storage
from ..stream import (
    Batch,
    BatchExchange,
    Diagnosis,
    HostStream,
    Transport,
    check_overlap,
    diagnose,
    make_tasks,
)
from ..tasks import ChatTokenizer
from ..workers import Resources
from .checkpointable import CheckpointableIterator

Iterators = tuple[CheckpointableIterator, CheckpointableIterator | None]
"""For training, and for evaluation if there is any."""

_first_process: int | None = None  # the id of the first process that made an iterator


def make_streams(
    sides: Sequence[DataSettings], hosts: Transport, metrics: HostMetrics
) -> list[HostStream]:
    """Makes the stream for training, then any for evaluation. They share tasks and workers."""
    training = sides[0]
    tasks, all_settings = make_tasks(sides, hosts, Storage(training.storage, metrics))
    resources = Resources(training)
    return [HostStream(settings, hosts, tasks, resources) for settings in all_settings]


def checked_together(
    config: Config, iterators: Sequence["StreamIterator"], hosts: Transport
) -> Iterators:
    """Checks the iterators of a run against each other and its keys. It is a collective."""
    streams = [iterator._stream for iterator in iterators]
    check_overlap([stream.data for stream in streams], hosts)
    if hosts.index == 0:
        sources = [source for stream in streams for source in stream.data.sources]
        token_formats = {each.listing.format for each in sources if each.listing.is_token_file}
        warn_of_idle_keys(config, [source.spec for source in sources], token_formats)
    if len(streams) == 1:
        return iterators[0], None
    streams[0].pair_with(streams[1])
    return iterators[0], iterators[1]


def refuse_fork() -> None:
    """Raises in a process that was forked after an iterator had been made."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
    if _first_process != os.getpid():
        raise ConfigError(
            "This process is a fork of one that had made an iterator, and neither its threads nor "
            "JAX's survive a fork. Start it with multiprocessing's method `spawn`."
        )


class StreamIterator(CheckpointableIterator):
    """Opens a host's stream, and gives the batches that `exchange` makes of its rows."""

    def __init__(self, stream: HostStream, exchange: BatchExchange, writer: int) -> None:
        super().__init__(writer, stream.settings.is_training)
        self.source_names = [source.name for source in stream.settings.sources]
        self.metrics = stream.metrics
        self._stream = stream
        self._close_stream = weakref.finalize(self, stream.close)
        stream.open(exchange)

    def _exchanging(self) -> AbstractContextManager:
        """Surrounds each call that may run a collective, or wait for one."""
        return contextlib.nullcontext()

    def __next__(self) -> Batch:
        self._assert_not_closed()
        refuse_fork()
        self._has_moved = True
        with self._exchanging():
            batch = self._stream.next()
        if batch is None:
            raise StopIteration(self._stream.loop.end_reason or None)
        return batch

    def get_state(self) -> dict[str, Json]:
        """Returns a small JSON dict that is equal on all hosts, and resumes on any cluster."""
        with self._exchanging():
            return self._stream.get_state()

    def set_state(self, state: dict[str, Json]) -> None:
        """Goes to a saved state. Every host must call it at the same step.

        If it raises, the iterator stays as it was.
        """
        self._stream.set_state(state)
        self._has_moved = True

    def reset(self) -> None:
        with self._exchanging():
            self._stream.reset()
        self._has_moved = False

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        with self._exchanging():
            self._stream.set_weights(weights)

    @property
    def tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self._stream.tasks.tokenizer, self._stream.settings.task.template)

    def stats(self, this_host: bool = False) -> dict[str, Any]:
        if this_host:
            return self._stream.own_stats()
        with self._exchanging():
            return self._stream.stats()

    def diagnose(self, elapsed_s: float) -> Diagnosis | None:
        """Says where a reader's time has gone since the start, so many seconds ago."""
        if not self._stream.data.makers:
            return None
        return diagnose(self.metrics.totals(), elapsed_s, self._stream.situation())

    def worker_ids(self) -> list[int]:
        """Returns the process ids of this host's workers."""
        return self._stream.resources.workers.pids()

    def start_prefetch(self) -> None:
        """Starts reading now, and not at the first `next`."""
        if not self._closed:
            self._stream.start_prefetch()

    def close(self) -> None:
        """Stops reading. It also happens when the iterator is collected."""
        super().close()
        self._close_stream()
