"""Runs a reader's jobs, soonest first: in workers if any are ready, and otherwise on threads."""

import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Any

from ..base import threads
from ..config import DataSettings
from ..windows import BufferBudget, WindowMaker
from .arena import Arena
from .growth import Growth, is_bound_by_the_gil
from .jobs import WAITING_THREADS, Job, JobRunner
from .memory import MemoryBudget
from .queues import JobQueues, Queue
from .submission import Submission
from .trust import SourceTrust
from .worker_group import WorkerGroup

_CLOSE_WAIT_S = 1.0


class JobPool:
    """Any thread may call its methods. One lock guards its state and that of its workers."""

    def __init__(
        self, settings: DataSettings, growth: Growth, memory: MemoryBudget, arena: Arena
    ) -> None:
        self._growth = growth
        self._memory = memory
        self._trust = SourceTrust()
        self._queues = JobQueues()
        self._lock = threading.RLock()
        self._is_closed = False
        self._process = os.getpid()

        buffers = BufferBudget(memory.buffer_limit, memory.is_strict, threads.CORES + 1)
        self._runner = JobRunner(threads.CORES, buffers)
        self._most_on_threads = threads.CORES + WAITING_THREADS
        self._threads = threads.Pool("job", self._most_on_threads)
        self._on_threads: set[Submission] = set()
        self._workers = WorkerGroup(
            settings=settings.storage,
            arena=arena,
            growth=growth,
            memory=memory,
            trust=self._trust,
            queues=self._queues,
            runner=self._runner,
            lock=self._lock,
            dispatch=self._dispatch,
        )

    def submit(self, maker: WindowMaker, job: Job) -> Future[Any]:
        submission = Submission(maker, job)
        with self._lock:
            if self._is_closed:
                submission.abandon()
                return submission.future
            self._workers.metrics = maker.metrics
            self._growth.note_job(maker)
            self._queues.anywhere[submission.future] = submission
            self._dispatch()
        return submission.future

    def hurry(self, futures: Iterable[Future[Any]]) -> None:
        """Moves these jobs, in this order, before all others that wait."""
        with self._lock:
            self._queues.hurry(futures)

    def close_bundles(self, bundle_ids: Collection[int]) -> None:
        """Closes their files in every process, and cancels their jobs."""
        with self._lock:
            for submission in self._unfinished():
                if submission.bundle_id in bundle_ids:
                    submission.future.cancel()
            self._runner.close_bundles(bundle_ids)
            self._workers.close_bundles(bundle_ids)

    def buffered_bytes(self) -> int:
        """Returns what the buffers of all the processes hold."""
        return self._runner.buffers.held() + self._workers.buffered_bytes()

    def pids(self) -> list[int]:
        return self._workers.pids()

    def close(self) -> None:
        """Cancels all jobs, and ends the workers and the threads."""
        if os.getpid() != self._process:  # A forked child must leave its parent's workers alone.
            return
        with self._lock:
            self._is_closed = True
            for submission in self._unfinished():
                submission.future.cancel()
        self._workers.close()
        with self._lock:  # A worker that was lost meanwhile may have given jobs back.
            self._queues.abandon_all()
        self._threads.close(_CLOSE_WAIT_S)
        self._runner.close()

    # The lock is held in all that follows, but for `_run_on_thread`.

    def _unfinished(self) -> list[Submission]:
        return [*self._queues.all(), *self._on_threads, *self._workers.running()]

    def _dispatch(self) -> None:
        """Starts as many of the waiting jobs as there is room for."""
        if self._is_closed:
            return
        workers = self._workers
        ready = len(workers.ready())
        unfinished = len(self._queues.anywhere) + len(self._on_threads) + len(workers.running())
        self._growth.note_backlog(unfinished, ready, workers.metrics)
        if self._growth.wanted and not workers.has_started:
            workers.start_for(self._unfinished())
        workers.take_jobs()
        self._dispatch_to_threads(self._queues.for_threads, self._most_on_threads)
        if not ready:
            self._dispatch_to_threads(self._queues.anywhere, self._room_until_workers_are_ready())

    def _room_until_workers_are_ready(self) -> int:
        """Leaves to the workers what they will do much sooner than threads under one GIL."""
        first = next(iter(self._queues.anywhere.values()), None)
        is_for_workers = first and self._growth.wanted and is_bound_by_the_gil(first.maker)
        if first and is_for_workers and self._workers.share(first.maker):
            return 1
        return self._most_on_threads

    def _dispatch_to_threads(self, queue: Queue, room: int) -> None:
        while queue and len(self._on_threads) < room:
            submission = next(iter(queue.values()))
            if submission.lost_at is not None:
                return  # What has cost a worker its life must not run in the trainer's process.
            del queue[submission.future]
            self._start_on_thread(submission)

    def _start_on_thread(self, submission: Submission) -> None:
        if submission.future.cancelled():
            submission.abandon()
            return
        self._runner.buffers.limit = self._memory.buffer_limit - self._workers.buffered_bytes()
        work = self._runner.prepare(submission.maker, submission.job)
        self._on_threads.add(submission)
        self._threads.submit(self._run_on_thread, submission, work)

    def _run_on_thread(self, submission: Submission, work: Callable[[], object]) -> None:
        try:
            result = work()
        except BaseException as error:  # Rust libraries raise their panics outside `Exception`.
            finish = functools.partial(submission.fail, error)
        else:
            self._trust.compare(submission, result)
            finish = functools.partial(submission.succeed, result)
        with self._lock:
            self._on_threads.remove(submission)
            finish()
            self._dispatch()
