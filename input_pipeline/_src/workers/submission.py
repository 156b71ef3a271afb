"""A job as the reader keeps track of it, from its submission to its result."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ..base import redact
from ..windows import WindowMaker
from .jobs import FindUndelivered, Job, LoadLateFields, MakeWindow

_MOST_NAMED_FILES = 12


@dataclass(eq=False)
class Submission:
    """A job, the source that it is for, and what has happened to it so far."""

    maker: WindowMaker
    job: Job
    future: Future[Any] = field(default_factory=Future)
    lost_at: float | None = None  # when a worker that had it was lost
    worker_error: str | None = None  # what it raised in a worker
    worker_result: Any = None  # what a worker made, if that is to be checked

    @property
    def bundle_id(self) -> int | None:
        if isinstance(self.job, MakeWindow):
            return self.job.bundle_id
        return None

    def succeed(self, result: object) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)

    def abandon(self) -> None:
        """Cancels it, and wakes whoever waits for it."""
        self.future.cancel()
        self.future.set_running_or_notify_cancel()

    def files(self) -> str:
        """Names the files that it reads, for a message."""
        layout = self.maker.layout
        match self.job:
            case MakeWindow(plan=plan) | FindUndelivered(plan=plan):
                bundles = plan.reading(self.maker).bundles
                slices = (each for b in bundles for each in layout.slices_of(b, plan.epoch_seed))
                indices = list(dict.fromkeys(each.file for each in slices))
            case LoadLateFields(row=row):
                indices = [row.file]
            case _:
                indices = [0]
        paths = [layout.listing.files[index].path for index in indices[:_MOST_NAMED_FILES]]
        return redact(", ".join(paths))
