"""Where a source stands in each of its open bundles. A pod has thousands open, so they are the rows of one array."""

from collections.abc import Collection, Sequence

import numpy as np

from ..windows import Cursor, WindowSummary

BUNDLE, WINDOW, ROW, CHECKSUM, ROWS, LAST, HOST, DENSITY = range(8)
"""The columns of a table: a `Cursor`, then notes from its window's summary. `ROWS` is -1 until they are made."""
_NO_NOTES = (-1, 0, 0, 0)


class Cursors:
    """It is never changed, so that positions can share it."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @classmethod
    def of(cls, cursors: Sequence[Cursor] = ()) -> "Cursors":
        return cls(
            np.array([(*cursor, *_NO_NOTES) for cursor in cursors], np.int64).reshape(
                -1, DENSITY + 1
            )
        )

    def __len__(self) -> int:
        return len(self.table)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cursors) and self.tolist() == other.tolist()

    def tolist(self) -> list[Cursor]:
        return list(zip(*self.table[:, :ROWS].T.tolist(), strict=True))

    def opened(self, bundles: range) -> "Cursors":
        return Cursors(
            np.concatenate(
                [self.table, Cursors.of([(bundle, 0, 0, 0) for bundle in bundles]).table]
            )
        )

    def noted(self, lanes: np.ndarray, summaries: Sequence[WindowSummary]) -> "Cursors":
        table = self.table.copy()
        table[lanes, CHECKSUM:] = [
            (
                each.checksum,
                each.rows,
                each.last,
                each.host,
                (max(each.documents, 1) << 20) // max(each.rows, 1),
            )
            for each in summaries
        ]
        return Cursors(table)

    def rewound(self, lane: int) -> "Cursors":
        table = self.table.copy()
        table[lane, ROW] = 0
        return Cursors(table)

    def without_notes(self, windows: Collection[tuple[int, int]] | None = None) -> "Cursors":
        """For windows whose summaries are forgotten: these, each as its bundle and number, or else all."""
        table = self.table.copy()
        for lane in range(len(table)) if windows is None else self._lanes_of(windows):
            table[lane, ROWS:] = _NO_NOTES
        return Cursors(table)

    def _lanes_of(self, windows: Collection[tuple[int, int]]) -> list[int]:
        near = np.flatnonzero(
            np.isin(self.table[:, BUNDLE], [bundle for bundle, _ in windows])
        ).tolist()
        return [lane for lane in near if tuple(self.table[lane, :ROW].tolist()) in windows]

    def moved(self, sizes: np.ndarray, ended: np.ndarray, lanes: int, turn: int) -> "Cursors":
        """The first lanes go on by `sizes`, and those `ended` to their next window, or close if there is none.

        Then the first `turn` of the `lanes` in use go behind the others, which are next to get a spare row.
        """
        table = self.table.copy()
        table[: len(sizes), ROW] += sizes
        closed = False
        for lane in ended.tolist():
            if table[lane, LAST]:
                table[lane, WINDOW], closed = -1, True
            else:
                table[lane, WINDOW:] = table[lane, WINDOW] + 1, 0, 0, *_NO_NOTES
        if turn:
            table = np.concatenate([table[turn:lanes], table[:turn], table[lanes:]])
        return Cursors(table[table[:, WINDOW] >= 0] if closed else table)
