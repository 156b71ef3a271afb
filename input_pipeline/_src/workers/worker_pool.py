"""Decides whether a job runs on a thread or in a worker process, and starts, replaces and ends the workers."""

import collections
import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections.abc import Iterator

from ..base import DataError, describe, redact, threads, usable_cores, usable_memory, warn_once
from ..windows import EncodedWindow, Job, Window, WindowMaker
from .worker import Packer, Parcel, Worker, WorkerLost, WorkerRaised

WORKER_BYTES = 400 * 10**6  # about the most that one takes, with a large tokenizer
_FEW_CORES = 4
_TRIAL_S = 1.0  # Starting a worker costs about as much, so less work than this is not worth one.
_BUSY_SHARE = 0.8
_LARGEST_JOB = 64 << 20  # bytes; a larger one is not worth two more copies
_LEAST_START_S = 120
_LARGE_SOURCE = 8 << 20  # bytes; this much takes longer than workers take to start


def most_workers(processes: int | None, cores: int) -> int:
    """What `auto` may grow to: the cores, less two for the trainer where there are many, in half of the memory."""
    if processes is not None:
        return processes
    wanted = 0 if cores == 1 else cores if cores <= _FEW_CORES else max(_FEW_CORES, cores - 2)
    return min(wanted, usable_memory() // 2 // WORKER_BYTES)


class _Trial:
    """Watches the threads at work, to learn whether workers would do better."""

    def __init__(self) -> None:
        self._lock, self.is_over, self.favours_workers = threading.Lock(), False, False
        self._restart()

    def _restart(self) -> None:
        self._start, self._start_cpu, self._busy_s = time.perf_counter(), time.process_time(), 0.0

    def note(self, seconds: float) -> None:
        """With many cores, workers always spare the trainer the GIL. With few, they help if the GIL leaves one idle."""
        with self._lock:
            self._busy_s += seconds
            if self._busy_s < _TRIAL_S * min(threads.CORES, 2):
                return
            elapsed, cpu = time.perf_counter() - self._start, time.process_time() - self._start_cpu
            offered = min(self._busy_s, threads.CORES * elapsed)
            self.favours_workers |= threads.CORES > _FEW_CORES or cpu < _BUSY_SHARE * offered
            self.is_over = True
            self._restart()


class WorkerPool:
    """`processes` is None for `auto`. Training and evaluation share one pool, and each holds it until it closes."""

    def __init__(self, processes: int | None, stall_timeout_s: float) -> None:
        self.limit, self._is_auto = most_workers(processes, usable_cores()), processes is None
        self._timeout_s = (
            0.8 * stall_timeout_s
        )  # A worker that hangs is replaced before the run gives up on it.
        self._changed = threading.Condition()
        self._all, self._idle, self._starting, self._holders = list[Worker](), list[Worker](), 0, 0
        # Jobs wait here and not in the threads' queue, so that a worker can take them.
        self._on_threads, self._waiting = 0, collections.deque[object]()
        self._packer, self._trial = Packer(), _Trial()
        self._parcels = weakref.WeakKeyDictionary[
            object, Parcel | None
        ]()  # by encoder; None if it stays on threads
        self._checked = weakref.WeakSet[object]()
        self._starter = threads.Pool("start", max(self.limit, 1), awaited_at_exit=False)
        self._end_workers = weakref.finalize(self, _end, self._all)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._stop()

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._all]

    def run(
        self, maker: WindowMaker, job: Job, is_wanted: threading.Event
    ) -> EncodedWindow | Window:
        """Waits on this thread, while one of the few that match the cores computes, or a worker."""
        lost = None
        while worker := self._take(maker, job, must=lost is not None):
            try:
                if not is_wanted.is_set():
                    raise concurrent.futures.CancelledError
                return self._in_worker(worker, maker, job, is_wanted)
            except WorkerLost as error:
                self._discard(worker)
                if not self.limit:
                    raise concurrent.futures.CancelledError from None
                if lost:
                    raise DataError(_lost_twice(maker, job, error)) from None
                lost = error
                maker.metrics.add(replaced_workers=1)
                warn_once(f"A worker process {error}. Another takes over its work.")
            finally:
                self._give_back(worker)
        try:
            return self._on_thread(maker, job, is_wanted)
        finally:
            with self._changed:
                self._on_threads -= 1
                self._changed.notify_all()

    def _on_thread(
        self, maker: WindowMaker, job: Job, is_wanted: threading.Event
    ) -> EncodedWindow | Window:
        def compute() -> EncodedWindow | Window:
            if not is_wanted.is_set():
                raise concurrent.futures.CancelledError
            start, made = time.perf_counter(), maker.run(job)
            self._trial.note(time.perf_counter() - start)
            return made

        return maker.files.options.storage.pools.compute.submit(compute).result()

    def _in_worker(
        self, worker: Worker, maker: WindowMaker, job: Job, is_wanted: threading.Event
    ) -> EncodedWindow | Window:
        try:
            if (parcel := self._parcels[maker.encoder]) is None:
                return self._on_thread(maker, job, is_wanted)
            made = worker.run(parcel, job, maker.metrics)
        except WorkerRaised as error:
            made = self._on_thread(
                maker, job, is_wanted
            )  # If the data is at fault, this raises with the real cause.
            self._keep_on_threads(maker, f"a worker raised {error}")
            return made
        runs_user_code = (
            maker.spec.transforms
            or maker.spec.has_user_task
            or maker.task.inputs.settings.formatter_path
        )
        if runs_user_code and maker.encoder not in self._checked:
            # A module that the program has changed since its import is another module in a worker.
            expected = self._on_thread(maker, job, is_wanted)
            if _checksum(maker, made) != _checksum(maker, expected):
                self._keep_on_threads(maker, "its transforms give other results in a new process")
            elif len(made.origins):
                self._checked.add(maker.encoder)
            return expected
        return made

    def _take(self, maker: WindowMaker, job: Job, must: bool) -> Worker | None:
        """An idle worker, or None for a thread. A job that has cost a worker its life `must` not reach a thread."""
        is_fit = (
            not maker.task.inputs.file_class.ids_only and job.fetched.records.nbytes <= _LARGEST_JOB
        )
        is_fit &= maker.task.runs_in_workers
        is_large, inputs = (
            is_fit and maker.files.layout.data_bytes > _LARGE_SOURCE,
            maker.task.inputs,
        )
        is_heavy = is_large and maker.task.holds_the_gil
        is_faster_alone = (
            is_large
            and not is_heavy
            and inputs.tokenizes
            and inputs.tokenizer.is_faster_in_a_worker
        )
        # On few cores, workers that start would take them from the first batch.
        is_faster_alone &= threads.CORES > _FEW_CORES or self._trial.is_over
        with self._changed, self._in_turn() if is_fit else contextlib.nullcontext():
            while is_fit and self.limit:
                room = threads.CORES
                if is_heavy or is_faster_alone or not self._is_auto or self._trial.favours_workers:
                    if not (parcel := self._parcel_of(maker)):
                        break
                    if self._idle:
                        return self._idle.pop()
                    if not self._starting:
                        self._grow(parcel, maker)
                    # Threads serve while the workers start.
                    serves = (
                        not must
                        and self._starting
                        and len(self._all) - self._starting < threads.CORES - 1
                    )
                    room = 0 if not serves else 1 if is_heavy else room
                if self._on_threads < room:
                    break
                if self.limit:
                    self._changed.wait()
            self._on_threads += 1
        return None

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Waits for the jobs that came before, since a step needs those sooner."""
        self._waiting.append(ticket := object())
        self._changed.wait_for(lambda: self._waiting[0] is ticket)
        try:
            yield
        finally:
            self._waiting.popleft()
            self._changed.notify_all()

    def _give_back(self, worker: Worker) -> None:
        with self._changed:
            if worker in self._all:
                self._idle.append(worker)
            self._changed.notify_all()

    def _discard(self, worker: Worker) -> None:
        worker.close()
        with self._changed:
            if worker in self._all:
                self._all.remove(worker)
            self._changed.notify_all()

    def _grow(self, parcel: Parcel, maker: WindowMaker) -> None:
        """`auto` doubles the workers for as long as jobs find them all busy."""
        running = len(self._all)
        for _ in range(
            min(self.limit, max(2, 2 * running) if self._is_auto else self.limit) - running
        ):
            try:
                worker = Worker()
            except OSError as error:
                self._give_up(describe(error))
                return
            self._all.append(worker)
            self._starting += 1
            self._starter.submit(self._start, worker, parcel, maker)

    def _start(self, worker: Worker, parcel: Parcel, maker: WindowMaker) -> None:
        try:
            worker.set_timeout(max(self._timeout_s, _LEAST_START_S))
            worker.run(parcel, None, maker.metrics)
        except WorkerRaised as error:
            self._keep_on_threads(maker, f"a worker raised {error}")
        except (WorkerLost, OSError) as error:
            self._discard(worker)
            self._give_up(f"a new one {error}")
        with self._changed:
            self._starting -= 1
            if worker in self._all:
                worker.set_timeout(self._timeout_s)
                self._idle.append(worker)
            self._changed.notify_all()

    def _give_up(self, reason: str) -> None:
        """Starts no more workers."""
        with self._changed:
            if self.limit:
                self.limit = len(self._all)
                warn_once(
                    f"Some worker processes could not start, so fewer or threads do their work: {reason}."
                )

    def _parcel_of(self, maker: WindowMaker) -> Parcel | None:
        if maker.encoder not in self._parcels:
            try:
                self._parcels[maker.encoder] = self._packer.parcel_of(maker.encoder)
            except Exception as error:
                self._keep_on_threads(maker, f"it cannot be pickled ({describe(error)})")
        return self._parcels[maker.encoder]

    def _keep_on_threads(self, maker: WindowMaker, reason: str) -> None:
        with self._changed:
            if self._parcels.get(maker.encoder, True):
                warn_once(
                    f"The source {maker.spec.name!r} stays on threads, which use fewer cores, since {reason}."
                )
            self._parcels[maker.encoder] = None
            self._changed.notify_all()

    def _stop(self) -> None:
        with self._changed:
            self.limit = 0
            self._idle.clear()
            self._end_workers()
            self._changed.notify_all()


def _end(workers: list[Worker]) -> None:
    while workers:
        workers.pop().close()


def _checksum(maker: WindowMaker, made: EncodedWindow | Window) -> tuple[int, ...]:
    return (made if isinstance(made, Window) else maker.pack(made, None)).summary


def _lost_twice(maker: WindowMaker, job: Job, error: WorkerLost) -> str:
    numbers = dict.fromkeys(job.fetched.records.origins[:, 0].tolist())
    paths = ", ".join(maker.files.listing.files[number].path for number in list(numbers)[:12])
    return redact(
        f"Two worker processes in turn were lost on the same records of {paths}: the second {error}. Check the memory "
        "and any transform. data_worker_processes=0 runs the work in this process, where a crash shows its cause."
    )
