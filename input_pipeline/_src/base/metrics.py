"""Counts where one host's time and requests go."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager


class HostMetrics:
    """Totals that any thread may add to. `annotate` names a stage in a profiler's trace."""

    def __init__(
        self, annotate: Callable[[str], AbstractContextManager] = contextlib.nullcontext
    ) -> None:
        self._annotate = annotate
        self._lock = threading.Lock()
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._reading: dict[object, str] = {}  # the path for each read under way, oldest first

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def totals(self) -> dict[str, float]:
        """Returns `requests`, `bytes`, and `seconds/<stage>` and `cpu/<stage>` for each stage.

        They are summed over all threads and workers. A source's own begin with `sources/<name>/`.
        """
        with self._lock:
            return dict(self._totals)

    def take_totals(self) -> dict[str, float]:
        """Returns the totals, and starts again from 0."""
        with self._lock:
            totals = dict(self._totals)
            self._totals.clear()
        return totals

    @contextlib.contextmanager
    def stage(self, name: str, source: str = "") -> Iterator[None]:
        """Times a stage of the work, and counts it for a source too if one is named."""
        start = time.perf_counter()
        cpu_start = time.thread_time()
        with self._annotate(f"input_pipeline/{name}"):
            yield
        seconds = time.perf_counter() - start
        cpu_seconds = time.thread_time() - cpu_start
        amounts = {f"seconds/{name}": seconds, f"cpu/{name}": cpu_seconds}
        if source:
            amounts[f"sources/{source}/seconds/{name}"] = seconds
        self.add(**amounts)

    @contextlib.contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Times a read, and notes its file, so that a stall can be blamed on it."""
        read = object()
        self.note_read(read, path)
        try:
            with self.stage("read"):
                yield
        finally:
            self.note_read(read, None)

    def note_read(self, reader: object, path: str | None) -> None:
        """Notes which file a thread or a worker is waiting for, if any."""
        with self._lock:
            if path is None:
                self._reading.pop(reader, None)
            else:
                self._reading[reader] = path

    def oldest_read(self) -> str | None:
        with self._lock:
            return next(iter(self._reading.values()), None)

    def work_done(self) -> float:
        """Returns a number that grows while reads and listings get on, or workers are replaced."""
        with self._lock:
            names = ("bytes", "listed", "replaced_workers")
            return sum(self._totals.get(name, 0) for name in names)
