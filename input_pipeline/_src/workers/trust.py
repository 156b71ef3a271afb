"""Learns which sources give the same windows in a worker as on a thread."""

import weakref

from ..base import warn_once
from ..windows import WindowMaker


class SourceTrust:
    """A source stays on threads if a worker fails at it or differs before it has once succeeded.

    A worker imports the user's modules anew. So it lacks whatever the program has changed in them
    since, and the file systems that the program has registered.
    """

    def __init__(self) -> None:
        self._proven = weakref.WeakSet[WindowMaker]()
        self._on_threads = weakref.WeakSet[WindowMaker]()
        self._told: set[str] = set()

    def may_use_workers(self, maker: WindowMaker) -> bool:
        return maker not in self._on_threads

    def must_compare(self, maker: WindowMaker) -> bool:
        """Whether a window that a worker has made must be made again on a thread."""
        return maker.source.runs_user_code and maker not in self._proven

    def note_success(self, maker: WindowMaker) -> None:
        self._proven.add(maker)

    def note_failure(self, maker: WindowMaker, error: str) -> None:
        """Notes that a job raised in a worker, and then succeeded on a thread."""
        if maker not in self._proven:
            self.keep_on_threads(maker, f"a worker raised {error}")

    def keep_on_threads(self, maker: WindowMaker, reason: str) -> None:
        self._on_threads.add(maker)
        self._proven.discard(maker)
        name = maker.spec.name
        if name not in self._told:
            self._told.add(name)
            warn_once(
                f"The source {name!r} stays on threads, which use fewer cores, since {reason}."
            )
