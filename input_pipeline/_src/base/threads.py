"""The threads that read and compute.

`ThreadPoolExecutor` joins its threads at exit, so one request that hangs would keep the process alive. These are
daemon threads, and exit waits for them only briefly.
"""

import atexit
import collections
import concurrent.futures
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from .machine import usable_cores

T = TypeVar("T")
Item = TypeVar("Item")
_Task = tuple[Future, Callable, tuple]
CORES = min(64, usable_cores())
_IDLE_S = 20
_EXIT_WAIT_S = 5
exiting: Future[None] = Future()
"""Done once the process has begun to exit."""
_awaited_at_exit: weakref.WeakSet["Pool"] = weakref.WeakSet()


class Pool:
    """Runs calls in the order given, on up to `size` threads that start when they are needed and end when idle.

    The thread that was last busy goes first. Allocators keep freed memory for each thread, so taking turns would
    multiply it.
    """

    def __init__(self, name: str, size: int, awaited_at_exit: bool = True) -> None:
        self._name, self._size = name, size
        self._backlog = collections.deque[_Task]()
        self._idle: list[queue.SimpleQueue[_Task]] = []  # the inboxes of threads
        self._lock = threading.Lock()
        self.unfinished = 0
        if awaited_at_exit:
            _awaited_at_exit.add(self)

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self._idle and self.unfinished < self._size:
                inbox = queue.SimpleQueue[_Task]()
                threading.Thread(
                    None, self._work, f"input_pipeline-{self._name}", [inbox], daemon=True
                ).start()
                self._idle.append(inbox)
            (self._idle.pop().put if self._idle else self._backlog.append)((future, function, args))
            self.unfinished += 1
        return future

    def map(self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def _work(self, inbox: queue.SimpleQueue[_Task]) -> None:
        while True:
            try:
                self._run(*inbox.get(timeout=_IDLE_S))
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
                continue
            with self._lock:
                self.unfinished -= 1
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)

    @staticmethod
    def _run(future: Future, function: Callable, args: tuple) -> None:
        if exiting.done():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
                future.set_exception(error)


class Pools:
    """One iterator's threads. Each has its own, so that a transform that is stuck in one holds up no other."""

    def __init__(self) -> None:
        # A task may wait only for tasks of a later pool in this list, or the pools could deadlock.
        self.listers = Pool("list", CORES + 16)
        self.compute = Pool("compute", CORES)
        self.requests = Pool("request", 96)
        self._detached = Pool("callback", 256, awaited_at_exit=False)

    def until_exit(self, function: Callable[..., T], *args: object) -> T:
        """For a slow call that C++ makes back into Python. It gives up at exit, so that the thread leaves C++."""
        future = self._detached.submit(function, *args)
        concurrent.futures.wait([future, exiting], return_when=concurrent.futures.FIRST_COMPLETED)  # type: ignore[arg-type]
        return future.result(timeout=0)


@atexit.register
def _drain() -> None:
    """A thread that returns to C++ while Python shuts down aborts the process, so let running tasks finish."""
    exiting.set_result(None)
    deadline = time.monotonic() + _EXIT_WAIT_S
    while any(pool.unfinished for pool in list(_awaited_at_exit)) and time.monotonic() < deadline:
        time.sleep(0.005)


os.register_at_fork(after_in_child=_awaited_at_exit.clear)  # A child has none of the threads.
