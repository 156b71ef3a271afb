"""From a config's paths to a `Source`: its files, its layout, its selection and its identity."""

from .access import UNPACKED, list_with_access, unpack_here
from .exclusions import ExcludedValues, hashes_of
from .identity import NOT_KNOWN, SourceIdentity, identity_of, with_files
from .layout import FileSlice, Layout, LayoutSizes
from .listing import Listing, first_records, list_source
from .prepared import (
    COUNTS_ENDING,
    EVALUATION_FOLDER,
    MANIFEST,
    MANIFEST_VERSION,
    PREPARED_CONFIG,
    TOTALS,
    Manifest,
    missing_file,
    part_prefix,
    read_manifest,
)
from .prepared_counts import Counts
from .prepared_keys import steps_of
from .row_rules import choose_rule, end_of_document, row_rules, shortest_segment
from .selection import SelectionMismatch, select
from .source import Source, first_layout, options_of, shuffle_of, source_seed_of, wanted_columns
from .task_factory import TaskFactory, row_format_of, tokenizer_fingerprint
from .tfds import in_reading_order
