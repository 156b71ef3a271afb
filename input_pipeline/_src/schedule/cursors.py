"""Where a source stands in each of its open bundles.

A pod has thousands of bundles open, so their cursors are the lines of one table of integers, and a
step moves them all with a few array operations.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ..windows import Cursor, Place, WindowSummary

# The table's first columns are a `Cursor`, which is what a state saves.
BUNDLE = 0
WINDOW = 1
NEXT_ROW = 2
CHECKSUM = 3  # 0 until the window is entered
# The others are cached from the window's summary, which spares a look-up at every step.
HAS_SUMMARY = 4  # 1 once they are cached. They are all 0 until then.
ROWS = 5
IS_LAST = 6  # 1 if the window ends its bundle
HOST = 7
DENSITY = 8  # the documents in `DENSITY_ROWS` such rows
_COLUMNS = 9

PLACE = slice(BUNDLE, WINDOW + 1)
_CURSOR = slice(BUNDLE, CHECKSUM + 1)
_CACHED = slice(HAS_SUMMARY, _COLUMNS)

DENSITY_ROWS = 1 << 20


class Cursors:
    """A source's cursors, in the order in which they give rows.

    The table is never changed, so that positions can share it. Each method returns a new one.
    """

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @classmethod
    def of(cls, cursors: Sequence[Cursor] = ()) -> "Cursors":
        """Makes a table that has no cached summaries yet."""
        table = np.zeros((len(cursors), _COLUMNS), np.int64)
        if cursors:
            table[:, _CURSOR] = cursors
        return cls(table)

    def __len__(self) -> int:
        return len(self.table)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cursors) and self.tolist() == other.tolist()

    def tolist(self) -> list[Cursor]:
        """Returns the cursors without their cached summaries."""
        columns = self.table[:, _CURSOR].T.tolist()
        return list(zip(*columns, strict=True))

    def opened(self, bundles: range) -> "Cursors":
        """Adds a cursor at the start of each of these bundles."""
        added = np.zeros((len(bundles), _COLUMNS), np.int64)
        added[:, BUNDLE] = bundles
        return Cursors(np.concatenate([self.table, added]))

    def with_summaries(self, indices: np.ndarray, summaries: Sequence[WindowSummary]) -> "Cursors":
        """Gives some cursors the checksums and the summaries of their windows."""
        lines = []
        for summary in summaries:
            density = max(summary.documents, 1) * DENSITY_ROWS // max(summary.rows, 1)
            lines.append((summary.checksum, 1, summary.rows, summary.last, summary.host, density))
        table = self.table.copy()
        table[indices, CHECKSUM:] = lines
        return Cursors(table)

    def rewound(self, index: int) -> "Cursors":
        """Takes one cursor back to the start of its window."""
        table = self.table.copy()
        table[index, NEXT_ROW] = 0
        return Cursors(table)

    def without_cached_summaries(self, places: Collection[Place] | None = None) -> "Cursors":
        """Erases what is cached of these windows, or of all, once they are forgotten."""
        table = self.table.copy()
        if places is None:
            table[:, _CACHED] = 0
            return Cursors(table)
        bundles = [bundle for bundle, _ in places]
        for index in np.flatnonzero(np.isin(table[:, BUNDLE], bundles)).tolist():
            if tuple(table[index, PLACE].tolist()) in places:
                table[index, _CACHED] = 0
        return Cursors(table)

    def moved(self, sizes: np.ndarray, ended: np.ndarray, active: int, rotation: int) -> "Cursors":
        """Moves the cursors past the rows that a round has taken.

        Args:
            sizes: The rows taken from each of the first cursors.
            ended: The indices of those that have reached the end of their window. Each goes on to
                its bundle's next window, or is removed if there is none.
            active: How many of the first cursors give rows. The others wait.
            rotation: How many of the first have had a spare row. They go behind the other active
                ones: with 3 active and a rotation of 1, `a b c d` becomes `b c a d`.
        """
        table = self.table.copy()
        table[: len(sizes), NEXT_ROW] += sizes
        closed = []
        for index in ended.tolist():
            if table[index, IS_LAST]:
                closed.append(index)
            else:
                table[index, WINDOW] += 1
                table[index, NEXT_ROW:] = 0

        table = _rotated(table, active, rotation)
        if closed:
            is_open = np.ones(len(table), bool)
            is_open[closed] = False
            table = table[_rotated(is_open, active, rotation)]
        return Cursors(table)


def _rotated(lines: np.ndarray, active: int, rotation: int) -> np.ndarray:
    """Puts the first `rotation` lines behind the rest of the first `active`."""
    if not rotation:
        return lines
    return np.concatenate([lines[rotation:active], lines[:rotation], lines[active:]])
