"""Cuts a source into windows, and makes each window's rows: fetch, decode, tokenize and pack."""

from .assembly import RowRules, Rows, end_of_document, row_rules
from .budget import MemoryBudget
from .bundles import Fetched
from .encoder import Window, WindowEncoder, transformed
from .exclusions import ExcludedValues
from .executor import Resources, WindowExecutor, WindowPlan
from .files import SourceFiles
from .fractions import check_fraction
from .layout import Geometry, SourceLayout
from .long_records import choose_rule
from .maker import WindowMaker, wanted_columns
from .plan import BundleKey, Cursor, Place, PlainKey, Recipe, Summaries, WindowKey, WindowSummary, joined_bundles
from .remainders import Reading, Remainders, WindowRange, not_passed, reading_of
from .undelivered import Stretch, Undelivered, changed_rows
from .worker_pool import WORKER_BYTES, most_workers
