"""Runs a reader's jobs, soonest first: in workers if any are ready, and otherwise on threads."""

import collections
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Any

from ..base import DataError, HostMetrics, describe, log, threads, warn_once
from ..config import DataSettings
from ..windows import BufferBudget, WindowMaker
from . import placement
from .arena import Arena
from .growth import Growth, is_bound_by_the_gil
from .jobs import WAITING_THREADS, Job, JobRunner
from .memory import MemoryBudget
from .messages import Answer, CloseBundles, Report, Request
from .process import WorkerProcess
from .sharing import Shared, Sharer
from .submission import Submission
from .supervisor import Supervisor
from .trust import SourceTrust

_PATIENCE_SHARE = 0.8  # of the stall timeout, so that a worker is replaced before the run fails
_CLOSE_WAIT_S = 1.0

_Queue = collections.OrderedDict[Future[Any], Submission]
"""Jobs that wait for their turn, soonest first."""


class JobPool:
    """Any thread may call its methods. One lock guards all its state.

    A job that raises in a worker runs again on a thread, where its error has a traceback. A job
    whose worker is lost runs again in a new one, and fails if that is lost too.
    """

    def __init__(
        self, settings: DataSettings, growth: Growth, memory: MemoryBudget, arena: Arena
    ) -> None:
        self._growth = growth
        self._memory = memory
        self._arena = arena
        self._patience_s = _PATIENCE_SHARE * settings.storage.stall_timeout_s
        self._sharer = Sharer(arena, settings.storage)
        self._trust = SourceTrust()
        self._metrics = HostMetrics()  # until a job brings those of the host
        self._lock = threading.RLock()
        self._is_closed = False
        self._process = os.getpid()

        self._queue = _Queue()
        self._thread_queue = _Queue()  # of the jobs that must not go to a worker

        buffers = BufferBudget(memory.buffer_limit, memory.is_strict, threads.CORES + 1)
        self._runner = JobRunner(threads.CORES, buffers)
        self._threads = threads.Pool("job", threads.CORES + WAITING_THREADS)
        self._on_threads: set[Submission] = set()

        self._supervisor: Supervisor | None = None
        self._workers: list[WorkerProcess] = []
        self._request_numbers = itertools.count()
        self._last_shared: WindowMaker | None = None  # the source that new workers load first

    def submit(self, maker: WindowMaker, job: Job) -> Future[Any]:
        submission = Submission(maker, job)
        with self._lock:
            if self._is_closed:
                submission.abandon()
                return submission.future
            self._metrics = maker.metrics
            self._growth.note_job(maker)
            self._queue[submission.future] = submission
            self._dispatch()
        return submission.future

    def hurry(self, futures: Iterable[Future[Any]]) -> None:
        """Moves these jobs, in this order, before all others that wait."""
        with self._lock:
            for future in reversed(list(futures)):
                for queue in (self._queue, self._thread_queue):
                    if future in queue:
                        queue.move_to_end(future, last=False)

    def close_bundles(self, bundle_ids: Collection[int]) -> None:
        """Closes their files in every process, and cancels their jobs."""
        with self._lock:
            for submission in self._unfinished():
                if submission.bundle_id in bundle_ids:
                    submission.future.cancel()
            self._runner.close_bundles(bundle_ids)
            for worker in self._workers:
                own = [each for each in bundle_ids if each in worker.open_keys]
                if own:
                    worker.open_keys.difference_update(own)
                    worker.send(CloseBundles(own))

    def buffered_bytes(self) -> int:
        """Returns what the buffers of all the processes hold."""
        in_workers = sum(worker.buffered_bytes for worker in list(self._workers))
        return self._runner.buffers.held() + in_workers

    def pids(self) -> list[int]:
        return [worker.pid for worker in list(self._workers)]

    def close(self) -> None:
        """Cancels all jobs, and ends the workers and the threads."""
        if os.getpid() != self._process:  # A forked child must leave its parent's workers alone.
            return
        with self._lock:
            self._is_closed = True
            for submission in self._unfinished():
                submission.future.cancel()
            for queue in (self._queue, self._thread_queue):
                while queue:
                    queue.popitem()[1].abandon()
            for worker in self._workers:
                while worker.running:
                    worker.running.popitem()[1].abandon()
            self._workers = []
            self._last_shared = None
        if self._supervisor:
            self._supervisor.stop()
        self._threads.close(_CLOSE_WAIT_S)
        self._runner.close()

    # Handing out the jobs. The lock is held.

    def _unfinished(self) -> list[Submission]:
        in_workers = [each for worker in self._workers for each in worker.running.values()]
        waiting = [*self._queue.values(), *self._thread_queue.values()]
        return [*waiting, *self._on_threads, *in_workers]

    def _dispatch(self) -> None:
        """Starts as many of the waiting jobs as there is room for."""
        if self._is_closed:
            return
        ready = [worker for worker in self._workers if worker.is_ready]
        running = len(self._on_threads) + sum(len(worker.running) for worker in ready)
        self._growth.note_backlog(len(self._queue) + running, len(ready), self._metrics)
        if self._growth.wanted:
            self._prepare_for_workers()
        if ready:
            self._dispatch_to_workers(ready)
        self._dispatch_to_threads(self._thread_queue, threads.CORES + WAITING_THREADS)
        if not ready:
            self._dispatch_to_threads(self._queue, self._room_until_workers_are_ready())

    def _prepare_for_workers(self) -> None:
        """Has workers started, once there is a source that they can load."""
        if self._supervisor:
            return
        for submission in self._unfinished():
            if self._share(submission.maker):
                self._supervisor = Supervisor(self, self._arena, self._patience_s)
                return

    def _room_until_workers_are_ready(self) -> int:
        """Leaves to the workers what they will do much sooner than threads under one GIL."""
        first = next(iter(self._queue.values()), None)
        is_for_workers = first and self._growth.wanted and is_bound_by_the_gil(first.maker)
        if first and is_for_workers and self._share(first.maker):
            return 1
        return threads.CORES + WAITING_THREADS

    def _dispatch_to_threads(self, queue: _Queue, room: int) -> None:
        while queue and len(self._on_threads) < room:
            submission = next(iter(queue.values()))
            if submission.lost_at is not None:
                return  # What has cost a worker its life must not run in the trainer's process.
            del queue[submission.future]
            self._start_on_thread(submission)

    def _dispatch_to_workers(self, ready: list[WorkerProcess]) -> None:
        with_room = [worker for worker in ready if placement.has_room(worker, self._growth.wanted)]
        if not with_room:
            return
        for submission in list(self._queue.values()):
            if submission.future.cancelled():
                self._queue.pop(submission.future).abandon()
                continue
            shared = self._share(submission.maker)
            if shared is None:
                self._thread_queue[submission.future] = self._queue.pop(submission.future)
                continue
            worker = placement.choose_worker(submission, ready, with_room)
            if worker is None:
                continue
            del self._queue[submission.future]
            self._start_in_worker(worker, submission, shared)
            if not placement.has_room(worker, self._growth.wanted):
                with_room.remove(worker)
            if not with_room:
                return

    def _share(self, maker: WindowMaker) -> Shared | None:
        """Returns where workers find a source, or None if it stays on threads."""
        if not self._trust.may_use_workers(maker):
            return None
        try:
            shared = self._sharer.share(maker)
        except Exception as error:
            self._trust.keep_on_threads(maker, f"it cannot be pickled ({describe(error)})")
            return None
        self._last_shared = maker
        return shared

    def _buffer_limit_beside(self, own_bytes: int) -> int:
        """Returns the limit for the buffers of one process, which now hold `own_bytes`."""
        return self._memory.buffer_limit - (self.buffered_bytes() - own_bytes)

    def _run_again(self, submission: Submission, queue: _Queue) -> None:
        queue[submission.future] = submission
        queue.move_to_end(submission.future, last=False)

    # On threads.

    def _start_on_thread(self, submission: Submission) -> None:
        if submission.future.cancelled():
            submission.abandon()
            return
        buffers = self._runner.buffers
        buffers.limit = self._buffer_limit_beside(buffers.held())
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

    # In workers. The methods without an underscore are for the supervisor.

    def _start_in_worker(
        self, worker: WorkerProcess, submission: Submission, shared: Shared
    ) -> None:
        if not worker.running:
            worker.progressed_at = time.monotonic()
        worker.open_keys |= {submission.bundle_id, placement.home_key(submission)} - {None}
        if submission.bundle_id is not None:
            self._runner.release_bundle(submission.bundle_id)
        worker.running[self._request(worker, shared, submission.job)] = submission

    def _request(self, worker: WorkerProcess, shared: Shared, job: Job | None) -> int:
        number = next(self._request_numbers)
        limit = self._buffer_limit_beside(worker.buffered_bytes)
        worker.send(Request(number, shared, job, limit, self._memory.is_strict))
        return number

    def missing_workers(self) -> int:
        return self._growth.wanted - len(self._workers)

    def on_started(self, worker: WorkerProcess) -> None:
        with self._lock:
            if self._last_shared:  # It is None once the pool has been closed.
                self._workers.append(worker)
                self._request(worker, self._sharer.share(self._last_shared), job=None)

    def on_failed_start(self, reason: str) -> None:
        with self._lock:
            self._growth.stop_at(len(self._workers))
            warn_once(
                "Some worker processes could not start, so fewer or threads do their work: "
                f"{reason}."
            )
            for submission in list(self._queue.values()):
                if submission.lost_at is not None:
                    error = _lost_twice(submission, f"could not start ({reason})")
                    self._queue.pop(submission.future).fail(error)
            self._dispatch()

    def on_report(self, worker: WorkerProcess, report: Report) -> None:
        self._metrics.add(**report.totals)
        self._metrics.note_read(worker, report.oldest_read)
        for line in report.warnings:
            if line.once:
                warn_once(line.text)
            else:
                log.warning("%s", line.text)
        if report.answer:
            with self._lock:
                worker.is_ready = True
                self._take_answer(worker, report.answer)
                self._dispatch()

    def _take_answer(self, worker: WorkerProcess, answer: Answer) -> None:
        result = None
        if answer.result is not None:  # Even one that is not wanted is loaded, and so freed.
            result = self._arena.load(answer.result)
        submission = worker.running.pop(answer.number, None)
        if submission is None:  # It has loaded its first source.
            return
        submission.lost_at = None
        if answer.result is None:
            submission.worker_error = answer.error
            self._run_again(submission, self._thread_queue)
            return
        self._metrics.add(worker_jobs=1)
        if self._trust.accepts(submission):
            submission.succeed(result)
        else:
            submission.worker_result = result
            self._run_again(submission, self._thread_queue)

    def on_lost(self, worker: WorkerProcess, fate: str) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._workers.remove(worker)
            self._metrics.note_read(worker, None)
            if not worker.is_ready:
                self.on_failed_start(f"a new one {fate}")
                return
            self._metrics.add(replaced_workers=1)
            warn_once(f"A worker process {fate}. Another takes over its work.")
            for submission in reversed(worker.running.values()):
                if submission.lost_at is None:
                    submission.lost_at = time.monotonic()
                    self._run_again(submission, self._queue)
                else:
                    submission.fail(_lost_twice(submission, fate))
            self._dispatch()


def _lost_twice(submission: Submission, fate: str) -> DataError:
    return DataError(
        f"Two worker processes in turn were lost on the same records of {submission.files()}: the "
        f"second {fate}. Check the memory and any transform. data_worker_processes=0 runs the "
        "work in this process, where a crash shows its cause."
    )
