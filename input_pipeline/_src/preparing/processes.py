"""Processes on this machine that have loaded a job, and make its parts or encode its chunks."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Self

from ..base import DataError
from ..sources import Counts
from .encoding import EncodedChunk
from .job import Job, PartKey
from .making import make_part
from .ordering import in_order
from .reading import Chunk

_packed_job: list[bytes] = []  # in a worker


class Processes:
    """They end when the `with` block does, or when this process is killed."""

    def __init__(self, packed_job: bytes, count: int) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would copy the locks of threads.
        their_end, self._lifeline = context.Pipe(duplex=False)
        # Large arguments would make each process wait until the one before it has started.
        self._jobs = context.Queue()
        self._jobs.cancel_join_thread()
        for _ in range(count):
            self._jobs.put(packed_job)
        self._pool = ProcessPoolExecutor(count, context, _start, (self._jobs, their_end))

    def make_part(self, key: PartKey) -> Future[Counts]:
        return self._pool.submit(_make_part, key)

    def encode_all(
        self, preparation: int, cores: int, chunks: Iterable[Chunk]
    ) -> Iterator[EncodedChunk]:
        """Encodes the chunks of one part, with enough under way to keep so many cores busy."""
        encode = functools.partial(_encode, preparation)
        return in_order(lambda chunk: self._pool.submit(encode, chunk), chunks, ahead=2 * cores)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Alone, `shutdown` would wait for the parts that are under way, and for a slow exit.
        self._lifeline.close()
        self._pool.shutdown()
        self._jobs.close()
        if isinstance(error, BrokenProcessPool):
            raise DataError(
                "A worker process was killed, perhaps for lack of memory. Run the same command "
                "again to go on. data_worker_processes sets how many there are."
            ) from None


def _start(jobs: "multiprocessing.Queue[bytes]", lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_when_closed, args=[lifeline], daemon=True).start()
    _packed_job.append(jobs.get())


def _exit_when_closed(lifeline: Connection) -> None:
    with contextlib.suppress(EOFError):
        lifeline.recv()  # Nothing is ever sent.
    os._exit(1)


@functools.cache
def _job() -> Job:
    return Job.unpack(_packed_job[0])


def _make_part(key: PartKey) -> Counts:
    return make_part(_job().preparations[key.preparation], key.part)


def _encode(preparation: int, chunk: Chunk) -> EncodedChunk:
    return _job().preparations[preparation].encoder.encode(chunk)
