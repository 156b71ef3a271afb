"""From a file's bytes to records, and from those to rows or typed columns."""

from .columns_file import (
    COLUMNS_ENDING,
    EXTRA,
    FILE,
    KEPT,
    MARKS,
    RECORD,
    ColumnsWriter,
    encode_table,
)
from .data_file import (
    Block,
    DataFile,
    FileInfo,
    IndexedFile,
    ReadOptions,
    RecordPlace,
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
from .mmap import EMPTY_INDEX_BYTES, index_path, make_index, write_index
from .predicates import ColumnMismatch, passes, scalars_of
from .prepared import MARKS_KEY, PREPARED, PartDetails
from .records import (
    MAX_RECORD_BYTES,
    STORED,
    TOO_LARGE,
    BadRecord,
    Column,
    Filtered,
    Record,
    RecordBatch,
    Row,
)
from .registry import FORMATS, UNREAD, format_by_name, infer_format, is_stray, register_format
from .shards import refuse_copies
from .subsets import WHOLE, Subset
from .tables import TableFile
from .typed_columns import (
    MISSING,
    Scalars,
    TypedColumn,
    Values,
    as_array,
    as_list,
    stored_names,
    value_of,
)
from .unpacked import WAYS_AROUND, UnpackedFile, open_file
