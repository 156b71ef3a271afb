"""Makes the rows of a window from its plan: it fetches, decodes, tokenizes and packs."""

from .buffers import BufferBudget
from .bundles import Fetched, IndexedBundle
from .decoding import transformed
from .encoded import EncodedWindow, Window
from .encoder import WindowEncoder
from .files import SourceFiles
from .first_block import check_first_block
from .late import LateRow, load_late_fields
from .maker import WindowMaker
from .making import OpenBundle, WindowPlan, find_undelivered, make_window, open_bundle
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
from .undelivered import TokenRange, Undelivered, changed_rows
