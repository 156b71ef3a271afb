"""From a source's paths to a listing of its files, and from a file's bytes to records."""

from .data_file import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Block,
    DataFile,
    FileInfo,
    IndexedFile,
    ReadOptions,
    WantedColumns,
)
from .dataset import LazyDataset
from .example import serialize_example
from .file_sets import (
    KnownFiles,
    checksums_of,
    files_known,
    fingerprint_of,
    overlaps,
    with_subsets,
    with_version,
)
from .mmap import EMPTY_INDEX_BYTES, index_path, make_index
from .predicates import ColumnMismatch, Values, as_array, passes, scalars_of, stored_names
from .records import STORED, BadRecord, Column, Record, RecordBatch
from .registry import FORMATS, UNREAD, format_by_name, infer_format, is_stray, register_format
from .shards import refuse_copies
from .subsets import Subset
