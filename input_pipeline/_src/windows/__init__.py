"""Cuts a source into windows, and makes each window's rows: fetch, decode, tokenize and pack."""

from .assembly import RowRules, Rows, row_rules
from .budget import MemoryBudget
from .bundles import Fetched
from .encoder import Window, WindowEncoder, transformed
from .exclusions import ExcludedValues
from .executor import Resources, WindowExecutor
from .files import SourceFiles
from .fractions import check_fraction
from .layout import Geometry, SourceLayout
from .maker import WindowMaker, wanted_columns
from .plan import (
    BundleKey,
    Change,
    Cursor,
    DeliveredRows,
    PlainKey,
    Recipe,
    Summaries,
    WindowKey,
    WindowPlan,
    WindowSummary,
    delivered_at,
    joined_bundles,
)
from .remainders import changed_rows
from .worker_pool import WORKER_BYTES, most_workers
