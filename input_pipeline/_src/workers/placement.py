"""Chooses the worker for a job, so that each file is opened in few processes."""

from collections.abc import Hashable, Sequence

from .jobs import WAITING_THREADS
from .process import WorkerProcess
from .submission import Submission

_LEAST_JOBS = 3  # for each worker, so that it has work while the reader is slow to hand out more
_LEAST_WAITING_JOBS = 3  # more for each, if its jobs wait for storage
# Each of the workers that share a sequential bundle inflates all of it. With more of them, that
# would be most of their work.
_MOST_SHARERS = 8


def has_room(worker: WorkerProcess, workers: int) -> bool:
    """Whether it may take another job. One that runs a job for the second time runs it alone."""
    room = _LEAST_JOBS
    is_slow = any(each.maker.files.is_slow for each in worker.running.values())
    if is_slow or worker.oldest_read:  # The second is for a disk that is busy.
        room += max(_LEAST_WAITING_JOBS, WAITING_THREADS // workers)
    if len(worker.running) >= room:
        return False
    return all(each.lost_at is None for each in worker.running.values())


def home_key(submission: Submission) -> Hashable:
    """Returns what a worker has open once it has run this job, and another would have to open."""
    if _is_costly_to_open(submission):
        return submission.maker.spec.name
    return submission.bundle_id


def choose_worker(
    submission: Submission, workers: Sequence[WorkerProcess], with_room: Sequence[WorkerProcess]
) -> WorkerProcess | None:
    """Returns one of the workers `with_room`, or None if the job had better wait."""
    if submission.lost_at is not None:
        # If a new worker is lost too while it has only this job, the job is to blame.
        new = (each for each in with_room if each.started_at >= submission.lost_at)
        return next((each for each in new if not each.running), None)

    key = home_key(submission)
    if key is None:
        return min(with_room, key=lambda each: len(each.running))
    homes = [each for each in workers if key in each.open_keys]
    most_homes = _most_homes(submission, len(workers))
    if len(homes) >= most_homes:
        with_room = [each for each in homes if each in with_room]
    elif not homes and most_homes < len(workers):
        # It will stay where it begins, so such bundles must be spread evenly.
        fewest = min(len(each.open_keys) for each in workers)
        with_room = [each for each in with_room if len(each.open_keys) == fewest]

    def cost(worker: WorkerProcess) -> int:
        """Opening the files counts as one more job."""
        if worker in homes:
            return len(worker.running)
        return len(worker.running) + 1

    return min(with_room, key=cost, default=None)


def _most_homes(submission: Submission, workers: int) -> int:
    layout = submission.maker.layout
    if _is_costly_to_open(submission):
        return min(workers, _MOST_SHARERS)
    if layout.sequential:
        return max(1, min(workers // layout.bundles, _MOST_SHARERS))
    return workers


def _is_costly_to_open(submission: Submission) -> bool:
    """Whether each process must build an index of the whole source, or hold a copy of it."""
    return submission.maker.files.file_class.is_virtual
