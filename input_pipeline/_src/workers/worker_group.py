"""A reader's worker processes: it gives them jobs, and acts on what they report.

A job that raises in a worker runs again on a thread, where its error has a traceback. A job whose
worker is lost runs again in a new one, and fails if that is lost too.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager

from ..base import DataError, HostMetrics, describe, log, warn_once
from ..config import StorageSettings
from ..windows import WindowMaker
from . import placement
from .arena import Arena
from .growth import Growth
from .jobs import Job, JobRunner
from .memory import MemoryBudget
from .messages import Answer, CloseBundles, Report, Request
from .process import WorkerProcess
from .queues import JobQueues, put_first
from .sharing import Shared, Sharer
from .submission import Submission
from .supervisor import Supervisor
from .trust import SourceTrust

_PATIENCE_SHARE = 0.8  # of the stall timeout, so that a worker is replaced before the run fails


class WorkerGroup:
    """The pool calls it with the lock held. The supervisor calls the methods named `on_...`.

    Args:
      runner: Runs the jobs that stay on the reader's threads.
      lock: The pool's.
      dispatch: Has the pool start waiting jobs, once a worker has room or has given some back.
    """

    def __init__(
        self,
        *,
        settings: StorageSettings,
        arena: Arena,
        growth: Growth,
        memory: MemoryBudget,
        trust: SourceTrust,
        queues: JobQueues,
        runner: JobRunner,
        lock: AbstractContextManager,
        dispatch: Callable[[], None],
    ) -> None:
        self.metrics = HostMetrics()  # until a job brings those of the host
        self._arena = arena
        self._growth = growth
        self._memory = memory
        self._trust = trust
        self._queues = queues
        self._runner = runner
        self._lock = lock
        self._dispatch = dispatch
        self._patience_s = _PATIENCE_SHARE * settings.stall_timeout_s
        self._sharer = Sharer(arena, settings)
        self._supervisor: Supervisor | None = None
        self._workers: list[WorkerProcess] = []
        self._request_numbers = itertools.count()
        self._last_shared: WindowMaker | None = None  # the source that new workers load first

    @property
    def has_started(self) -> bool:
        return self._supervisor is not None

    def ready(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.is_ready]

    def running(self) -> list[Submission]:
        return [each for worker in self._workers for each in worker.running.values()]

    def buffered_bytes(self) -> int:
        return sum(worker.buffered_bytes for worker in list(self._workers))

    def pids(self) -> list[int]:
        return [worker.pid for worker in list(self._workers)]

    def start_for(self, submissions: Iterable[Submission]) -> None:
        """Has workers started, if one of these jobs has a source that they can load."""
        if any(self.share(submission.maker) for submission in submissions):
            self._supervisor = Supervisor(self, self._arena, self._patience_s)

    def share(self, maker: WindowMaker) -> Shared | None:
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

    def take_jobs(self) -> None:
        """Gives waiting jobs to the workers that have room."""
        queue = self._queues.anywhere
        ready = self.ready()
        with_room = [worker for worker in ready if placement.has_room(worker, self._growth.wanted)]
        if not with_room:
            return
        for submission in list(queue.values()):
            if submission.future.cancelled():
                queue.pop(submission.future).abandon()
                continue
            shared = self.share(submission.maker)
            if shared is None:
                self._queues.for_threads[submission.future] = queue.pop(submission.future)
                continue
            worker = placement.choose_worker(submission, ready, with_room)
            if worker is None:
                continue
            del queue[submission.future]
            self._start_job(worker, submission, shared)
            if not placement.has_room(worker, self._growth.wanted):
                with_room.remove(worker)
            if not with_room:
                return

    def close_bundles(self, bundle_ids: Collection[int]) -> None:
        for worker in self._workers:
            own = [each for each in bundle_ids if each in worker.open_keys]
            if own:
                worker.open_keys.difference_update(own)
                worker.send(CloseBundles(own))

    def close(self) -> None:
        """Ends the workers. The lock must not be held, since the supervisor may wait for it."""
        with self._lock:
            for worker in self._workers:
                while worker.running:
                    _, submission = worker.running.popitem()
                    submission.abandon()
            self._workers = []
            self._last_shared = None
        if self._supervisor:
            self._supervisor.stop()

    def _start_job(self, worker: WorkerProcess, submission: Submission, shared: Shared) -> None:
        if not worker.running:
            worker.progressed_at = time.monotonic()
        worker.open_keys |= {submission.bundle_id, placement.home_key(submission)} - {None}
        if submission.bundle_id is not None:
            self._runner.release_bundle(submission.bundle_id)
        worker.running[self._request(worker, shared, submission.job)] = submission

    def _request(self, worker: WorkerProcess, shared: Shared, job: Job | None) -> int:
        """Sends a request, and returns its number."""
        number = next(self._request_numbers)
        in_other_workers = self.buffered_bytes() - worker.buffered_bytes
        limit = self._memory.buffer_limit - self._runner.buffers.held() - in_other_workers
        worker.send(Request(number, shared, job, limit, self._memory.is_strict))
        return number

    # For the supervisor.

    def missing_workers(self) -> int:
        return self._growth.wanted - len(self._workers)

    def on_started(self, worker: WorkerProcess) -> None:
        with self._lock:
            if self._last_shared:  # It is None once the group has been closed.
                self._workers.append(worker)
                self._request(worker, self._sharer.share(self._last_shared), job=None)

    def on_failed_start(self, reason: str) -> None:
        with self._lock:
            self._growth.stop_at(len(self._workers))
            warn_once(
                "Some worker processes could not start, so fewer or threads do their work: "
                f"{reason}."
            )
            queue = self._queues.anywhere
            for submission in list(queue.values()):
                if submission.lost_at is not None:
                    error = _lost_twice(submission, f"could not start ({reason})")
                    queue.pop(submission.future).fail(error)
            self._dispatch()

    def on_report(self, worker: WorkerProcess, report: Report) -> None:
        self.metrics.add(**report.totals)
        self.metrics.note_read(worker, report.oldest_read)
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

    def on_lost(self, worker: WorkerProcess, fate: str) -> None:
        with self._lock:
            if worker not in self._workers:  # The group has been closed.
                return
            self._workers.remove(worker)
            self.metrics.note_read(worker, None)
            if not worker.is_ready:
                self.on_failed_start(f"a new one {fate}")
                return
            self.metrics.add(replaced_workers=1)
            warn_once(f"A worker process {fate}. Another takes over its work.")
            for submission in reversed(worker.running.values()):
                if submission.lost_at is None:
                    submission.lost_at = time.monotonic()
                    put_first(submission, self._queues.anywhere)
                else:
                    submission.fail(_lost_twice(submission, fate))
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
            put_first(submission, self._queues.for_threads)
            return
        self.metrics.add(worker_jobs=1)
        if self._trust.accepts(submission):
            submission.succeed(result)
        else:
            submission.worker_result = result
            put_first(submission, self._queues.for_threads)


def _lost_twice(submission: Submission, fate: str) -> DataError:
    return DataError(
        f"Two worker processes in turn were lost on the same records of {submission.files()}: the "
        f"second {fate}. Check the memory and any transform. data_worker_processes=0 runs the "
        "work in this process, where a crash shows its cause."
    )
