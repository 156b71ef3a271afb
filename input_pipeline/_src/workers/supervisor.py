"""The thread that starts the workers, hears their reports, and notices when one is lost."""

import threading
from multiprocessing import connection
from typing import Protocol

from ..base import describe
from .arena import Arena
from .messages import Report
from .process import WorkerProcess

_LOOK_EVERY_S = 0.1
_LEAST_START_S = 120


class Listener(Protocol):
    """What the supervisor asks and tells, always from its own thread."""

    def missing_workers(self) -> int: ...

    def on_started(self, worker: WorkerProcess) -> None: ...

    def on_failed_start(self, reason: str) -> None: ...

    def on_report(self, worker: WorkerProcess, report: Report) -> None: ...

    def on_lost(self, worker: WorkerProcess, fate: str) -> None:
        """`fate` completes "The worker ...". Its connection is closed after this returns."""


class Supervisor:
    """A worker counts as lost if it ends, or makes no progress for `patience_s`."""

    def __init__(self, listener: Listener, arena: Arena, patience_s: float) -> None:
        self._listener = listener
        self._arena = arena
        self._patience_s = patience_s
        self._workers: list[WorkerProcess] = []
        self._is_stopping = False
        self._thread = threading.Thread(
            target=self._run, name="input_pipeline-supervisor", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Ends all the workers, without a word to the listener."""
        self._is_stopping = True
        for worker in list(self._workers):
            worker.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._start_a_worker()
                self._hear_reports()
                self._end_silent_workers()
        finally:
            for worker in self._workers:
                worker.close()

    def _start_a_worker(self) -> None:
        """Starts only one, so that the others' reports do not wait."""
        if self._listener.missing_workers() <= 0:
            return
        try:
            worker = WorkerProcess(self._arena, send_timeout_s=self._patience_s)
        except OSError as error:
            self._listener.on_failed_start(describe(error))
        else:
            self._workers.append(worker)
            self._listener.on_started(worker)

    def _hear_reports(self) -> None:
        timeout = _LOOK_EVERY_S
        if self._listener.missing_workers() > 0:
            timeout = 0
        readable = connection.wait([worker.connection for worker in self._workers], timeout)
        for worker in [each for each in self._workers if each.connection in readable]:
            report = worker.receive()
            if self._is_stopping:
                return
            if report is None:
                self._lose(worker, worker.end())
            else:
                self._listener.on_report(worker, report)

    def _end_silent_workers(self) -> None:
        for worker in list(self._workers):
            patience_s = self._patience_s
            if not worker.is_ready:
                patience_s = max(patience_s, _LEAST_START_S)
            if worker.is_silent_for(patience_s) and not worker.connection.poll():
                worker.end()
                self._lose(worker, f"gave no answer for {patience_s:g} s")

    def _lose(self, worker: WorkerProcess, fate: str) -> None:
        self._workers.remove(worker)
        self._listener.on_lost(worker, fate)
        worker.close()
