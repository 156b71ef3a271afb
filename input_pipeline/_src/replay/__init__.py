"""Answers questions about a past run, from today's config and the states in its checkpoints.

`history` makes any of the run's batches again, under the keys that `past_keys` finds it had then.
`search` finds records in the files, and `tracing` finds the steps that trained on them.
"""

from .checkpoints import find_checkpoints
from .history import History, ReplayedBatch, without_batches
from .record_columns import columns_of_records
from .search import Match, Query, refuse_vain_search, search
from .tracing import Delivery, trace
