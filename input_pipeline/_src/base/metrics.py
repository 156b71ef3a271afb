"""Where one host's time and requests go."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


class HostMetrics:
    def __init__(
        self, annotate: Callable[[str], AbstractContextManager] = contextlib.nullcontext
    ) -> None:
        self._annotate = annotate
        self._lock = threading.Lock()
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._reading: dict[object, str] = {}

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def totals(self) -> dict[str, float]:
        """`requests`, `bytes`, and for each stage `seconds/<stage>` and `cpu/<stage>`, summed over threads."""
        with self._lock:
            return dict(self._totals)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times a stage, and names it in the profiler's trace."""
        wall, cpu = time.perf_counter(), time.thread_time()
        with self._annotate(f"input_pipeline/{name}"):
            yield
        self.add(
            **{
                f"seconds/{name}": time.perf_counter() - wall,
                f"cpu/{name}": time.thread_time() - cpu,
            }
        )

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Notes that a file is being read, so that a stall can be blamed on it."""
        token = object()
        with self._lock:
            self._reading[token] = path
        try:
            with self.stage("read"):
                yield
        finally:
            with self._lock:
                del self._reading[token]

    def work_done(self) -> float:
        """A number that grows for as long as reads and listings get on, and when a worker is replaced."""
        with self._lock:
            return sum(
                self._totals.get(name, 0) for name in ("bytes", "listed", "replaced_workers")
            )

    def oldest_read(self) -> str | None:
        with self._lock:
            return next(iter(self._reading.values()), None)
