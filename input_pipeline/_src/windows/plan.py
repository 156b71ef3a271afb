"""What names a window, and what its reader tells the other hosts about it."""

from typing import NamedTuple

from ..config import Filters

Cursor = tuple[int, int, int, int]
"""A bundle, a window of it, the next row of that window, and the window's checksum or 0 before it is entered."""
Place = tuple[int, int]
"""A bundle, and the number of a window in it."""


class WindowKey(NamedTuple):
    source: int
    epoch: int
    join_factor: int  # about how many of the layout's windows it joins: see `joined_bundles`
    bundle: int
    window: int  # its number in the bundle

    @property
    def bundle_key(self) -> "BundleKey":
        return self[:4]


BundleKey = tuple[int, int, int, int]
PlainKey = tuple[int, int, int, int, int]
"""The fields of a `WindowKey`, which it equals. The look-ahead uses these, since they are much quicker to make."""


def joined_bundles(join_factor: int, bundle_windows: int) -> int:
    """A window joins `scale` windows of its bundle. If bundles are shorter than that, it joins this many of them."""
    return -(-join_factor // bundle_windows)


class Recipe(NamedTuple):
    """The keys that shape a source's rows, and may yet change at a resume."""

    row_length: int
    prompt_length: int
    filters: Filters
    long_records: str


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
    extra_rows: int = 0  # without packing: the rows beyond one for each record
    too_long: int = 0  # documents that are longer than a row
    dropped: int = 0  # documents, for their length
    dropped_tokens: int = 0
    failed: int = 0  # 1 if it could not be made. Its reader knows why.
    tokens: int = 0
    host: int = 0  # its reader, which each host fills in


Summaries = dict[PlainKey, WindowSummary]
