"""The program that a worker process runs.

It is a fresh interpreter that gets everything by pickle, so it imports neither JAX nor the user's
`__main__`. Its main thread takes requests, and other threads run their jobs.
"""

import contextlib
import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from ..base import HostMetrics, describe, log, threads
from ..windows import BufferBudget
from .arena import Arena
from .jobs import WAITING_THREADS, JobRunner
from .messages import Answer, CloseBundles, LogLine, Report, Request
from .sharing import SharedObjects

_REPORT_EVERY_S = 0.25
_PR_SET_PDEATHSIG = 1
_NICENESS = 5  # The trainer goes first.


def serve(socket: int, arena: int, parent: int) -> None:
    """Answers the parent's requests until it ends. The first two are file descriptors."""
    if sys.platform == "linux":
        # This ends even a worker that hangs with the GIL held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(_NICENESS)
    worker = _Worker(Connection(socket), Arena(arena))
    threading.Thread(target=worker.report_while_parent_lives, args=[parent], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        worker.take_requests()
    os._exit(0)


class _Warnings(logging.Handler):
    """Collects the package's warnings for the next report."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: list[LogLine] = []
        self.ignored_thread: int | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread != self.ignored_thread:
            self._lines.append(LogLine(record.getMessage(), once=hasattr(record, "once")))

    def take(self) -> list[LogLine]:
        count = len(self._lines)  # Another thread may add more meanwhile.
        lines = self._lines[:count]
        del self._lines[:count]
        return lines


class _Worker:
    def __init__(self, connection: Connection, arena: Arena) -> None:
        self._connection = connection
        self._arena = arena
        self._metrics = HostMetrics()
        self._shared = SharedObjects(arena, self._metrics)
        self._runner = JobRunner(cores=1, buffers=BufferBudget(limit=0, is_strict=False))
        self._threads = threads.Pool("job", 2 * WAITING_THREADS)
        self._send_lock = threading.Lock()
        self._last_read: str | None = None  # that the parent was told of
        self._warnings = _Warnings()
        # This thread loads the sources, and the parent has said what there is to say about them.
        self._warnings.ignored_thread = threading.get_ident()
        log.addHandler(self._warnings)
        log.propagate = False

    def take_requests(self) -> None:
        while True:
            message = self._connection.recv()
            if isinstance(message, CloseBundles):
                self._runner.close_bundles(message.bundle_ids)
            else:
                self._start(message)

    def report_while_parent_lives(self, parent: int) -> None:
        """Reports while jobs run. The socket stays open if the parent had forked, so it looks."""
        with contextlib.suppress(OSError):
            while os.getppid() == parent:
                time.sleep(_REPORT_EVERY_S)
                if self._threads.unfinished or self._last_read:
                    self._report(answer=None)
        os._exit(0)

    def _start(self, request: Request) -> None:
        self._runner.buffers.limit = request.buffer_limit
        self._runner.buffers.is_strict = request.is_limit_strict
        try:
            maker = self._shared.get(request.maker)
            if request.job is None:
                work = maker.load_tokenizer
            else:
                work = self._runner.prepare(maker, request.job)
        except Exception as error:
            self._report(_failure(request, error))
        else:
            self._threads.submit(self._answer, request, work)

    def _answer(self, request: Request, work: Callable[[], object]) -> None:
        try:
            answer = Answer(request.number, self._arena.store(work()))
        except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
            answer = _failure(request, error)
        self._report(answer)

    def _report(self, answer: Answer | None) -> None:
        with self._send_lock:
            self._last_read = self._metrics.oldest_read()
            report = Report(
                answer=answer,
                totals=self._metrics.take_totals(),
                warnings=self._warnings.take(),
                oldest_read=self._last_read,
                buffered_bytes=self._runner.buffers.held(),
            )
            self._connection.send(report)


def _failure(request: Request, error: BaseException) -> Answer:
    return Answer(request.number, result=None, error=describe(error.__cause__ or error))
