"""Cuts a source into windows, and makes each window's rows: fetch, decode, tokenize and pack."""

from .budget import MemoryBudget
from .bundles import Bundle, Fetched
from .encoder import EncodedWindow, Job, Window, WindowEncoder, transformed
from .files import SourceFiles
from .fractions import check_fraction
from .maker import WindowMaker, wanted_columns
from .plan import (
    BundleKey,
    Cursor,
    Place,
    PlainKey,
    Recipe,
    Summaries,
    WindowKey,
    WindowSummary,
    joined_bundles,
)
from .remainders import Reading, Remainders, WindowRange, not_passed, reading_of
from .sequential import open_bundle
from .undelivered import JoinedPart, Stretch, Undelivered, changed_rows, undelivered_after
