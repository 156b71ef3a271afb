"""Cuts a source into windows, and makes each window's rows: fetch, decode, tokenize and pack."""

from .assembly import RowRules, Rows, row_rules
from .bundles import SourceFiles
from .executor import WindowExecutor
from .fractions import check_fraction
from .layout import Geometry, SourceLayout
from .maker import Window, WindowMaker
from .plan import BundleKey, DeliveredRows, PlainKey, Summaries, WindowKey, WindowPlan, WindowSummary
