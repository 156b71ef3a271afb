"""What names a window, what it takes to make one, and what its reader tells the other hosts about it."""

from collections.abc import Sequence
from typing import NamedTuple

from ..config import Filters

Cursor = tuple[int, int, int, int]
"""A bundle, a window of it, the next row of that window, and the window's checksum or 0 before it is entered."""


class WindowKey(NamedTuple):
    source: int
    epoch: int
    scale: int  # about how many of the layout's windows it joins: see `joined_bundles`
    bundle: int
    window: int  # its number in the bundle

    @property
    def bundle_key(self) -> "BundleKey":
        return self[:4]


BundleKey = tuple[int, int, int, int]
PlainKey = tuple[int, int, int, int, int]
"""The fields of a `WindowKey`, which it equals. The look-ahead uses these, since they are much quicker to make."""


def joined_bundles(scale: int, bundle_windows: int) -> int:
    """A window joins `scale` windows of its bundle. If bundles are shorter than that, it joins this many of them."""
    return -(-scale // bundle_windows)


class DeliveredRows(NamedTuple):
    """How far a format 1 state had got in a window, whose rows may have been corrected since."""

    rows: int
    checksum: int


class Recipe(NamedTuple):
    """The keys that shape a source's rows, and may yet change at a resume."""

    row_length: int
    prompt_length: int = 0
    filters: Filters = ()


class Change(NamedTuple):
    """Where a source stood when its recipe changed. What these cursors had left is read as negative bundles."""

    recipe: Recipe  # the one before
    scale: int
    cursors: Sequence[Cursor]  # A negative bundle among them belongs to the change before this one.
    carried: Sequence[Cursor] = ()  # where a format 1 state had stood in their windows

    def grouping(self, scale: int, bundle_windows: int) -> tuple[int, int]:
        """How many cursors make a new bundle, and how many windows of each make a new window of this scale."""
        windows = -(-scale // self.scale)
        return joined_bundles(2 * windows, -(-bundle_windows // self.scale)), windows


def delivered_at(carried: Sequence[Cursor], bundle: int, window: int) -> DeliveredRows | None:
    return next((DeliveredRows(*cursor[2:]) for cursor in carried if cursor[:2] == (bundle, window)), None)


class WindowPlan(NamedTuple):
    """With its source's `WindowMaker`, this decides every token of a window."""

    key: WindowKey
    epoch_seed: int
    delivered: DeliveredRows | None = None
    changes: Sequence[Change] = ()  # for a negative bundle; the oldest first


class WindowSummary(NamedTuple):
    rows: int = 0
    documents: int = 0
    span: int = 0  # how much of the source it covers, in the units of the source's own span
    checksum: int = 1  # never 0
    last: int = 0  # 1 if it ends its bundle
    bad: int = 0
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    failed: int = 0  # 1 if it could not be made. Its reader knows why.
    tokens: int = 0
    host: int = 0  # its reader, which each host fills in


Summaries = dict[PlainKey, WindowSummary]
