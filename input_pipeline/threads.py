"""The process's shared threads.

`ThreadPoolExecutor` joins its threads at exit, so one request that hangs would keep the process alive. These are
daemon threads, and exit waits for them only briefly.
"""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
CORES = min(64, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_EXIT_WAIT_S = 5
exiting = threading.Event()


class Pool:
    """Runs calls in the order given, on up to `size` threads that start when they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._tasks: queue.SimpleQueue[tuple[Future, Callable, tuple]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self.unfinished = 0

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self.unfinished += 1
            if self._threads < min(self._size, self.unfinished):
                self._threads += 1
                threading.Thread(target=self._work, name=f"input_pipeline-{self._name}", daemon=True).start()
        self._tasks.put((future, function, args))
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _work(self) -> None:
        while True:
            self._run(*self._tasks.get())
            with self._lock:
                self.unfinished -= 1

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
