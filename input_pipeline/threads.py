"""The process's shared threads.

`ThreadPoolExecutor` joins its threads at exit, so one request that hangs would keep the process alive. These are
daemon threads, and exit waits for them only briefly.
"""

import atexit
import collections
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Future, Callable, tuple]
CORES = min(64, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_EXIT_WAIT_S = 5
exiting = threading.Event()


class Pool:
    """Runs calls in the order given, on up to `size` threads that start when they are needed.

    The thread that was last busy goes first. Allocators keep freed memory for each thread, so taking turns would
    multiply it.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._backlog = collections.deque[_Task]()
        self._idle: list[queue.SimpleQueue[_Task]] = []  # the inboxes of threads
        self._lock = threading.Lock()
        self.unfinished = 0

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self._idle and self.unfinished < self._size:
                inbox = queue.SimpleQueue[_Task]()
                threading.Thread(None, self._work, f"input_pipeline-{self._name}", [inbox], daemon=True).start()
                self._idle.append(inbox)
            (self._idle.pop().put if self._idle else self._backlog.append)((future, function, args))
            self.unfinished += 1
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _work(self, inbox: queue.SimpleQueue[_Task]) -> None:
        while True:
            self._run(*inbox.get())
            with self._lock:
                self.unfinished -= 1
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)

    @staticmethod
    def _run(future: Future, function: Callable, args: tuple) -> None:
        if exiting.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
                future.set_exception(error)


# A task may wait only for tasks of a later pool in this list, or the pools could deadlock.
fetchers = Pool("fetch", CORES + 16)
workers = Pool("work", CORES)
requests = Pool("request", 96)


@atexit.register
def _drain() -> None:
    """A thread that returns from C++ while Python shuts down aborts the process, so let running tasks finish."""
    exiting.set()
    deadline = time.monotonic() + _EXIT_WAIT_S
    while any(pool.unfinished for pool in (fetchers, workers, requests)) and time.monotonic() < deadline:
        time.sleep(0.005)
