"""Learns which sources give the same results in a worker as on a thread."""

import weakref
from typing import Any

import numpy as np

from ..base import warn_once
from ..windows import Window, WindowMaker
from .jobs import LoadLateFields, MakeWindow
from .submission import Submission


class SourceTrust:
    """A source stays on threads if a worker fails at it, or differs, before it has once succeeded.

    A worker imports the user's modules anew, and fails if their code is not that of the trainer's
    process. The comparison guards against what that cannot see, such as a library's settings.
    """

    def __init__(self) -> None:
        # The kinds of job at which workers have succeeded.
        self._proven = weakref.WeakKeyDictionary[WindowMaker, set[type]]()
        self._on_threads = weakref.WeakSet[WindowMaker]()
        self._told: set[str] = set()

    def may_use_workers(self, maker: WindowMaker) -> bool:
        return maker not in self._on_threads

    def accepts(self, submission: Submission) -> bool:
        """Whether a worker's result may be used, and need not be made again on a thread."""
        if not self.may_use_workers(submission.maker):
            return False
        gives_rows = isinstance(submission.job, MakeWindow | LoadLateFields)
        if gives_rows and submission.maker.source.runs_user_code:
            return self._is_proven(submission)
        self._note_success(submission)
        return True

    def compare(self, submission: Submission, result: Any) -> None:
        """Learns from the result on a thread of a job that a worker has run before."""
        maker = submission.maker
        if not self.may_use_workers(maker):
            return
        if submission.worker_error is not None:
            if not self._is_proven(submission):
                self.keep_on_threads(maker, f"a worker raised {submission.worker_error}")
            return
        if submission.worker_result is None:
            return
        ours = _contents(result)
        has_other_counts = (
            isinstance(result, Window) and result.summary != submission.worker_result.summary
        )
        if has_other_counts or ours != _contents(submission.worker_result):
            self.keep_on_threads(maker, "its transforms give other results in a new process")
        elif any(ours.values()):  # An empty result proves nothing.
            self._note_success(submission)

    def keep_on_threads(self, maker: WindowMaker, reason: str) -> None:
        self._on_threads.add(maker)
        name = maker.spec.name
        if name not in self._told:
            self._told.add(name)
            warn_once(
                f"The source {name!r} stays on threads, which use fewer cores, since {reason}."
            )

    def _is_proven(self, submission: Submission) -> bool:
        return type(submission.job) in self._proven.get(submission.maker, ())

    def _note_success(self, submission: Submission) -> None:
        self._proven.setdefault(submission.maker, set()).add(type(submission.job))


def _contents(result: Window | dict[str, np.ndarray]) -> dict[str, bytes]:
    """Returns the bytes of each field of a window, or of one row's late fields."""
    if isinstance(result, Window):
        # Equal values may have different pickles, so late fields are compared once loaded.
        result = {name: rows.values for name, rows in result.rows.words.items()}
    return {name: words.tobytes() for name, words in result.items()}
