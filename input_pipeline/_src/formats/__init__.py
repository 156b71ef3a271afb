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
    text_or_bytes,
)
from .dataset import LazyDataset
from .example import serialize_example
from .file_sets import KnownFiles, files_known, overlaps
from .listing import Listing, first_records, list_source
from .mmap import make_index
from .predicates import ColumnMisfit, passes, scalars_of, stored_names
from .prepared import MANIFEST, MANIFEST_VERSION, Manifest, is_done, read_manifest
from .records import STORED, BadRecord, Column, Record, RecordBatch
from .registry import FORMATS
from .tfds import in_reading_order
