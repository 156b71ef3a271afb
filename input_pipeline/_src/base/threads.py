"""Pools of daemon threads.

`ThreadPoolExecutor` joins its threads at exit, so one request that hangs would keep the process
alive. Exit waits for these threads only briefly.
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
from typing import Any, NamedTuple, TypeVar

from .machine import usable_cores

T = TypeVar("T")
Item = TypeVar("Item")
CORES = min(64, usable_cores())
_IDLE_S = 20  # A thread ends after so long without work.
_EXIT_WAIT_S = 5
exiting: Future[None] = Future()
"""Done once the process has begun to exit."""
_awaited_at_exit: weakref.WeakSet["Pool"] = weakref.WeakSet()


class _Call(NamedTuple):
    future: Future
    function: Callable
    arguments: tuple

    def run(self) -> None:
        if exiting.done():
            self.future.cancel()
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            self.future.set_result(self.function(*self.arguments))
        except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
            self.future.set_exception(error)


_Inbox = queue.SimpleQueue[_Call | None]
"""Where one thread gets its next call, or None if it is to end."""


class Pool:
    """Runs calls in the order given, on up to `size` threads that start when they are needed.

    The thread that was last busy gets the next call. Allocators keep freed memory for each thread,
    so taking turns would multiply it.
    """

    def __init__(self, name: str, size: int, awaited_at_exit: bool = True) -> None:
        self.unfinished = 0
        self._name = name
        self._size = size
        self._backlog = collections.deque[_Call]()
        self._idle: list[_Inbox] = []
        self._threads = weakref.WeakSet[threading.Thread]()
        self._is_closed = False
        self._lock = threading.RLock()  # The garbage collector may call `close` at any point.
        if awaited_at_exit:
            _awaited_at_exit.add(self)

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        call = _Call(Future(), function, arguments)
        with self._lock:
            if self._idle:
                self._idle.pop().put(call)
            elif self.unfinished < self._size:
                self._start_thread().put(call)
            else:
                self._backlog.append(call)
            self.unfinished += 1
        return call.future

    def map(self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """Returns the results in order. If one call raises, those not yet begun are cancelled."""
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self, wait_s: float = 0) -> None:
        """Has every thread end as soon as it is idle, and waits for that up to `wait_s`.

        The pool still takes calls, since work that is under way may need them.
        """
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)
            others = set(self._threads) - {threading.current_thread()}
        deadline = time.monotonic() + wait_s
        for thread in others:
            thread.join(max(0, deadline - time.monotonic()))

    def _start_thread(self) -> _Inbox:
        inbox = _Inbox()
        name = f"input_pipeline-{self._name}"
        thread = threading.Thread(target=self._work, name=name, args=[inbox], daemon=True)
        thread.start()
        self._threads.add(thread)
        return inbox

    def _work(self, inbox: _Inbox) -> None:
        while self._run_next_call(inbox):
            with self._lock:
                self.unfinished -= 1
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                elif self._is_closed:
                    return
                else:
                    self._idle.append(inbox)

    def _run_next_call(self, inbox: _Inbox) -> bool:
        """Waits for a call and runs it. Returns False if the thread is to end instead."""
        try:
            call = inbox.get(timeout=_IDLE_S)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                    return False
            call = inbox.get()  # It was given one at the last moment.
        if call is None:
            return False
        call.run()
        return True


class Pools:
    """The threads on which one iterator waits for storage.

    A call on `listers` may wait for calls on `requests`, and those for calls on `ranges`, but never
    the other way round.
    """

    def __init__(self) -> None:
        self.listers = Pool("list", CORES + 48)
        self.requests = Pool("request", 96)
        self.ranges = Pool("range", 96)
        self.decoders = Pool("decode", CORES)  # They decode bytes that have been fetched.
        self._detached = Pool("callback", 256, awaited_at_exit=False)

    def until_exit(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls a slow function, but raises if the process begins to exit meanwhile.

        It is for calls that C++ makes back into Python, whose thread must leave C++ before exit.
        """
        result = self._detached.submit(function, *arguments)
        either: list[Future[Any]] = [result, exiting]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        return result.result(timeout=0)

    def close(self) -> None:
        for pool in (self.listers, self.requests, self.ranges, self.decoders, self._detached):
            pool.close(wait_s=0.1)


@atexit.register
def _let_calls_finish() -> None:
    """Waits briefly at exit. A thread that returns to C++ while Python shuts down would abort."""
    exiting.set_result(None)
    deadline = time.monotonic() + _EXIT_WAIT_S
    while any(pool.unfinished for pool in list(_awaited_at_exit)) and time.monotonic() < deadline:
        time.sleep(0.005)


os.register_at_fork(after_in_child=_awaited_at_exit.clear)  # A child has none of the threads.
