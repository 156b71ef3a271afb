"""What the schedule decides for one batch: which row of which window goes where."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..windows import PlainKey, WindowKey
from .cursors import HOST, NEXT_ROW, PLACE
from .draw import Round


class Takes(NamedTuple):
    """Runs of consecutive rows, each of one window. Every array has an entry for each run."""

    keys: np.ndarray  # the fields of a `WindowKey`
    firsts: np.ndarray  # the first row in the window
    sizes: np.ndarray  # may be 0
    hosts: np.ndarray  # that hold the windows

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Takes":
        """Lists the runs of some rounds, in order."""
        if not rounds:
            nothing = np.empty(0, np.int64)
            no_keys = np.empty((0, len(WindowKey._fields)), np.int64)
            return cls(keys=no_keys, firsts=nothing, sizes=nothing, hosts=nothing)
        cursors = np.concatenate([each.cursors for each in rounds])
        # A key's first fields are the same for a whole round, and the others are in the cursor.
        shared = np.array([(each.source, each.epoch, each.join_factor) for each in rounds])
        runs = [len(each.sizes) for each in rounds]
        return cls(
            keys=np.hstack([shared.repeat(runs, axis=0), cursors[:, PLACE]]),
            firsts=cursors[:, NEXT_ROW],
            sizes=np.concatenate([each.sizes for each in rounds]),
            hosts=cursors[:, HOST],
        )


class StepPlan(NamedTuple):
    """The rows of one batch, and their places in it.

    If the takes are rows 4 and 5 of one window and row 0 of another, the destinations `[2, 0, 1]`
    give a batch of row 5, the other's row 0, and row 4.
    """

    takes: Takes
    destinations: np.ndarray  # where in the batch each taken row goes; empty at the end of the data
    source_rows: list[int]
    finished: list[WindowKey]  # windows that are not needed again
    # Rows that an older revision delivered, of windows that start again with this step.
    repeated: int = 0

    @property
    def is_end(self) -> bool:
        """Whether the data has ended, so that there is no batch."""
        return not len(self.destinations)

    def taken(
        self, chosen: np.ndarray | slice = slice(None)
    ) -> Iterator[tuple[PlainKey, int, int]]:
        """Yields `(key, first row, end row)` for each of the chosen takes that has rows."""
        keys = self.takes.keys[chosen].tolist()
        firsts = self.takes.firsts[chosen].tolist()
        sizes = self.takes.sizes[chosen].tolist()
        for key, first, size in zip(keys, firsts, sizes, strict=True):
            if size:
                yield tuple(key), first, first + size
