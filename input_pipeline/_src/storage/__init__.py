"""Finds files and reads ranges of their bytes, on disk or at a URL, through transient faults."""

from . import scratch
from .finding import WHOLE_LISTING_BYTES, find_files
from .inflate import Inflater, compression_of, refuse_compressed, without_compression
from .paths import file_name, is_remote, is_web, join_path, local_path, without_query
from .read_ahead import ReadAhead
from .storage import CACHE_BYTES, RangedFile, Storage, refuse_lfs_pointer
