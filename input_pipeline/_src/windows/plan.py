"""What names a window, and what its reader tells the other hosts about it."""

from typing import NamedTuple

from ..config import Filters, LengthLimits

# The schedule makes thousands of these a step, and plain tuples are several times quicker to make
# than named ones.
Cursor = tuple[int, int, int, int]
"""A bundle, a window of it, that window's next row, and its checksum or 0 until it is entered."""
Place = tuple[int, int]
"""A bundle, and the number of a window in it."""
BundleKey = tuple[int, int, int, int]
"""The first four fields of a `WindowKey`."""
PlainKey = tuple[int, int, int, int, int]
"""The fields of a `WindowKey`, which it equals."""


class WindowKey(NamedTuple):
    """Names one window of a run."""

    source: int  # its index in the mixture
    epoch: int
    join_factor: int  # about how many of the layout's windows are packed together into it
    bundle: int  # Remainders are numbered from -1 down, so that they come before bundle 0.
    window: int  # its number in the bundle

    @property
    def bundle_key(self) -> BundleKey:
        return self[:4]

    @property
    def is_remainder(self) -> bool:
        """Whether it is made of what was left when the source's recipe changed."""
        return self.bundle < 0

    @property
    def is_joined(self) -> bool:
        """Whether it is anything but exactly one of the layout's windows."""
        return self.join_factor > 1 or self.is_remainder


def joined_bundles(join_factor: int, bundle_windows: int) -> int:
    """Returns how many of the layout's bundles it takes to join `join_factor` windows.

    >>> joined_bundles(join_factor=6, bundle_windows=4)
    2
    """
    return -(-join_factor // bundle_windows)


class Recipe(NamedTuple):
    """The keys that shape a source's rows, and may yet change at a resume."""

    row_length: int
    prompt_length: int
    filters: Filters
    long_records: str
    lengths: LengthLimits = LengthLimits()


class WindowSummary(NamedTuple):
    """All that the schedule needs to know of a window. Every host gets it."""

    rows: int = 0
    documents: int = 0
    span: int = 0  # how much of the source it covers, in the unit of `Layout.span`
    checksum: int = 1  # never 0
    last: int = 0  # 1 if it ends its bundle
    bad: int = 0  # This and the next three count records that gave no document.
    empty: int = 0
    filtered: int = 0
    without_loss: int = 0
    extra_rows: int = 0  # without packing: the rows beyond one for each record
    too_long: int = 0  # documents that are longer than a row
    dropped: int = 0  # documents, for their length
    dropped_tokens: int = 0
    failed: int = 0  # 1 if it could not be made. Its reader knows why.
    tokens: int = 0
    host: int = 0  # its reader, which each host fills in


Summaries = dict[PlainKey, WindowSummary]
