"""What names a window, what it takes to make one, and what its reader tells the other hosts about it."""

from typing import NamedTuple


class WindowKey(NamedTuple):
    source: int
    epoch: int
    bundle: int
    window: int  # its number in the bundle

    @property
    def bundle_key(self) -> "BundleKey":
        return self.source, self.epoch, self.bundle


BundleKey = tuple[int, int, int]


class Cursor(NamedTuple):
    """Where a source stands in one bundle."""

    bundle: int
    window: int
    row: int = 0  # the next one to take
    checksum: int = 0  # the window's, or 0 before it is entered


class WindowPlan(NamedTuple):
    """With its source's `WindowMaker`, this decides every token of a window."""

    key: WindowKey
    epoch_seed: int
    delivered: Cursor | None = None  # where a format 1 state stood in it, in case its rows have been corrected since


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


Summaries = dict[WindowKey, WindowSummary]
