"""The jobs that wait for their turn."""

import collections
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from .submission import Submission

Queue = collections.OrderedDict[Future[Any], Submission]
"""Jobs by their futures, soonest first."""


class JobQueues:
    """Has one queue of the jobs that may run anywhere, and one of those that need a thread."""

    def __init__(self) -> None:
        self.anywhere = Queue()
        self.for_threads = Queue()

    def all(self) -> list[Submission]:
        return [*self.anywhere.values(), *self.for_threads.values()]

    def hurry(self, futures: Iterable[Future[Any]]) -> None:
        """Moves these jobs, in this order, before all others."""
        for future in reversed(list(futures)):
            for queue in (self.anywhere, self.for_threads):
                if future in queue:
                    queue.move_to_end(future, last=False)

    def abandon_all(self) -> None:
        for queue in (self.anywhere, self.for_threads):
            while queue:
                _, submission = queue.popitem()
                submission.abandon()


def put_first(submission: Submission, queue: Queue) -> None:
    """Queues a job that must run again."""
    queue[submission.future] = submission
    queue.move_to_end(submission.future, last=False)
