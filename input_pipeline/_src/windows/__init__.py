"""Cuts a source into windows, and makes each window's rows: fetch, decode, tokenize and pack."""

from .assembly import RowRules, Rows, row_rules
from .budget import MemoryBudget
from .encoder import Window, WindowEncoder
from .executor import Resources, WindowExecutor
from .files import SourceFiles
from .fractions import check_fraction
from .layout import Geometry, SourceLayout
from .maker import WindowMaker
from .plan import BundleKey, DeliveredRows, PlainKey, Summaries, WindowKey, WindowPlan, WindowSummary, joined_bundles
from .worker_pool import most_workers
